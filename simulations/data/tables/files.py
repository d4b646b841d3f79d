"""From a file to a table, by the file's ending. Sizes are checked before anything is parsed."""

import csv
import io
import json
import re
import zlib
from contextlib import closing, suppress
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from fl_dpftrl import checks
from fl_dpftrl.simulations.data import limits
from fl_dpftrl.simulations.data.source import DataSource
from fl_dpftrl.simulations.data.tables.arrays import read_npz
from fl_dpftrl.simulations.data.tables.delimited import read_delimited
from fl_dpftrl.simulations.data.tables.table import RawTable, check_distinct, listed, plain, quoted

# A workbook with a part that is missing, or is not XML, raises KeyError or SyntaxError.
_DAMAGED = (pa.ArrowException, BadZipFile, zlib.error, OSError, EOFError, KeyError, SyntaxError)


def read_file(path: Path, source: DataSource) -> RawTable:
    readers = {
        **dict.fromkeys((".csv", ".tsv", ".txt", ".data"), _read_text),
        **dict.fromkeys((".parquet", ".pq"), _read_parquet),
        **{".jsonl": _read_json_lines, ".xlsx": _read_workbook, ".npz": read_npz},
    }
    ending = Path(path.name.lower().removesuffix(".gz")).suffix
    read = readers[checks.choice(f"The ending of {source.data}", ending, readers)]
    if read is not _read_workbook:
        source.refuse("sheet", *(() if read is _read_text else ("column_names", "no_header")))
    try:
        return read(path, source)
    except (*_DAMAGED, RuntimeError) as error:
        raise ValueError(f"{source.data} cannot be read as {ending}: {error}") from None


def _as_utf8(path: Path, source: DataSource) -> bytes:
    name, advice = source.data, "Use a part, or Parquet."
    limits.check(name, path.stat().st_size, "bytes", limits.TEXT_BYTES, advice)
    with pa.input_stream(path, "gzip" if path.suffix.lower() == ".gz" else None) as file:
        data = file.read(limits.TEXT_BYTES + 1)
    limits.check(name, len(data), "bytes or more when unpacked", limits.TEXT_BYTES, advice)
    try:
        text = io.TextIOWrapper(io.BytesIO(data), source.encoding).read()
    except LookupError:
        raise ValueError(f"encoding {source.encoding!r} is not a known text encoding.") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(
            f"{name}, line {line}: this is not {source.encoding} text. Save it as UTF-8, "
            "or set encoding, for example to cp1252 or utf-16."
        ) from None
    return (text.removeprefix("\ufeff").rstrip("\n") + "\n").encode()


def _read_text(path: Path, source: DataSource) -> RawTable:
    return read_delimited(_as_utf8(path, source), "\t;|, ", source)


def _read_json_lines(path: Path, source: DataSource) -> RawTable:
    data = _as_utf8(path, source)
    keys = {key[1] for key in re.finditer(rb'[{,]\s*"((?:[^"\\]|\\.)*+)"\s*:', data)}
    limits.check_table(source.data, data.count(b"\n"), len(keys))
    records = {}  # Arrow's reader refuses NaN and "n/a" among numbers, and names no line.
    for number, line in enumerate(io.BytesIO(data), 1):
        try:
            if line.strip():
                records[number] = {**json.loads(line)}
        except (ValueError, TypeError):
            raise ValueError(f"{source.data}, line {number}: this is not a JSON object.") from None
    columns = {
        key: _json_column(key, [record.get(key) for record in records.values()], source)
        for key in dict.fromkeys(key for record in records.values() for key in record)
    }
    return RawTable(source.data, columns, np.array(list(records)), separator="\t")


def _json_column(key: str, values: list[Any], source: DataSource) -> Any:
    """Lists of numbers keep their type, as in Parquet. Single values are read as a CSV file's."""
    as_text = plain(key) in map(plain, (*source.ignore_columns, *source.text_columns))
    if as_text or not any(isinstance(value, list | dict) for value in values):
        texts = (_cell_text(value, source.decimal or ".") for value in values)
        # JSON can spell half of an emoji, which UTF-8 cannot.
        return pa.array([text.encode(errors="backslashreplace") for text in texts], pa.string())
    with suppress(ValueError, TypeError, OverflowError):
        innermost = column = pa.array(values)
        while pa.types.is_list(innermost.type):
            innermost = innermost.flatten()
        if pa.types.is_primitive(innermost.type):
            return column
    raise ValueError(
        f"{source.data}: the column {quoted(key)} holds lists or objects, and not all are lists "
        "of numbers. Correct it, or add it to text_columns or ignore_columns."
    )


def _read_parquet(path: Path, source: DataSource) -> RawTable:
    with pyarrow.parquet.ParquetFile(path) as file:
        name, metadata = source.data, file.metadata
        limits.check_table(name, metadata.num_rows, metadata.num_columns)
        groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
        size = sum(group.total_byte_size for group in groups)
        limits.check(name, size, "bytes when unpacked", limits.UNPACKED_BYTES)
        values = sum(each.column(i).num_values for each in groups for i in range(each.num_columns))
        limits.check(name, values, "values", limits.VALUES)
        table = file.read()
    check_distinct(name, table.column_names)
    index = [title for title in table.column_names if title.startswith("__index_level_")]
    columns = {title: table[title].combine_chunks() for title in table.drop(index).column_names}
    notes = ("The unnamed pandas index was left out.",) if index else ()
    return RawTable(name, columns, np.arange(len(table)) + 1, notes=notes)


def _read_workbook(path: Path, source: DataSource) -> RawTable:
    """A sheet is written out as text, so that it is read by the same rules as a CSV file."""
    import openpyxl  # Slow to import, and no other format needs it.

    limits.check_archive(source.data, path, limits.TEXT_BYTES)
    rows, width = [], 0
    with closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as book:
        for sheet in book.worksheets:
            sheet.reset_dimensions()  # Programs often state the size wrongly.
        filled = [sheet.title for sheet in book.worksheets if any(map(any, sheet.values))]
        if not source.sheet and len(filled) != 1:
            raise ValueError(
                f"{source.data} has {len(filled)} sheets with data. "
                + (f"Set sheet to one of {listed(filled)}." if filled else "It is empty.")
            )
        for values in book[checks.choice("sheet", source.sheet or filled[0], filled)].values:
            used = max((n for n, value in enumerate(values, 1) if value is not None), default=0)
            rows.append([_cell_text(value, source.decimal or ".") for value in values[:used]])
            if used:
                limits.check_table(source.data, len(rows), width := max(width, used))
    text = io.StringIO()
    csv.writer(text, "excel-tab").writerows(row and row + [""] * (width - len(row)) for row in rows)
    return read_delimited(text.getvalue().rstrip("\r\n").encode() + b"\n", "\t", source)


def _cell_text(value: object, decimal: str) -> str:
    if isinstance(value, float):  # A fourth decimal keeps 1.234 from looking like thousands.
        text = repr(value).removesuffix(".0").replace("nan", "")
        return (text + "0" * (text[-4:-3] == "." and abs(value) > 1)).replace(".", decimal)
    if isinstance(value, list):
        return " ".join(map(str, value))
    return "" if value is None else str(value)
