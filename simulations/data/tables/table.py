"""Named columns from any format, and errors that point at a cell of the user's file."""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fl_dpftrl.simulations.data.federation import Indices

NO_LABEL = ("", "na", "n/a", "#n/a", "nan", "nat", "null", "?")
MISSING = (*NO_LABEL, "none", "-", "–", "—", ".")  # These may also be real classes.


@dataclass(frozen=True, eq=False)
class RawTable:
    """A column is an Arrow array with one value a row, or a NumPy array with several.

    `row_numbers` are the file's own. Rows after number `last_training_row` are the source's test
    split. A table with a `separator` comes from text, so its strings may spell numbers.
    """

    name: str
    columns: dict[str, Any]
    row_numbers: Indices
    last_training_row: int | None = None
    separator: str | None = None
    notes: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.row_numbers)

    def without(self, rows: NDArray[np.bool_], what: str | None = None) -> "RawTable":
        """Leave rows out. With `what`, the notes count them."""
        if not rows.any():
            return self
        columns = {
            name: column[~rows] if isinstance(column, np.ndarray) else column.filter(~rows)
            for name, column in self.columns.items()
        }
        notes = self.notes + ((f"{what} were left out: {rows.sum():,}.",) if what else ())
        return replace(self, columns=columns, row_numbers=self.row_numbers[~rows], notes=notes)

    def cell(self, index: int, column: str) -> str:
        number, last = self.row_numbers[index], self.last_training_row
        row = f"{number - last} of the test split" if last and number > last else number
        return f"row {row}, column {quoted(column)}"

    def shown(self, index: int, column: str) -> str:
        return quoted(self.text(column)[index].as_py())

    def error(self, index: int, column: str, problem: str) -> ValueError:
        return ValueError(f"{self.name}, {self.cell(index, column)}: {problem}")

    def refuse(self, rows: Any, column: str, problem: str) -> None:
        """Raise for the first marked row, if there is one. `{}` stands for the text of its cell."""
        if (row := first(rows)) is not None:
            shown = self.shown(row, column) if "{}" in problem else ""
            raise self.error(row, column, problem.replace("{}", shown))

    def text(self, name: str) -> Any:
        """A column as trimmed text, which is empty where a value is missing."""
        column = self.columns[name]
        if isinstance(column, np.ndarray):
            raise ValueError(f"{self.name}: {quoted(name)} must hold one value a row, not several.")
        if pa.types.is_floating(column.type):
            column = pc.if_else(pc.is_nan(column), None, column)
        try:
            return trimmed(column.cast(pa.large_string())).fill_null("")
        except pa.ArrowException:
            raise ValueError(
                f"{self.name}: the column {quoted(name)} has the type {column.type}, which is "
                "neither numbers nor text. Convert it, or add it to ignore_columns."
            ) from None

    def find(self, wanted: str, option: str) -> str:
        """The name of the column that `wanted` means."""
        found = [name for name in self.columns if plain(name) == plain(wanted)]
        if wanted in found or len(found) == 1:
            return wanted if wanted in found else found[0]
        problem = "several columns like" if found else "no column"
        raise ValueError(
            f"{self.name} has {problem} {quoted(wanted)}. Set {option} to one of "
            f"{listed(found or list(self.columns))}."
        )


def plain(name: str) -> str:
    """A column's name without what people vary: case, spaces, underscores and hyphens."""
    folded = unicodedata.normalize("NFKC", name).casefold()
    return "".join(folded.replace("_", " ").replace("-", " ").split())


def trimmed(cells: Any) -> Any:
    """Text without the spaces and invisible characters around it."""
    return pc.utf8_trim_whitespace(pc.utf8_trim(cells, " \0\u200b\u2060\ufeff"))


def among(cells: Any, words: Sequence[str]) -> NDArray[np.bool_]:
    return np.asarray(pc.is_in(pc.utf8_lower(cells), pa.array(words)))


def matches(cells: Any, pattern: str) -> NDArray[np.bool_]:
    return np.asarray(pc.match_substring_regex(cells, pattern, ignore_case=True))


def quoted(text: str) -> str:
    """The user's text for a message: short, and on one line."""
    return repr(text if len(text) <= 60 else text[:57] + "...")


def listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - 20:,} more" if len(names) > 20 else ""
    return ", ".join(map(quoted, names[:20])) + more


def check_distinct(place: str, names: Sequence[str]) -> None:
    seen: dict[str, int] = {}
    for position, name in enumerate(names, 1):
        if name and seen.setdefault(name, position) != position:
            raise ValueError(
                f"{place}: columns {seen[name]} and {position} are both called {quoted(name)}. "
                "Rename one."
            )


def first(mask: Any) -> int | None:
    """The index of the first true value of a NumPy or Arrow array."""
    found = np.flatnonzero(mask)
    return int(found[0]) if len(found) else None
