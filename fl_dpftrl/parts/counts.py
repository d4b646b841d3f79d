"""Parts that count people. A row's vector is 1 in one place, and 0 elsewhere."""

from dataclasses import dataclass

import numpy as np

from fl_dpftrl import checks
from fl_dpftrl.mechanisms.contract import Doubles
from fl_dpftrl.parts import cells
from fl_dpftrl.parts.contract import Units
from fl_dpftrl.parts.source import TASKS, Source, bin_of, checked_edges, chunks

_LARGEST_SIZE = 5000


@dataclass(frozen=True)
class Categories:
    """A place for each category of a column, and a last one for every other cell."""

    column: str
    categories: tuple[cells.Category, ...]
    share: float = 1.0

    def __post_init__(self) -> None:
        if not isinstance(self.column, str):
            raise ValueError(f"column must be a string, and is {self.column!r}.")
        checked = cells.checked_categories("categories", self.categories)
        object.__setattr__(self, "categories", checked)

    @property
    def size(self) -> int:
        return len(self.categories) + 1

    @property
    def columns(self) -> tuple[str, ...]:
        return (self.column,)

    def total(self, units: Units) -> Doubles:
        total = np.zeros(self.size)
        for rows in chunks(units):
            places = cells.places(units.columns[self.column][rows], self.categories)
            total += np.bincount(places, units.weights[rows], self.size)
        return total


@dataclass(frozen=True)
class Histogram:
    """A bin below the first edge, one from each edge on, and a last place for rows with no value.

    With several `outcomes`, each observed class has such bins of its own, one class after another.
    """

    source: Source
    edges: tuple[float, ...]
    outcomes: int = 1
    share: float = 1.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "source", Source.of(self.source))
        object.__setattr__(self, "edges", checked_edges("edges", self.edges, 0))
        most = _LARGEST_SIZE // (len(self.edges) + 1) if self.source.kind in TASKS else 1
        checks.whole("outcomes", self.outcomes, at_most=most)

    @property
    def size(self) -> int:
        return self.outcomes * (len(self.edges) + 1) + 1

    @property
    def columns(self) -> tuple[str, ...]:
        return self.source.columns

    def total(self, units: Units) -> Doubles:
        total, bins = np.zeros(self.size), len(self.edges) + 1
        for rows in chunks(units):
            places = bin_of(self.source.values(units, rows), self.edges)
            if self.outcomes > 1:
                observed = units.observed[rows] if len(units.observed) else np.full(1, np.nan)
                counted = (places < bins) & np.isin(observed, np.arange(self.outcomes))
                outcome = np.where(counted, observed, 0).astype(np.intp)
                places = np.where(counted, outcome * bins + places, self.size - 1)
            total += np.bincount(places, units.weights[rows], self.size)
        return total
