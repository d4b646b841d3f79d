"""What went wrong in a silo: in full for its own log, and without any value for a rehearsal."""

import itertools
import logging
from collections.abc import Collection
from contextlib import suppress
from typing import Any

import numpy as np

from fl_dpftrl.aggregation.randomness import keystream, new_key, sample
from fl_dpftrl.silos.choosing import People, Table
from fl_dpftrl.silos.computing.forms import on_host, only
from fl_dpftrl.silos.computing.slots import Call
from fl_dpftrl.silos.computing.sources import (
    CONSTANT_LOSS,
    Adapter,
    Arrays,
    Gradients,
    Review,
    Source,
    source_of,
)
from fl_dpftrl.silos.computing.summing import GradientSum
from fl_dpftrl.silos.own_log import NOT_COVERED, log
from fl_dpftrl.silos.protocol import Findings, Request

_NO_ID = (
    "rows have no id, and are left out. An id is text, a whole number, a UUID or bytes, and is "
    "neither blank nor a rounded float. Read ids as text, in pandas with dtype=str"
)
_SLOW = "gradients failed for many rows at once, and worked for fewer. That is correct, but slow."
_MIXES = (
    "A row's gradient depends on the other rows of the call, which breaks the guarantee. Take no "
    "mean, maximum or other statistic over the rows, and keep their order."
)
_REMEMBERS = (
    "A row's gradient changed when it was asked for again. If the model, the loss or the data set "
    "remembers earlier rows, or draws from a generator of its own, that can break the guarantee."
)
_VANISH = f"Every gradient that was tried is zero, or as good as zero. {CONSTANT_LOSS}"
_FEW_IDS = (
    "The silo has almost no ids: its rows belong to one person, or to a handful. Rows with equal "
    "ids count once, so give each person's own id, and not that of a site or a group."
)
_REHEARSED_PEOPLE = 32
# Fewer people than this are a handful, if they have as many rows each.
_HANDFUL = 10
# What rounding leaves of a gradient that is zero on paper, with features in the hundreds.
_VANISHED = 1e-4
# Above the rounding of bfloat16, and far below what dividing by the number of rows does.
_SAME = 0.05
# A GPU may add in another order each time.
_REPEATED = 1e-3


def log_failures(table: Table, total: GradientSum) -> None:
    if len(total.norms) >= _HANDFUL and total.is_below(_VANISHED):
        log.error("%s This silo adds nothing to the round. %s", NOT_COVERED, _VANISH)
    if table.rows_without_id:
        log.warning("%s %d of %d %s.", NOT_COVERED, table.rows_without_id, len(table.ids), _NO_ID)
    if total.first_failure:
        everyone = total.failed == total.people
        log.log(
            logging.ERROR if everyone else logging.WARNING,
            "%s %d of %d people count as zero%s. For the first, %s.\n%s",
            *(NOT_COVERED, total.failed, total.people),
            ", so this silo adds nothing to the round" if everyone else "",
            *total.first_failure,
        )
    elif total.first_retry:
        log.warning("%s %s\n%s", NOT_COVERED, _SLOW, total.first_retry)


def rehearse(
    request: Request, arrays: Arrays, ids: Collection[Any], gradients: Gradients
) -> Findings:
    """Try one row each of a few people, whatever their group, and drop the sum."""
    table, total = Table.of(ids, request), GradientSum(request, arrays)
    count = len(table.people)
    rows = table.people[sample(new_key(None), count, min(count, _REHEARSED_PEOPLE))]
    tags = (keystream(new_key(None), len(rows)) >> 2).astype(np.int64)
    people = People(rows[:, None], tags[:, None])
    errors, warnings = list[str](), list[str]()
    with source_of(gradients, arrays, request, len(ids), new_key(None)) as source:
        total.add(source, people)
        working = (
            i
            for i in range(len(rows))
            if not total.failed or _works(source, request, arrays, people[[i]])
        )
        pair = sorted(itertools.islice(working, 2), key=rows.__getitem__)
        if count > 1:
            errors, warnings = map(list, source.review(Call.alone(rows, tags)))
        if not errors and len(total.norms) > 1 and total.is_below(_VANISHED):
            errors.append(_VANISH)
        if not errors and len(pair) == 2:
            is_adapter = isinstance(gradients, Adapter)
            found = _dependence(source, people[pair], source.width(request), is_adapter)
            errors, warnings = list(found.errors), [*warnings, *found.warnings]
    log_failures(table, total)

    if not count:
        errors.append("The silo has no row with a string or integer as its id.")
    elif count == 1 or count < min(_HANDFUL, (len(ids) - table.rows_without_id) / _HANDFUL):
        errors.append(_FEW_IDS)
    if 2 * table.rows_without_id > len(ids) and count:
        errors.append(f"Most {_NO_ID}.")
    elif table.rows_without_id:
        warnings.append(f"Some {_NO_ID}.")
    if total.first_failure:
        most = 2 * total.failed > total.people
        share = (
            "every row" if total.failed == total.people else f"{'most' if most else 'some'} rows"
        )
        (errors if most else warnings).append(
            f"For {share} tried, {total.first_failure[0]}. "
            "Such people count as zero. The silo's own log has the details."
        )
    elif total.first_retry:
        warnings.append(f"{_SLOW} The silo's own log has the details.")
    if errors:
        return Findings(tuple(errors), tuple(warnings))
    ends = np.cumsum([arrays[key].size for key in request.keys])
    sums = zip(request.keys, np.split(total.flat(), ends[:-1]), strict=True)
    return Findings((), tuple(warnings), tuple(key for key, x in sums if not x.any()))


def _works(source: Source, request: Request, arrays: Arrays, person: People) -> bool:
    trial = GradientSum(request, arrays)
    trial.add(source, person)
    return not trial.failed


def _dependence(source: Source, pair: People, width: int, repeatable: bool) -> Review:
    """Errors and warnings from a row's gradient alone, after another row, and beside it."""

    def last(call: Call) -> Any:
        forms, place = source.forms(call).values(), np.array([len(call.rows) - 1])
        return np.concatenate([on_host(only(form, place).summed()) for form in forms])

    def differ(one: Any, other: Any, share: float) -> bool:
        return bool(np.linalg.norm(one - other) > share * np.linalg.norm(one))

    own, other = map(Call.alone, pair.rows, pair.tags)
    try:
        alone, _, again = last(own), last(other), last(own)
    except Exception as error:
        log.exception("%s gradients failed for a single row.", NOT_COVERED)
        kind = type(error).__name__
        return Review([f"gradients raised {kind} for a single row, and must accept one."])
    if repeatable and differ(alone, again, _REPEATED):
        return Review(warnings=[_REMEMBERS])
    # The earlier row takes the last slot, which also finds a function that sorts its rows.
    width = max(2, width)
    calls = (
        Call.of(pair[:1], np.array([width - 1]), width),
        Call.of(pair[::-1], np.array([0, width - 1]), width),
    )
    # Rounds ask for fewer rows where this raises. Own randomness leaves nothing to compare.
    with suppress(Exception):
        copied, beside = map(last, calls)
        divided = differ(alone, copied, _SAME) and not differ(alone, width * copied, _SAME)
        if divided or differ(copied, beside, 0):
            steady = all(map(np.array_equal, (copied, beside), map(last, calls)))
            return Review([_MIXES] if steady and np.array_equal(alone, again) else [])
    return Review()
