"""Which columns of text spell numbers or dates, and by which convention.

A cell is read by every convention: each decimal mark, or each order of day and month. The cells
that fit only some decide among them. Where they do not, the user is asked.
"""

import itertools
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fl_dpftrl.simulations.data.source import DataSource
from fl_dpftrl.simulations.data.tables import dates
from fl_dpftrl.simulations.data.tables.table import MISSING, RawTable, among, first, matches

_GROUP_MARK = r"['’\p{Zs}]"
# Signs, digits and marks, perhaps with a unit that a spreadsheet's cell format added.
_NUMBER_LIKE = (
    r"^[-+−(]?\p{Sc}?\p{Zs}?[-+−]?([.,]?\d[\d.,'’\p{Zs}]*(e[-+]?\d+)?|inf(inity)?)"
    r"\p{Zs}?[%\p{Sc}]?[-)]?$"
)
_UNIT = r"\p{Zs}?(?P<unit>[%\p{Sc}])\p{Zs}?"
_UNREADABLE = {
    "decimal": "{} is not a finite number, or differs in its unit from most of this column",
    "date_order": "{} is not a date or a time, and most of this column is",
}
_DOUBTS = {
    "decimal": "the mark in {} may be a decimal mark or a thousands separator",
    "date_order": "{} does not show which number is the day and which the month",
}
_ADVICE = "Correct or empty the cell, or add the column to text_columns."

Values = NDArray[np.float64]
# Row i holds cell codes[i]. A reading has a value for each cell, which is NaN if the cell is
# missing, and infinite if it does not fit that convention.
Spelled = tuple[NDArray[np.int32], dict[str, Values]]


def parse_columns(
    table: RawTable, names: list[str], source: DataSource
) -> tuple[dict[str, Values], dict[str, Values]]:
    """The columns that are mostly numbers, and those that are mostly dates, in days since 1970."""
    numbers, days = {}, dict[str, Values]()
    for name in names:
        encoded = table.text(name).dictionary_encode()
        if table.separator and (spelled := _examine(table, name, encoded, "decimal", source)):
            numbers[name] = spelled
        elif spelled := _examine(table, name, encoded, "date_order", source):
            days |= _settle(table, {name: spelled}, "date_order", source)
    return _settle(table, numbers, "decimal", source), days


def _examine(
    table: RawTable, name: str, encoded: Any, option: str, source: DataSource
) -> Spelled | None:
    cells, codes = encoded.dictionary, np.asarray(encoded.indices)
    missing = among(cells, MISSING)
    counts = np.bincount(codes) * ~missing
    like = counts * matches(cells, _NUMBER_LIKE if option == "decimal" else dates.PATTERN)
    if not like.any() or 2 * like.sum() < counts.sum():
        return None
    if option == "decimal":
        readings = _numbers(cells, int(like.argmax()))
        if table.separator == "," and not source.decimal:  # There, 1.234 is a fraction.
            readings[","][abs(readings[","]) > abs(readings["."])] = np.nan
    else:
        readings = dates.readings(cells)
    unreadable = ~np.isfinite(list(readings.values())).any(axis=0)
    if unreadable.all():
        return None  # Addresses and version numbers.
    table.refuse((unreadable & ~missing)[codes], name, f"{_UNREADABLE[option]}. {_ADVICE}")
    unfit = np.where(missing, np.nan, np.inf)
    return codes, {way: np.where(np.isfinite(x), x, unfit) for way, x in readings.items()}


def _numbers(cells: Any, typical: int) -> dict[str, Values]:
    """The cells under each decimal mark. NaN if one does not fit, or lacks the typical unit."""
    if matches(cells, r"[%\p{Sc}−(]|-$").any():
        units = pc.extract_regex(cells, _UNIT).flatten()[0].fill_null("")
        cells = pc.if_else(pc.equal(units, units[typical]), cells, "")
        cells = pc.replace_substring(pc.replace_substring_regex(cells, _UNIT, ""), "−", "-")
        cells = pc.replace_substring_regex(cells, r"^\((.*)\)$|^([^-]*)-$", r"-\1\2")  # Accounts.
    readings = {}
    for mark, other in (".,", ",."):
        grouped = rf"[1-9]\d{{0,2}}((\{other}\d{{3}})+|({_GROUP_MARK}\d{{3}})+)"
        fits = matches(cells, rf"^[-+]?((\d+|{grouped})(\{mark}\d*)?|\{mark}\d+)(e[-+]?\d+)?$")
        digits = pc.replace_substring_regex(pc.if_else(fits, cells, None), rf"[^-+\deE{mark}]", "")
        readings[mark] = np.array(pc.replace_substring(digits, mark, ".").cast(pa.float64()))
    return readings


def _settle(
    table: RawTable, columns: dict[str, Spelled], option: str, source: DataSource
) -> dict[str, Values]:
    """Read the columns by the one convention that `option` names, or that all their cells fit."""
    given = getattr(source, option)
    ways, reason = [given] if given else [], f"{option} {given!r}"
    for name, (codes, readings) in columns.items():
        unfit = {way: first(np.isinf(readings[way])[codes]) for way in ways or readings}
        ways = [way for way, row in unfit.items() if row is None]
        rows = sorted(row for row in unfit.values() if row is not None)
        if earlier := rows if ways else rows[:-1]:
            reason = f"{table.shown(earlier[-1], name)} in {table.cell(earlier[-1], name)}"
        if not ways:
            problem = f"{table.shown(rows[-1], name)} does not go with {reason}. {_ADVICE}"
            raise table.error(rows[-1], name, problem)
    for name, (codes, readings) in columns.items():
        for one, other in itertools.pairwise(ways):
            problem = f"{_DOUBTS[option]}. Set {option} to {' or '.join(map(repr, ways))}."
            table.refuse((abs(readings[one] - readings[other]) > 0)[codes], name, problem)
    return {name: readings[ways[0]][codes] for name, (codes, readings) in columns.items()}
