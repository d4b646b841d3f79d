"""Classes, which are compared as text, and users and silos, which are compared as ids."""

import re
import unicodedata
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fl_dpftrl.rules import ids
from fl_dpftrl.simulations.data import limits
from fl_dpftrl.simulations.data.tables.table import MISSING, RawTable, first, listed, quoted

Codes = NDArray[np.int32]

_AFTER_NUMBERS = Decimal("Infinity")
_NUMBER = re.compile(r"\W{0,3}\d[\d,]*?([.,]0*|(?P<fraction>[.,]\d+([eE][-+]?\d+)?))?\W{0,2}")
_REGRESSION = "To predict a number, use --task regression."


def read_classes(
    table: RawTable, name: str, exact: bool, notes: list[str]
) -> tuple[Codes, tuple[str, ...]]:
    """Each row's class index, and the sorted classes.

    Unless `exact`, measurements are refused, and so is one class that is spelled in two ways.
    """
    codes, found = _number(table, name, notes)
    place = f"The column {quoted(name)} of {table.name}"
    advice = f"label_column must hold classes, not measurements or identifiers. {_REGRESSION}"
    limits.check(place, len(found), "different labels", limits.CLASSES, advice)
    if len(found) == 1:
        raise ValueError(f"{place} holds only {quoted(found[0])}. It takes at least two classes.")
    if len(found) > max(20, len(table) / 2):
        raise ValueError(f"{place} has {len(found):,} labels in {len(table):,} rows. {advice}")
    numbers = [_NUMBER.fullmatch(label) for label in found if label.lower() not in MISSING]
    if not exact and numbers and all(numbers):
        # Many classes may be numbered, with gaps, and a few may be fractions such as half stars.
        fractions = any(number and number["fraction"] for number in numbers)
        count = f"{place} holds {len(found):,} different numbers"
        if fractions and len(found) > min(100, max(20, len(table) / 5)):
            raise ValueError(
                f"{count}, and looks like a measurement. {_REGRESSION} If they are classes, add "
                "the column to text_columns."
            )
        if fractions or len(found) > 20:
            notes.append(f"{count}, and each counts as a class. {_REGRESSION}")
    if not exact and (pair := _alike(found)):
        earlier = table.cell(first(codes == pair[0]) or 0, name)
        advice = "Spell them the same, or add the column to text_columns to keep them apart."
        problem = f"{{}} looks like {quoted(found[pair[0]])} in {earlier}. {advice}"
        table.refuse(codes == pair[1], name, problem)
    classes = sorted(found, key=lambda label: (_meaning(label), label))
    rank = {label: index for index, label in enumerate(classes)}
    return np.array([rank[label] for label in found], np.int32)[codes], tuple(classes)


def with_users(table: RawTable, name: str) -> RawTable:
    """Without the rows whose user is a word such as NULL, which a silo leaves out too."""
    cells = _cells(table, name)
    if not pa.types.is_large_string(cells.type):
        return table
    missing = pc.is_in(cells, pa.array(ids.MISSING - {""}))
    words = listed(sorted(cells.filter(missing).unique().to_pylist()))
    return table.without(np.asarray(missing), f"Rows without a user ({words})")


def read_owners(table: RawTable, name: str, what: str, notes: list[str]) -> Codes:
    """Each row's user or silo, numbered in the order of their names and not of the rows."""
    codes, names = _names(table, name, what)
    numbers = {each: number for number, each in enumerate(sorted(set(names)))}
    for word in (each.decode() for each in numbers if each.decode().lower() in MISSING):
        notes.append(f"The {what} {quoted(word)} counts as a {what} of its own, not as missing.")
    if len(numbers) < len(names):
        notes.append(f"Some {what}s have several spellings, such as 7 and 007. Each counts once.")
    if len(set(map(bytes.lower, numbers))) < len(numbers):
        notes.append(f"Some {what}s differ only in case. They are separate {what}s.")
    return np.array([numbers[each] for each in names], np.int32)[codes]


def _names(table: RawTable, name: str, what: str) -> tuple[Codes, list[bytes]]:
    """Each row's place among the column's different values, and the names of those."""
    cells, advice = _cells(table, name), "Export the column as text, from where the ids are kept."
    if kind := ids.short_float_type(cells):
        raise ValueError(
            f"{table.name}: the column {quoted(name)} has the type {kind}, whose few digits can "
            f"merge {what}s. {advice}"
        )
    encoded = cells.dictionary_encode(null_encoding="encode")
    codes, values = np.asarray(encoded.indices), encoded.dictionary.to_pylist()
    if rounded := set(ids.rounded_among(values)):
        problem = "{} is a fraction, or a number that a float or a spreadsheet rounded, which"
        rows = np.array([x in rounded for x in values])[codes]
        table.refuse(rows, name, f"{problem} merges {what}s. {advice}")
    # Only a silo can still have a word such as NA here, and may well be called so.
    names = [
        each or (value.encode() if value in ids.MISSING else b"")
        for each, value in zip(ids.names_of(values), values, strict=True)
    ]
    problem = f"the {what} is missing. Fill it in, or remove the row."
    table.refuse(np.array([not each for each in names])[codes], name, problem)
    return codes, names


def _cells(table: RawTable, name: str) -> Any:
    """Bytes and numbers as they are stored. Anything else, such as a date, goes by its text."""
    column = table.columns[name]
    if isinstance(column, pa.DictionaryArray):
        column = column.dictionary_decode()
    column = getattr(column, "storage", column)  # Of a UUID.
    if isinstance(column, pa.Array):
        if "binary" in str(column.type) and not pa.types.is_nested(column.type):
            return column.cast(pa.large_binary())
        if pa.types.is_floating(column.type):
            return column
        if pa.types.is_decimal(column.type):
            return column.cast(pa.decimal256(76, column.type.scale))
    return table.text(name)


def _number(table: RawTable, name: str, notes: list[str]) -> tuple[Codes, list[str]]:
    text = table.text(name)
    table.refuse(pc.equal(text, ""), name, "the label is missing. Fill it in, or remove the row.")
    encoded = text.dictionary_encode()
    numbers: dict[str, int] = {}  # An accented letter is the same letter however it is composed.
    codes = [
        numbers.setdefault(unicodedata.normalize("NFC", value), len(numbers))
        for value in encoded.dictionary.to_pylist()
    ]
    for value in sorted(value for value in numbers if value.lower() in MISSING):
        notes.append(f"The label {quoted(value)} counts as a label of its own, not as missing.")
    return np.array(codes, np.int32)[np.asarray(encoded.indices)], list(numbers)


def _alike(values: list[str]) -> tuple[int, int] | None:
    """The positions of two values that differ only in spelling."""
    seen: dict[tuple[Decimal, str], int] = {}
    for index, value in enumerate(values):
        if (earlier := seen.setdefault(_meaning(value), index)) != index:
            return earlier, index
    return None


def _meaning(value: str) -> tuple[Decimal, str]:
    """What is left of a value without its spelling. Numbers sort by size, and words after them."""
    if value.removeprefix("-").replace(".", "", 1).isdecimal():
        return Decimal(value), ""
    if len(value) == 1:  # In handwriting data, a and A are two classes.
        return _AFTER_NUMBERS, value
    return _AFTER_NUMBERS, " ".join(
        unicodedata.normalize("NFKC", value).casefold().rstrip(".").split()
    )
