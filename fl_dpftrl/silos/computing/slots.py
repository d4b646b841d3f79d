"""Which rows share a call, so that what is computed from one never depends on the others.

A kernel rounds a row by the shape of its call and by its place there, and a kink in the loss turns
the last digit into another gradient. So a call's shape comes from public sizes and from a person's
own number of rows, and their place from their own secret. Others decide only which call it is.
Nothing here knows what is computed: it serves any function of rows.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from fl_dpftrl.silos.choosing import People, Rows

Result = TypeVar("Result")
Mask = NDArray[np.bool]


class RowsDisagreeError(Exception):
    """Only rows with equal `sides`, of which there is one for each row, can share a call."""

    def __init__(self, sides: Sequence[int] | NDArray[Any], *reason: str) -> None:
        """Give a `reason` if the user could avoid this, as by padding. It is logged."""
        super().__init__(*reason)
        self.sides = np.asarray(sides)


class ApartError(Exception):
    """Each of these rows would fail in its place in a call of this shape, beside any rows."""


@dataclass(frozen=True)
class Call:
    """The rows to compute, in order. Place i repeats place `originals[i]`, or is that place itself.

    A row's random draws must come from its tag. A `shared` call has room for several people.
    """

    rows: Rows
    tags: Rows
    originals: Rows
    shared: bool

    @classmethod
    def alone(cls, rows: Rows, tags: Rows) -> Self:
        return cls(rows, tags, np.arange(len(rows)), shared=False)

    @classmethod
    def of(cls, people: People, places: Rows, slots: int) -> Self:
        """Each person's rows follow one another in their slot. Spare slots repeat the first's."""
        who, each = np.zeros(slots, np.int64), people.rows.shape[1]
        who[places] = np.arange(len(places))
        originals = places[who, None] * each + np.arange(each)
        return cls(people.rows[who].ravel(), people.tags[who].ravel(), originals.ravel(), True)


def width(expected_units: int, overhead: float, most: int) -> int:
    """How many rows a shared call has. All three arguments must be public.

    A call takes as long as `overhead` rows more than it has. The fullest of w slots gets about
    n/w + 2·√(n/w) of n people, and that many calls are quickest near w = (overhead · √n)^⅔. Less
    is hardly slower, and takes less memory. A few slots that cost next to nothing are always
    there, since more people may come than the plan expects.
    """
    best = min(expected_units, 0.6 * (overhead**2 * expected_units) ** (1 / 3))
    return min(most, 1 << round(math.log2(max(1, best, min(32, overhead / 16)))))


def together(
    people: People,
    rows_in_a_call: int,
    compute: Callable[[Call], tuple[Result, Mask]],
    failed: Callable[[Exception], None],
) -> Iterator[tuple[People, Rows, Result | None]]:
    """Everyone once: some people, their slots, and the result of the call that they shared.

    `compute` gives a result, and for each slot whether it is finite. A call that raises, or in
    which someone is not finite, is made again for fewer people, in the same slots and shape.
    Whoever fails even beside their own copies, or has too many rows to share, comes alone and with
    None, to go `apart`. So the way that a person goes is decided by their own rows too.
    """
    slots = max(1, rows_in_a_call // people.rows.shape[1])
    places = people.tags[:, 0] % slots
    hopeless = False
    for first_try in _queued(places):
        waiting = [first_try]
        while waiting:
            chosen = waiting.pop()
            some, result, sides = people[chosen], None, np.zeros((len(chosen), 1))
            try:
                if slots > 1:
                    result, finite = compute(Call.of(some, places[chosen], slots))
                    if not (finite := finite[places[chosen]]).all():
                        # A kernel may multiply the next row's values by zero, which passes a NaN
                        # on. oneDNN's bfloat16 convolution does.
                        result, sides = None, np.where(finite, -1, chosen)[:, None]
            except Exception as error:
                failed(error)
                if isinstance(error, ApartError):
                    yield from ((people[[i]], places[[i]], None) for i in chosen)
                    continue
                if isinstance(error, RowsDisagreeError):
                    sides = error.sides.reshape(slots, -1)[places[chosen]]
            if result is None and len(chosen) > 1:
                waiting += _split(chosen, sides, hopeless)
            else:
                hopeless = result is None
                yield some, places[chosen], result


def apart(
    person: People,
    most: int,
    compute: Callable[[Call], Result],
    failed: Callable[[Exception], None],
) -> Iterator[tuple[Call, Result]]:
    """Each of one person's rows once, in calls of their own. Raises what a single row raises."""
    rows, tags = person.rows[0], person.tags[0]
    waiting = np.array_split(np.arange(len(rows)), -(-len(rows) // most))
    while waiting:
        chosen = waiting.pop()
        call, result = Call.alone(rows[chosen], tags[chosen]), None
        try:
            result = compute(call)
        except Exception as error:
            if len(chosen) == 1:
                raise
            failed(error)
            sides = error.sides if isinstance(error, RowsDisagreeError) else chosen
            waiting += _split(chosen, sides[:, None], hopeless=True)
        else:
            yield call, result


def _queued(places: Rows) -> Iterator[Rows]:
    """Call j takes the j-th person who wants each slot."""
    order = np.argsort(places, kind="stable")
    queues = np.bincount(places)
    starts = np.cumsum(queues) - queues
    for turn in range(queues.max(initial=0)):
        yield order[starts[queues > turn] + turn]


def _split(chosen: Rows, sides: NDArray[Any], hopeless: bool) -> list[Rows]:
    """By side, or else in halves. Where the last one failed alone, halving is likely a waste."""
    kinds, kind_of = np.unique(sides, axis=0, return_inverse=True)
    if len(kinds) > 1:
        return [chosen[kind_of == kind] for kind in range(len(kinds))]
    return np.array_split(chosen, len(chosen) if hopeless else 2)
