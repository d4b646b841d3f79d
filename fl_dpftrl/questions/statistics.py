"""What `describe` found, and the features that follow from it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from fl_dpftrl import checks
from fl_dpftrl.parts import cells
from fl_dpftrl.questions.estimate import Estimate, Table, page

FORMAT = 1
LARGEST_BOUND = 1e15


def checked_bounds(name: str, bounds: object) -> tuple[float, float]:
    if not isinstance(bounds, tuple | list) or len(bounds) != 2:
        raise ValueError(f"{name} must be bounds (low, high), and is {bounds!r}.")
    most = LARGEST_BOUND
    low = checks.real(f"The low end of {name}", bounds[0], at_least=-most, below=most)
    high = checks.real(f"The high end of {name}", bounds[1], above=low, at_most=most)
    if high - low < max(1e-9 * abs(low), 1e-15):
        raise ValueError(f"The ends of {name} are too close. Shift or scale the values first.")
    return low, high


@dataclass(frozen=True)
class Numeric(Mapping[str, Estimate]):
    """A column's "mean", "std" and "missing" share, with its values clamped to `bounds`."""

    bounds: tuple[float, float]
    estimates: dict[str, Estimate]

    def __getitem__(self, key: str) -> Estimate:
        return self.estimates[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self.estimates)

    def __len__(self) -> int:
        return len(self.estimates)

    @property
    def scale(self) -> float:
        """The spread, unless the column is constant.

        A spread that the noise may have shrunk would blow its column up, and drown the others.
        """
        width, std = self.bounds[1] - self.bounds[0], max(self["std"].value, self["std"].high / 2)
        return std if std > max(1e-7 * abs(self["mean"].value), 1e-20 * width) else width

    def features(self, name: str) -> list[str]:
        return [name, f"{name} is missing"]

    def encode(self, column: NDArray[Any]) -> NDArray[Any]:
        values = cells.numbers(column)
        scaled = (values.clip(*self.bounds) - self["mean"].value) / self.scale
        return np.column_stack([np.nan_to_num(scaled), np.isnan(values)])

    def as_json(self) -> dict[str, Any]:
        estimates = {key: estimate.as_json() for key, estimate in self.items()}
        return {"bounds": list(self.bounds), "scale": self.scale, **estimates}


@dataclass(frozen=True)
class Categorical(Mapping[cells.Category, Estimate]):
    """The share of each category. `other` is that of missing cells and unlisted values."""

    shares: dict[cells.Category, Estimate]
    other: Estimate

    def __getitem__(self, key: cells.Category) -> Estimate:
        return self.shares[key]

    def __iter__(self) -> Iterator[cells.Category]:
        return iter(self.shares)

    def __len__(self) -> int:
        return len(self.shares)

    def features(self, name: str) -> list[str]:
        return [f"{name} = {category}" for category in self]

    def encode(self, column: NDArray[Any]) -> NDArray[Any]:
        return np.equal.outer(cells.places(column, list(self)), np.arange(len(self)))

    def as_json(self) -> dict[str, Any]:
        shares = [share.as_json() for share in self.values()]
        return {"categories": list(self), "shares": shares, "other": self.other.as_json()}


@dataclass(frozen=True, repr=False)
class Statistics(Mapping[str, Mapping[Any, Estimate]]):
    """The columns that `describe` was asked about. It prints as a table.

    `facts["age"]` has the estimates `"mean"`, `"std"` and `"missing"`, and `facts["sex"]` has each
    category's share. All of it is covered by the plan's ε.

    Attributes
    ----------
    people
        How many people the silos hold.
    notes
        Sentences on the numbers that cannot be relied on, and why.
    """

    people: Estimate
    columns: dict[str, Numeric | Categorical]
    notes: tuple[str, ...] = ()

    def __getitem__(self, name: str) -> Mapping[Any, Estimate]:
        return self.columns[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.columns)

    def __len__(self) -> int:
        return len(self.columns)

    @property
    def feature_names(self) -> list[str]:
        """One for each column of `encode`'s matrix. They depend only on what was asked."""
        return [feature for name, own in self.columns.items() for feature in own.features(name)]

    @property
    def feature_count(self) -> int:
        """The number of inputs that a model needs."""
        return len(self.feature_names)

    def encode(self, table: Any) -> NDArray[np.float32]:
        """The features of a DataFrame or a dict of columns, with a line for each row.

        A number is clamped to its bounds, centred and scaled. A second feature is 1 where it is
        missing, and the first is then 0. Each category has a feature that is 1 or 0. A row's
        features depend on that row alone, and no cell can make this raise.
        """
        found = [cells.column_of(table, name) for name in self]
        if len(lengths := {len(column) for column in found}) > 1:
            raise ValueError(f"The table's columns differ in length: {sorted(lengths)}.")
        matrix, start = np.empty((lengths.pop(), self.feature_count), np.float32), 0
        for own, column in zip(self.columns.values(), found, strict=True):
            block = own.encode(column)
            matrix[:, start : start + block.shape[1]] = block
            start += block.shape[1]
        return matrix

    def as_json(self) -> dict[str, Any]:
        """Ready for `json.dumps`."""
        return {
            "format": FORMAT,
            "people": self.people.as_json(),
            "columns": [{"name": name, **own.as_json()} for name, own in self.columns.items()],
            "notes": list(self.notes),
        }

    @classmethod
    def of_json(cls, document: Any) -> Self:
        """Read what `as_json` gave, or raise a ValueError."""
        try:
            checks.whole("format", document["format"], at_most=FORMAT)
            columns = {str(own["name"]): _column_of(own) for own in document["columns"]}
            checks.whole("The number of columns", len(columns))
            notes = tuple(map(str, document["notes"]))
            return cls(Estimate.of_json(document["people"]), columns, notes)
        except (KeyError, TypeError, ValueError, OverflowError) as error:
            raise ValueError(f"The statistics are damaged or too new: {error!r}") from error

    @property
    def heading(self) -> str:
        return f"Statistics of {self.people:,.0f} people"

    def tables(self) -> list[Table]:
        numbers, categories = [], []
        for name, own in self.columns.items():
            if isinstance(own, Numeric):
                numbers.append((name, str(own["mean"]), str(own["std"]), f"{own['missing']:.1%}"))
            else:
                shares = [*own.items(), ("(other or missing)", own.other)]
                for place, (category, share) in enumerate(shares):
                    categories.append(("" if place else name, str(category), f"{share:.1%}"))
        both = [
            Table(("column", "mean", "std", "missing"), numbers),
            Table(("column", "category", "share"), categories),
        ]
        return [table for table in both if table.rows]

    def __repr__(self) -> str:
        return page(self.heading, self.tables(), self.notes)


def _column_of(fields: Any) -> Numeric | Categorical:
    if "bounds" in fields:
        estimates = {key: Estimate.of_json(fields[key]) for key in ("mean", "std", "missing")}
        low, high = checked_bounds("bounds", fields["bounds"])
        checks.real("mean", estimates["mean"].value, at_least=low, at_most=high)
        return Numeric((low, high), estimates)
    categories = cells.checked_categories("categories", fields["categories"])
    shares = dict(zip(categories, map(Estimate.of_json, fields["shares"]), strict=True))
    return Categorical(shares, Estimate.of_json(fields["other"]))
