"""All that a study knows of what it trains, and of how a model is scored."""

import math
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, Protocol, Self

from flwr.app import ArrayRecord, ConfigRecord
from flwr.serverapp.strategy import Strategy
from numpy.typing import NDArray

from fl_dpftrl import checks
from fl_dpftrl.simulations.network.nodes import Train

Scores = dict[str, float]

_LOWER_IS_BETTER = ("loss", "error", "mse", "mae", "perplexity")
_RISK_TOLERANCE = 0.15


def risk_error(scores: Mapping[str, float | None]) -> float:
    """How much further the mean risk is from the observed than it may be, if there are the two."""
    mean, observed = scores.get("mean_risk"), scores.get("observed_risk")
    if mean is None or not observed:
        return 0.0
    return max(0.0, abs(mean / observed - 1) - _RISK_TOLERANCE)


def is_accuracy(name: str) -> bool:
    """Apps call it eval_acc, test-accuracy and the like."""
    return not {"acc", "accuracy"}.isdisjoint(re.split(r"[\W_]", name.lower()))


def accuracy_among(scores: Collection[str]) -> str | None:
    return _named("accuracy", [name for name in scores if is_accuracy(name)])


def _named(word: str, alike: list[str]) -> str | None:
    """The score of this very name, or else the only one like it."""
    return word if word in alike else alike[0] if len(alike) == 1 else None


@dataclass(frozen=True)
class Metric:
    """The score by which runs are tuned and compared."""

    name: str
    minimize: bool = False

    @classmethod
    def among(cls, scores: Collection[str], name: str | None, minimize: bool | None) -> Self:
        """The metric that was asked for. What was left open follows from the scores' names."""
        if name is None:
            errors = (_named(w, [s for s in scores if w in s.lower()]) for w in ("rmse", "loss"))
            usual = [each for each in (accuracy_among(scores), *errors) if each]
            if not usual and len(scores) > 1:
                raise ValueError(f"Say with metric which score to compare: {', '.join(scores)}.")
            name = next(iter(usual or scores))
        checks.choice("metric", name, scores)
        if minimize is None:
            minimize = any(word in name.lower() for word in _LOWER_IS_BETTER)
        return cls(name, minimize)

    def merit(self, scores: Mapping[str, float | None]) -> float:
        """Higher is better. A failed run has no scores, and is worse than any other."""
        value = scores.get(self.name)
        if value is None or math.isnan(value):
            return -math.inf
        return -value if self.minimize else value

    def to_beat(self, baseline: Mapping[str, float | None]) -> float:
        """The merit that a useful model exceeds: the baseline's, and a little for rounding."""
        merit = self.merit(baseline)
        return merit + 1e-6 * abs(merit) if math.isfinite(merit) else merit


@dataclass(frozen=True)
class Own:
    """How an app trains by itself, without privacy."""

    strategy: Callable[[int], Strategy]
    """Takes a seed."""
    words: str


class Learner(Protocol):
    """A model, the nodes that train it, and the data that tests it."""

    nodes: int
    population: int
    """The units that the guarantee protects: the nodes, or the people in the silos."""
    notes: tuple[str, ...]
    one_step: bool
    """Whether a node's learning rate only scales its update, as it does after a single step."""
    packages: tuple[str, ...]
    """The distributions whose versions may change a result, if they are installed."""
    train: Train
    """An engine may pickle this and call it in other processes."""
    own: Own | None

    def initial_arrays(self, seed: int) -> ArrayRecord: ...

    def train_config(self, learning_rate: float | None) -> ConfigRecord: ...

    def scores(self, server_round: int, arrays: ArrayRecord, only: str | None = None) -> Scores:
        """The model's scores. With `only`, the others may be left out to save time."""

    def baseline(self, seed: int, rounds: int) -> tuple[str, Scores]:
        """What a model has to beat to be of any use, in words, and all its scores."""

    def exported(self, arrays: ArrayRecord) -> dict[str, NDArray[Any]]:
        """The model as its user would load it."""

    def for_validation(self) -> "Learner":
        """The learner that tuning runs use. Its last note says what scores them."""

    def digest(self) -> str:
        """A hash of the data and the code, which tells whether a saved run still holds."""
