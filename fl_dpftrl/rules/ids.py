"""What a person's id means: one name for all its spellings, in silos and in the table reader.

A name depends on that id alone. It is also the same in every type that a reader may guess for the
column, since one record can change that guess: in pandas a missing id turns 7 into 7.0, and an id
with a letter turns it back into the file's "007". Nothing here raises because of a value.
"""

import math
import operator
import re
import unicodedata
from collections.abc import Collection
from contextlib import suppress
from decimal import Decimal
from typing import Any
from uuid import UUID

import numpy as np

# From here on, one float64 stands for several integers.
_EXACT = 2**53
# Longer numbers are no ids, and longer text is not composed. Either could take minutes.
_LONGEST = 600
_LARGEST = 10**_LONGEST
_AROUND = "\0\u200b\u2060\ufeff" + "".join(filter(str.isspace, map(chr, range(0x3001))))
# What Python, pandas, R, spreadsheets and databases write for a missing value.
MISSING = frozenset(
    ["", "nan", "NaN", "NaT", "None", "<NA>", "NA", "N/A", "n/a", "#N/A", "null", "NULL", r"\N"]
)
# East Asian keyboards type full-width letters and digits.
_NARROW = {code + 0xFEE0: code for code in range(0x21, 0x7F)}
_WHOLE = re.compile(r"([+-]?)([0-9]++)")
# An exponent needs its plus sign, or hexadecimal ids such as 0e12 and 0e34 would be one number.
_FLOAT = re.compile(r"[+-]?[0-9]++(?:\.0*+|(?:[.,]([0-9]*+))?[eE]\+([0-9]{1,3}))")
_UUID = re.compile(r"\{?([0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12})\}?")
# A shortcut. It matches each line, and captures the name of one that needs no closer look: a number
# after its zeros, the lower case of a UUID, or visible ASCII that is too long to mean "missing" and
# has a character that no number has.
_PLAIN_LINE = re.compile(
    rb"(?:(?:0++(?=[1-9][0-9]*+\n))?([1-9][0-9]*+|[0-9a-f]{8}-[0-9a-f-]*+"
    rb"|(?![0-9a-fA-F]{8}-|\{)[0-9.,eE+-]*+[!-~]{5,}+)|.*+)\n"
)
_FLOATS, _SHORT_FLOATS = (float, np.floating), (np.float16, np.float32)
_SHORT_TYPE = re.compile(r"(torch\.)?b?float(8\w*|16|32)", re.IGNORECASE)


def values_of(ids: Collection[Any]) -> list[Any]:
    """A column of NumPy, pandas, Arrow or PyTorch as Python's own values."""
    try:
        for method in ("tolist", "to_pylist"):
            if hasattr(ids, method):
                return list(getattr(ids, method)())
        return list(ids)
    except Exception:  # Arrow can hold text that is not UTF-8, and then gives none of the others.
        values: list[Any] = [None] * len(ids)
        cells: Any = getattr(ids, "array", ids)
        for row in range(len(ids)):
            with suppress(Exception):
                values[row] = cells[row]
        return values


def short_float_type(ids: object) -> str | None:
    """The name of the column's type, if that is a float of fewer than 64 bits."""
    kind = getattr(ids, "dtype", getattr(ids, "type", None))
    for inner in ("categories", "dtype", "pyarrow_dtype", "value_type"):
        kind = getattr(kind, inner, kind)
    name = str(getattr(kind, "name", kind))
    name = {"float": "float32", "halffloat": "float16"}.get(name, name)  # Arrow's names.
    return name if _SHORT_TYPE.fullmatch(name) else None


