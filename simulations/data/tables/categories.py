"""Classes, users and silos. All are compared as text: 007 is not 7, and NA is a name."""

import re
import unicodedata
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fl_dpftrl.simulations.data import limits
from fl_dpftrl.simulations.data.tables.table import MISSING, RawTable, first, matches, quoted

Codes = NDArray[np.int32]

_ROUNDED = r"^\d[.,]\d+e\+\d+$"
_AFTER_NUMBERS = Decimal("Infinity")
_NUMBER = re.compile(r"\W{0,3}\d[\d,]*?([.,]0*|(?P<fraction>[.,]\d+([eE][-+]?\d+)?))?\W{0,2}")
_REGRESSION = "To predict a number, use --task regression."


def read_classes(
    table: RawTable, name: str, exact: bool, notes: list[str]
) -> tuple[Codes, tuple[str, ...]]:
    """Each row's class index, and the sorted classes.

    Unless `exact`, measurements are refused, and so is one class that is spelled in two ways.
    """
    codes, found = _number(table, name, "label", notes)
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


def read_owners(table: RawTable, name: str, what: str, notes: list[str]) -> Codes:
    """Each row's user or silo, numbered in the order of their names and not of the rows."""
    codes, found = _number(table, name, what, notes)
    names = pa.array(found)
    problem = f"{{}} is a long identifier that a spreadsheet rounded, which merges {what}s."
    table.refuse(matches(names, _ROUNDED)[codes], name, f"{problem} Export the column as text.")
    if pa.types.is_floating(table.columns[name].type):
        ids = np.asarray(table.columns[name])
        problem = f"{{}} is too large for the type {ids.dtype}, which merges {what}s."
        inexact = np.spacing(abs(ids)) > 1
        table.refuse(inexact, name, f"{problem} Save the column as integers or text.")
    unspelled = pc.replace_substring_regex(pc.utf8_lower(names), r"^0+|\.0*$", "")
    if len(unspelled.unique()) < len(found):
        notes.append(
            f"Some {what}s differ only in case or in a number's spelling, as 007 and 7 do. They "
            f"are separate {what}s."
        )
    return np.asarray(pc.rank(names)).astype(np.int32)[codes] - 1


def _number(table: RawTable, name: str, what: str, notes: list[str]) -> tuple[Codes, list[str]]:
    text = table.text(name)
    table.refuse(pc.equal(text, ""), name, f"the {what} is missing. Fill it in, or remove the row.")
    encoded = text.dictionary_encode()
    numbers: dict[str, int] = {}  # An accented letter is the same letter however it is composed.
    codes = [
        numbers.setdefault(unicodedata.normalize("NFC", value), len(numbers))
        for value in encoded.dictionary.to_pylist()
    ]
    for value in sorted(value for value in numbers if value.lower() in MISSING):
        notes.append(f"The {what} {quoted(value)} counts as a {what} of its own, not as missing.")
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
