"""Rows of separated cells, as people save them. Arrow reads each cell as text; kinds come later."""

import csv
import functools
import io
import itertools
import re
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from fl_dpftrl.simulations.data import limits
from fl_dpftrl.simulations.data.source import DataSource
from fl_dpftrl.simulations.data.tables import header
from fl_dpftrl.simulations.data.tables.table import RawTable, check_distinct, plain, quoted, trimmed


def read_delimited(data: bytes, separators: str, source: DataSource) -> RawTable:
    """Read UTF-8 text whose cells lie between one of `separators`."""
    name = source.data
    for line in itertools.islice(io.BytesIO(data), header.WITHIN):
        unquoted = b"x".join(line.split(b'"')[::2])
        gaps = max(map(unquoted.count, separators.strip(" ").encode()))
        limits.check(name, gaps + 1 if gaps else len(unquoted.split()), "columns", limits.COLUMNS)
    separator, top = header.find_separator(data, separators, source)
    if separator == " ":  # Several spaces align columns, and count as one.
        data = re.sub(rb"(?m)^ +| +(?= |$)", b"", data)
        separator, top = header.find_separator(data, separator, source)
    above, names = header.find_header(top, source)
    check_distinct(f"{name}, row {above}" if above else "column_names", names)
    limits.check_table(name, data.count(b"\n") - above, len(names))
    _check_quotes(data, separator, above, name)
    table = _parse(data, separator, above, names, name)
    if source.column_names or source.no_header:
        notes = [f"The file has no header, and its data starts in row {above + 1}."]
    else:
        notes = [f"The header is in row {above} of the file."] if above > 1 else []
    return _tidy(replace(table, notes=tuple(notes)), names, source)


def _check_quotes(data: bytes, separator: str, above: int, name: str) -> None:
    """Arrow forgives a quote that is left open, and reads the next rows into that cell."""
    lines, row = io.TextIOWrapper(io.BytesIO(data), "utf-8"), above + 1
    list(itertools.islice(csv.reader(lines, delimiter=separator), above))
    try:
        for _ in csv.reader(lines, delimiter=separator, strict=True):
            row += 1
    except csv.Error as error:
        raise ValueError(
            f"{name}, row {row}: a quoted cell is not closed, or a cell is too long ({error}). "
            "Put the whole cell in quotes, and double each quote inside it."
        ) from None


def _parse(data: bytes, separator: str, above: int, names: list[str], name: str) -> RawTable:
    """The rows below row `above`, numbered as a spreadsheet shows them."""
    skipped, ragged = [], []

    def on_other_width(row: Any) -> str:
        if row.number > above and row.text.strip(f'" \t{separator}'):
            ragged.append(row)
            return "error"
        skipped.append(row.number)
        return "skip"

    titles = [title or f"unnamed {position}" for position, title in enumerate(names, 1)]
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(data),
            pyarrow.csv.ReadOptions(column_names=titles, use_threads=False, block_size=2**24),
            pyarrow.csv.ParseOptions(
                delimiter=separator,
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=on_other_width,
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(titles, pa.string())),
        )
    except pa.ArrowInvalid:
        for row in ragged:
            raise ValueError(
                f"{name}, row {row.number}: expected {len(names)} cells and found "
                f"{row.actual_columns}, in {quoted(row.text)}. Remove any footer, and quote cells "
                f"that hold {separator!r}."
            ) from None
        raise
    numbers = np.setdiff1d(np.arange(1, len(table) + len(skipped) + 1), skipped, True)
    start = int(np.searchsorted(numbers, above + 1))
    cells = [column[start:].combine_chunks() for column in table.columns]
    if f'{separator} "'.encode() in data:  # Arrow keeps quotes that follow a space.
        cells = [pc.replace_substring_regex(each, '^ +"([^"]*)" *$', r"\1") for each in cells]
    columns = dict(zip(titles, map(trimmed, cells), strict=True))
    return RawTable(name, columns, numbers[start:], separator=separator)


def _tidy(table: RawTable, names: list[str], source: DataSource) -> RawTable:
    """Leave out blank rows, repeated headers, and columns that have no name."""

    def rows_that_are(cells: list[str]) -> Any:
        pairs = zip(table.columns.values(), cells, strict=True)
        return functools.reduce(np.logical_and, (np.asarray(pc.equal(*pair)) for pair in pairs))

    table = table.without(rows_that_are([""] * len(names)))
    table = table.without(rows_that_are(names), "Rows that repeat the header")
    options = (source.user_column, source.silo_column, *source.ignore_columns)
    asked_for, notes = {plain(option or "") for option in options}, []
    for title in [title for title in table.columns if title not in names]:
        if plain(title) not in asked_for:
            filled = np.asarray(pc.not_equal(table.columns.pop(title), ""))
            if title != "unnamed 1":
                advice = f"Name the column, or add {title!r} to ignore_columns."
                table.refuse(filled, title, f"this cell has no name above it. {advice}")
            elif filled.any():  # pandas and R write row names there.
                notes.append("The first column has no name, and was left out as row names.")
    return replace(table, notes=(*table.notes, *notes))