def names_of(values: list[Any]) -> list[bytes | None]:
    """`name_of` each value, more quickly."""
    kinds = set(map(type, values))
    if kinds == {int} and max(map(abs, values)) < _LARGEST:
        return list(map(b"%d".__mod__, values))
    if str not in kinds:
        return list(map(name_of, values))
    text = "\n".join(values) if kinds == {str} else None
    if text is None or text.count("\n") >= len(values):
        text = "\n".join([x if type(x) is str and "\n" not in x else "" for x in values])
    plain = _PLAIN_LINE.findall(text.encode(errors="surrogatepass") + b"\n")
    return [name or name_of(x) for name, x in zip(plain, values, strict=True)]


def name_of(value: Any) -> bytes | None:
    """Equal names are one person. None is for a missing or rounded id, and for what is no id."""
    try:
        name = _name(value.as_py() if hasattr(value, "as_py") else value)
    except Exception:
        return None
    return None if name is None else name.encode(errors="surrogatepass")


def rounded_among(values: list[Any]) -> list[Any]:
    """The floats, also those written as text, that may each stand for several people's ids."""
    kinds = set(map(type, values))
    if kinds == {int} or (
        kinds == {str} and "+" not in (text := "".join(values)) and ".0" not in text
    ):
        return []
    return list(filter(_is_rounded, values))


def first_spelling(value: Any) -> bytes | None:
    """What version 0.1 hashed to find an id's group. It took text and bytes as they came."""
    if isinstance(value, bytes):
        value = value.decode(errors="surrogateescape")
    return str.encode(value, errors="surrogatepass") if isinstance(value, str) else name_of(value)


def _is_rounded(value: Any) -> bool:
    if isinstance(value, str):
        number = _FLOAT.fullmatch(str.strip(value, _AROUND))
        return bool(number and not _of_float_text(number))
    return isinstance(value, _FLOATS) and math.isfinite(value) and not _is_exact(value)


def _name(value: Any) -> str | None:
    if isinstance(value, str):
        return _of_text(value)
    if isinstance(value, _FLOATS):
        return _of_float(value)
    if isinstance(value, bytes | bytearray | memoryview):
        return _of_bytes(bytes(value))
    if isinstance(value, UUID):
        return str(value)
    if isinstance(value, Decimal):
        return _of_decimal(value)
    number = operator.index(value)
    return None if isinstance(value, bool) or abs(number) >= _LARGEST else str(number)


def _is_exact(value: Any) -> bool:
    return bool(not isinstance(value, _SHORT_FLOATS) and value.is_integer() and abs(value) < _EXACT)


def _of_float(value: Any) -> str | None:
    return str(int(value)) if _is_exact(value) else None


def _of_decimal(value: Decimal) -> str | None:
    if not value.is_finite() or abs(value.adjusted()) >= _LONGEST:
        return None
    return str(int(value)) if value == int(value) else f"{value:f}".rstrip("0")


def _of_text(text: str) -> str | None:
    text = str.strip(text, _AROUND)
    text = text if text.isascii() else text.translate(_NARROW)
    if text in MISSING:
        return None
    if number := _WHOLE.fullmatch(text):
        digits = number[2].lstrip("0")
        return number[1].strip("+") + digits if digits else "0"
    if number := _FLOAT.fullmatch(text):
        return _of_float_text(number)
    if uuid := _UUID.fullmatch(text):
        return uuid[1].lower()
    return unicodedata.normalize("NFC", text) if len(text) < _LONGEST else text


def _of_float_text(number: re.Match[str]) -> str | None:
    """R writes 100000 as 1e+05. A spreadsheet rounds 12 digits and more, as in 1.23457E+11."""
    decimals, exponent = len(number[1] or ""), int(number[2] or 0)
    if decimals < exponent and (decimals or exponent >= 11):
        return None
    return _of_float(float(number[0].replace(",", ".")))


def _of_bytes(data: bytes) -> str | None:
    """Only printable bytes are text. Trimming a binary id would merge it with its neighbours."""
    text = data.decode(errors="surrogateescape")
    if text.isprintable():
        return _of_text(text)
    return str(UUID(bytes=data)) if len(data) == 16 else f"0x{data.hex()}"
