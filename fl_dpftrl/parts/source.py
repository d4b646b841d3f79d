"""The one number that a question's part takes from each row."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from scipy import special

from fl_dpftrl import checks
from fl_dpftrl.mechanisms.contract import Doubles
from fl_dpftrl.parts import cells
from fl_dpftrl.parts.contract import Units

SMALLEST_PROBABILITY = 1e-4
"""The log loss takes a smaller one as this, since one person's loss must be bounded."""
MOST_MODELS = 100
_MOST_EDGES = 2000
_CHUNK = 2**15  # A few arrays of this many rows stay in the processor's cache.

Formula = Callable[[Doubles, Doubles], Any]
# Each takes a row's predictions and its observed value. SciPy's logarithms go value by value, so
# that no row is rounded by its place in the array.
_FORMULAS: dict[str, dict[str, Formula]] = {
    "binary": {
        "observed": lambda p, y: y,
        "risk": lambda p, y: p[:, 0],
        "log_odds": lambda p, y: special.logit(p[:, 0]).clip(-1e3, 1e3),
        "brier": lambda p, y: np.square(p[:, 0] - y),
        "correct": lambda p, y: (p[:, 0] > 0.5) == y,
        "log_loss": lambda p, y: _loss(np.where(y == 1, p[:, 0], 1 - p[:, 0])),
    },
    "classes": {
        "classes": lambda p, y: p.shape[1],
        "correct": lambda p, y: p.argmax(axis=1) == y,
        "log_loss": lambda p, y: _loss(p[np.arange(len(y)), y.astype(np.intp)]),
    },
    "regression": {
        "observed": lambda p, y: y,
        "error": lambda p, y: p[:, 0] - y,
        "absolute_error": lambda p, y: np.abs(p[:, 0] - y),
    },
}
TASKS = tuple(_FORMULAS)


@dataclass(frozen=True)
class Source:
    kind: str
    """Either "column", "metric" or a task."""
    name: str
    """Of the column, the metric, or one of the task's formulas."""
    model: int = 0

    def __post_init__(self) -> None:
        checks.choice("A source's kind", self.kind, ("column", "metric", *TASKS))
        checks.whole("A source's model", self.model, at_least=0, at_most=MOST_MODELS - 1)
        if self.kind in TASKS:
            checks.choice("A source's name", self.name, _FORMULAS[self.kind])
        elif not isinstance(self.name, str):
            raise ValueError(f"A source's name must be a string, and is {self.name!r}.")

    @classmethod
    def of(cls, source: Any) -> "Source":
        """Itself, or from the fields that travelled."""
        if isinstance(source, Mapping) and set(source) == {"kind", "name", "model"}:
            return cls(**source)
        if not isinstance(source, cls):
            raise ValueError(f"A source has a kind, a name and a model, and this is {source!r}.")
        return source

    @property
    def columns(self) -> tuple[str, ...]:
        return (self.name,) if self.kind == "column" else ()

    def values(self, units: Units, rows: slice) -> Doubles:
        """A new array with a number for each of these rows, or NaN where a row has none."""
        if self.kind == "column":
            return cells.numbers(units.columns[self.name][rows])
        if self.kind == "metric" and units.metrics:
            reported = (own.get(self.name) for own in units.metrics[rows])
            return cells.numbers(np.fromiter(reported, object))
        values = np.full(len(units.weights[rows]), np.nan)
        if self.kind in TASKS and self.model < len(units.predicted):
            predicted, observed = units.predicted[self.model][rows], units.observed[rows]
            with np.errstate(all="ignore"):
                if (usable := _usable(self.kind, predicted, observed)).any():
                    formula = _FORMULAS[self.kind][self.name]
                    values[usable] = formula(predicted[usable], observed[usable])
        return values


def chunks(units: Units) -> Iterator[slice]:
    return (slice(start, start + _CHUNK) for start in range(0, len(units.weights), _CHUNK))


def checked_edges(name: str, edges: object, fewest: int) -> tuple[float, ...]:
    if not isinstance(edges, list | tuple) or not fewest <= len(edges) <= _MOST_EDGES:
        raise ValueError(f"{name} must be a list of {fewest} to {_MOST_EDGES:,} numbers.")
    checked = tuple(checks.real(name, edge, above=-1e101, below=1e101) for edge in edges)
    if any(left >= right for left, right in pairwise(checked)):
        raise ValueError(f"{name} must rise.")
    return checked


def bin_of(values: Doubles, edges: tuple[float, ...]) -> cells.Indices:
    """How many edges each value has reached. For NaN it is one more than their number."""
    missing = np.isnan(values)
    if len(edges) > 100:
        return np.searchsorted(edges, values, side="right") + missing
    # For a few edges, this is several times as fast as a search, and gives the same.
    reached = missing.view(np.uint8) * np.uint8(len(edges) + 1)
    for edge in edges:
        reached += (values >= edge).view(np.uint8)
    return reached.astype(np.intp)


def _usable(task: str, predicted: Doubles, observed: Doubles) -> Any:
    width = predicted.shape[1]
    if width == 0 or (width > 1) != (task == "classes"):
        return np.zeros(len(observed), bool)
    if task == "regression":
        return np.isfinite(predicted[:, 0]) & np.isfinite(observed)
    is_label = (observed == np.floor(observed)) & (observed >= 0) & (observed < max(width, 2))
    return is_label & ((predicted >= 0) & (predicted <= 1)).all(axis=1)


def _loss(probabilities: Doubles) -> Any:
    return special.xlogy(-1, np.maximum(probabilities, SMALLEST_PROBABILITY))
