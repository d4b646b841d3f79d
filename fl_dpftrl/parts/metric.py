"""One of the clients' metrics, released with noise."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from fl_dpftrl import checks
from fl_dpftrl.mechanisms.contract import Doubles
from fl_dpftrl.parts.contract import Reading, Units
from fl_dpftrl.parts.vote import NORM_METRIC


@dataclass(frozen=True)
class Metric:
    """Its range becomes [−1, 1], so a missing value counts as the middle."""

    name: str
    low: float
    high: float
    share: float
    size: ClassVar[int] = 1

    def __post_init__(self) -> None:
        checks.real(
            "high", self.high, above=checks.real("low", self.low, above=-1e100), below=1e100
        )

    @property
    def words(self) -> str:
        return f"The metric {self.name!r} is clamped and noised"

    def total(self, units: Units) -> Doubles:
        return np.array([sum(self._centred(own.get(self.name)) for own in units.metrics)], float)

    def read(self, means: Doubles, reading: Reading) -> None:
        reading.metrics[self.name] = self.low + (self.high - self.low) * (float(means[0]) + 1) / 2

    def _centred(self, value: object) -> float:
        if not isinstance(value, int | float) or (isinstance(value, float) and math.isnan(value)):
            return 0.0
        return 2 * (min(max(value, self.low), self.high) - self.low) / (self.high - self.low) - 1


def metric_ranges(private_metrics: object) -> dict[str, tuple[float, float]]:
    """Check the `private_metrics` argument."""
    if not isinstance(private_metrics, Mapping):
        raise ValueError(f"private_metrics must map names to ranges, and is {private_metrics!r}.")
    ranges = {}
    for name, limits in private_metrics.items():
        argument = f"private_metrics[{name!r}]"
        if not isinstance(name, str) or name == NORM_METRIC:
            raise ValueError(f"{argument} must be named by a string other than {NORM_METRIC!r}.")
        if not isinstance(limits, tuple | list) or len(limits) != 2:
            raise ValueError(f"{argument} must be a range (low, high), and is {limits!r}.")
        low = checks.real(f"The low end of {argument}", limits[0], above=-1e100)
        high = checks.real(f"The high end of {argument}", limits[1], above=low, below=1e100)
        ranges[name] = (low, high)
    return dict(sorted(ranges.items()))
