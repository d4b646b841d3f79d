"""A vote on whether each update was clipped, which moves the clipping norm."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from fl_dpftrl import checks
from fl_dpftrl.mechanisms.contract import Doubles
from fl_dpftrl.parts.contract import Reading, Units

NORM_METRIC = "clipping-norm"
# Inside these limits, squares of the norm and of its noise stay within float32's range.
SMALLEST_NORM, LARGEST_NORM = 1e-12, 1e12
# An update that its client has clipped arrives at the norm, give or take rounding.
_AT_THE_NORM = 0.999
LARGEST_DEFAULT_RATE = 0.5
# In the norm's logarithm: three standard deviations of this are a factor of 2.5.
_MOST_WANDER = 0.3


@dataclass(frozen=True, kw_only=True)
class AdaptiveClipping:
    """A clipping norm that tracks a quantile of the update norms, inside the plan's ε.

    Parameters
    ----------
    initial
        The norm of round 1. Start small: a norm that shrinks leaves early noise uncancelled.
    target_quantile
        The fraction of updates that should pass unclipped.
    learning_rate
        Each round multiplies the norm by exp(learning_rate × the noisy mean vote). By default it
        is 0.5, or less where the vote's noise would make the norm wander.
    budget_share
        The share of ρ that the vote takes.
    """

    initial: float = 0.1
    target_quantile: float = 0.5
    learning_rate: float | None = None
    budget_share: float = 0.05

    def __post_init__(self) -> None:
        ranges: dict[str, dict[str, float]] = {
            "initial": {"at_least": SMALLEST_NORM, "at_most": LARGEST_NORM},
            "target_quantile": {"above": 0, "below": 1},
            "learning_rate": {"above": 0},
            "budget_share": {"above": 0, "below": 0.5},
        }
        for name, limits in ranges.items():
            if name != "learning_rate" or self.learning_rate is not None:
                object.__setattr__(self, name, checks.real(name, getattr(self, name), **limits))

    def vote(self, error: float) -> "Vote":
        """Its part, where the running sums of a cohort's mean have noise of size `error`."""
        quantile, share = self.target_quantile, self.budget_share
        noise = max(quantile, 1 - quantile) * error / math.sqrt(share)
        default = _MOST_WANDER / max(noise, _MOST_WANDER / LARGEST_DEFAULT_RATE)
        return Vote(quantile, share, self.learning_rate or default, noise)


@dataclass(frozen=True)
class Vote:
    quantile: float
    share: float
    rate: float
    noise: float
    """How far noise alone moves the norm's logarithm, as a standard deviation, at rate 1."""
    size: ClassVar[int] = 1
    words: ClassVar[str] = "The clipping norm adapts by a noisy vote"

    def __post_init__(self) -> None:
        checks.real("quantile", self.quantile, above=0, below=1)

    def total(self, units: Units) -> Doubles:
        clipped = np.fromiter(map(was_clipped, units.norms.tolist(), units.metrics), bool)
        votes = np.where(clipped, self.quantile, self.quantile - 1)
        return np.array([np.sum(votes / max(self.quantile, 1 - self.quantile))])

    def read(self, means: Doubles, reading: Reading) -> None:
        reading.metrics[NORM_METRIC] = norm = reading.clipping_norm
        step = self.rate * float(means[0]) * max(self.quantile, 1 - self.quantile)
        logarithm = np.clip(math.log(norm) + step, math.log(SMALLEST_NORM), math.log(LARGEST_NORM))
        reading.clipping_norm = math.exp(logarithm)


def was_clipped(norm: float, metrics: Mapping[str, object]) -> bool:
    """`norm` is in clipping norms. `norm_bit` is how Flower's adaptiveclipping_mod says so."""
    return norm >= _AT_THE_NORM or metrics.get("norm_bit") == 1
