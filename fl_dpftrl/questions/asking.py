"""All that an estimator knows of a run."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from fl_dpftrl.mechanisms.contract import Doubles
from fl_dpftrl.parts.contract import Part
from fl_dpftrl.parts.vector import Vector


@dataclass(frozen=True)
class Answer:
    """A vector's totals over all units, each plus independent Gaussian noise."""

    totals: Doubles
    noise: Doubles
    """The standard deviation in each total."""

    def split(self, vector: Vector[Part]) -> list["Answer"]:
        """One for each part."""
        ends = np.cumsum([part.size for part in vector.parts])[:-1]
        return list(map(Answer, np.split(self.totals, ends), np.split(self.noise, ends)))


@dataclass(frozen=True)
class Inquiry:
    """One call of `describe` or `score`. Its questions may follow only from earlier answers."""

    ask: Callable[[Vector[Part], float], Answer]
    """Takes a vector and a fraction of the call's μ². The fractions add up to at most 1."""
    mu: float
    """Of the whole call. A total's noise is about 1 / (μ·√(fraction · its part's share))."""
    population: float
    """A public estimate of the units that are asked."""
