"""What a table's cell means.

One odd cell makes pandas turn a whole column from integers into floats, or from numbers into text.
If that changed the meaning of the other cells, one person would move everyone's vector. So a cell
means the same in every form: 1, 1.0, True, "1", "1.0" and "true" are one value.
"""

import math
from collections.abc import Sequence
from contextlib import suppress
from decimal import Decimal
from itertools import repeat
from numbers import Complex
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fl_dpftrl.mechanisms.contract import Doubles

Category = str | int | float | bool
Indices = NDArray[np.intp]
MOST_CATEGORIES = 1000
_TRUTHS = {"true": 1.0, "false": 0.0}
_PLAIN = {float, int, bool, type(None)}
# NumPy's strings drop NULs at their end.
_PADDING = " \t\n\r\v\f\0"


def column_of(table: Any, name: str) -> NDArray[Any]:
    """A column of a DataFrame or a dict. A list's cells stay as they are, whatever they hold."""
    if name not in table:
        raise ValueError(f"The table has no column {name!r}.")
    cells = table[name]
    if isinstance(cells, Sequence) and not isinstance(cells, str | bytes):
        return np.fromiter(cells, object, len(cells))
    if (column := np.asarray(cells)).ndim != 1:
        raise ValueError(f"The table must have one column {name!r}, with one cell for each row.")
    return column


def meaning(cell: Any) -> float | str | None:
    """A finite number, or else some text, or else None for a missing value."""
    try:
        if isinstance(cell, bytes):
            cell = cell.decode(errors="replace")
        if isinstance(cell, str):
            text = str.strip(cell, _PADDING)
            try:
                number = float(_TRUTHS.get(text.lower(), text))
            except ValueError:
                return text or None
        elif isinstance(cell, float | int | Decimal | np.bool_):
            number = float(cell)
        elif isinstance(cell, Complex) and not isinstance(cell, np.timedelta64) and cell.imag == 0:
            number = float(cell.real)
        else:
            return None
    except Exception:  # A cell may be any object, and none may silence its silo.
        return None
    return number if math.isfinite(number) else None


def numbers(column: NDArray[Any]) -> Doubles:
    """The meaning of each cell where that is a number, and NaN elsewhere."""
    kind = column.dtype.kind
    if kind in "mMV":
        return np.full(len(column), np.nan)
    if kind in "biuf" or (kind == "O" and set(map(type, column)) <= _PLAIN):
        with suppress(OverflowError), np.errstate(all="ignore"):
            values = column.astype(np.float64)
            # This makes infinities NaN. It also quiets R's NA, a NaN at which NumPy would warn.
            values += values * 0
            return values
    meanings = map(meaning, column.tolist())
    return np.array([x if isinstance(x, float) else np.nan for x in meanings], np.float64)


def places(column: NDArray[Any], categories: Sequence[Category]) -> Indices:
    """Each cell's place among checked categories, or their number where it is none of them."""
    known = {meaning(category): place for place, category in enumerate(categories)}
    other = len(categories)
    if column.dtype.kind in "biufmMV":
        listed = sorted(key for key in known if isinstance(key, float))
        keys, values = np.array([*listed, np.nan]), numbers(column)
        found = np.searchsorted(keys, values)
        return np.where(keys[found] == values, np.array([*map(known.get, listed), 0])[found], other)
    # Most cells are spelled as their category is. `texts` holds nothing from any row.
    texts = {key: place for key, place in known.items() if isinstance(key, str)}
    cells = column.tolist()
    try:
        found = np.fromiter(map(texts.get, cells, repeat(-1)), np.intp, len(cells))
    except Exception:
        found = np.array([_look_up(texts, cell) for cell in cells], np.intp)
    rest = np.flatnonzero(found < 0)
    found[rest] = [known.get(meaning(cell), other) for cell in column[rest].tolist()]
    return found


def checked_categories(name: str, categories: object) -> tuple[Category, ...]:
    if not isinstance(categories, list | tuple) or not 1 <= len(categories) <= MOST_CATEGORIES:
        raise ValueError(f"{name} must be a list of 1 to {MOST_CATEGORIES:,} categories.")
    seen: dict[float | str, Category] = {}
    for given in categories:
        category = given.item() if isinstance(given, np.str_ | np.number | np.bool_) else given
        if not isinstance(category, Category) or (key := meaning(category)) is None:
            raise ValueError(
                f"{name} lists {given!r}. A category is some text, a finite number or a boolean. "
                "Missing values are counted without being listed."
            )
        if key in seen:
            raise ValueError(
                f"{name} lists {seen[key]!r} and {category!r}, which are the same value in a "
                "table. Drop one, or put a letter before every code in that column."
            )
        seen[key] = category
    return tuple(seen.values())


def _look_up(texts: dict[str, int], cell: Any) -> int:
    try:
        return texts.get(cell, -1)
    except Exception:
        return -1
