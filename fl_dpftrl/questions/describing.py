"""The questions of `describe`: two that find the numbers' ranges, and one for all the columns."""

from collections.abc import Mapping

import numpy as np

from fl_dpftrl.parts import cells
from fl_dpftrl.parts.counts import Categories
from fl_dpftrl.parts.moments import Moments
from fl_dpftrl.parts.source import Source
from fl_dpftrl.questions.asking import Inquiry
from fl_dpftrl.questions.estimate import listed
from fl_dpftrl.questions.reading.counts import Counting, count
from fl_dpftrl.questions.reading.distribution import Distribution
from fl_dpftrl.questions.reading.ranging import Bounds, sketch
from fl_dpftrl.questions.statistics import Categorical, Numeric, Statistics, checked_bounds

Columns = dict[str, Bounds | list[cells.Category]]
MOST_COLUMNS = 2000
RANGING = 0.2
"""The part of a numeric column's budget that finds its range."""
CATEGORY_WEIGHT = 0.5
"""A column of categories gets this much of a numeric one's budget, since it needs no range."""


def checked_columns(columns: object) -> Columns:
    """Check the argument of `describe`. A tuple is a number's bounds, and a list is categories."""
    if not isinstance(columns, Mapping) or not 1 <= len(columns) <= MOST_COLUMNS:
        raise ValueError(
            f"columns must map 1 to {MOST_COLUMNS:,} names to bounds or categories, as in "
            "{'age': (18, 100), 'sex': ['F', 'M']}."
        )
    checked: Columns = {}
    for name, given in columns.items():
        argument = f"columns[{name!r}]"
        if not isinstance(name, str):
            raise ValueError(f"{argument} must be named by a string.")
        if isinstance(given, list):
            checked[name] = list(cells.checked_categories(argument, given))
        elif isinstance(given, tuple) and len(given) == 2 and not isinstance(given[0], str):
            checked[name] = checked_bounds(argument, given)
        else:
            raise ValueError(
                f"{argument} must be a tuple (low, high) or a list of categories, and is {given!r}."
            )
    return checked


def describe(inquiry: Inquiry, columns: object) -> Statistics:
    """Ask three questions, or one if all the columns are categories."""
    checked = checked_columns(columns)
    bounds = {name: given for name, given in checked.items() if isinstance(given, tuple)}
    ranging = RANGING * len(bounds) / (len(bounds) + CATEGORY_WEIGHT * (len(checked) - len(bounds)))
    wanted = [(Source("column", name), own) for name, own in bounds.items()]
    sketches = dict(zip(bounds, sketch(inquiry, wanted, ranging)[0], strict=True)) if bounds else {}
    layouts = {name: own.layout() for name, own in sketches.items()}
    parts: list[Counting] = [
        Moments(Source("column", name), layouts[name].knots, 1 - RANGING)
        if name in bounds
        else Categories(name, tuple(given), CATEGORY_WEIGHT)
        for name, given in checked.items()
    ]
    answers = dict(zip(checked, count(inquiry, parts, 1 - ranging), strict=True))
    found: dict[str, Numeric | Categorical] = {}
    for name, counts in answers.items():
        if name in bounds:
            values = Distribution(layouts[name], counts)
            estimates = {"mean": values.mean, "std": values.std, "missing": counts.share(-1)}
            found[name] = Numeric(bounds[name], estimates)
        else:
            shares = {category: counts.share(i) for i, category in enumerate(checked[name])}
            found[name] = Categorical(shares, counts.share(-1))
    people = counts.people(np.ones(len(counts.values)))
    lost = {name for name, own in sketches.items() if not own.found}
    few = [name for name, counts in answers.items() if counts.too_few or name in lost]
    return Statistics(people, found, _notes(found, few))


def _notes(found: Mapping[str, Numeric | Categorical], few: list[str]) -> tuple[str, ...]:
    loose, empty, unlisted = [], [], []
    for name, own in found.items():
        if isinstance(own, Categorical):
            unlisted += [name] * (own.other.low > 0.5)
        elif own["missing"].low > 0.5 and own["missing"].high > 0.99:
            empty.append(name)
        elif name not in few and own["std"].high > 4 * own["std"].value:
            loose.append(name)
    remarks = {
        "Too few people for {}: the noise is large, so the intervals are wide. Describe fewer "
        "columns, or give the statistics a larger share of the budget.": few,
        "The bounds of {} are far wider than most values. A few people out there cannot be ruled "
        "out, which widens the intervals. Tighter bounds would narrow them.": loose,
        "Hardly any cell of {} is a number. Categories are given as a list.": empty,
        "Most cells of {} are missing or none of the listed categories. If that is a surprise, "
        "check the spelling, and that a number's bounds are a tuple and not a list.": unlisted,
    }
    return tuple(remark.format(listed(names)) for remark, names in remarks.items() if names)
