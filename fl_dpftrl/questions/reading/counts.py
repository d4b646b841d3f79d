"""Asking a question whose parts count people, and reading ratios of those counts."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from fl_dpftrl.mechanisms.contract import Doubles
from fl_dpftrl.parts.counts import Categories, Histogram
from fl_dpftrl.parts.moments import GAIN, Moments
from fl_dpftrl.parts.vector import Vector
from fl_dpftrl.questions.asking import Answer, Inquiry
from fl_dpftrl.questions.estimate import Estimate, Z

Counting = Categories | Histogram | Moments
CERTAIN = 5.0
"""A count of this many standard deviations is taken for people, wherever it turns up. One
false alarm far out in a tail would ruin a spread."""
ENOUGH = 20.0
"""People are too few unless they outnumber the noise in one count by this factor."""


def ask(inquiry: Inquiry, parts: Sequence[Counting], fraction: float) -> list[Answer]:
    """One answer for each part. The parts' shares are taken as proportions."""
    whole = math.fsum(part.share for part in parts)
    vector = Vector(tuple(replace(part, share=part.share / whole) for part in parts))
    return inquiry.ask(vector, fraction).split(vector)


@dataclass(frozen=True)
class Counts:
    """One part's totals, in people. The last counts those with no value.

    All the parts of a question count the same people. `values` is moved by least squares so that
    it adds up to their best estimate, whose variance is `people_variance`.
    """

    values: Doubles
    variances: Doubles
    """Of the noise in each total, before that move."""
    people_variance: float

    @property
    def present(self) -> Doubles:
        """The weights that count those with a value."""
        return np.append(np.ones(len(self.values) - 1), 0.0)

    @property
    def too_few(self) -> bool:
        return bool(self.present @ self.values <= ENOUGH * math.sqrt(self.variances[0]) + 1e-6)

    def covariance(self, one: Doubles, other: Doubles) -> float:
        """Of two weighted sums of the values."""
        if (whole := self.variances.sum()) == 0:
            return 0.0
        a, b = one @ self.variances / whole, other @ self.variances / whole
        return float(((one - a) * (other - b)) @ self.variances + a * b * self.people_variance)

    def people(self, weights: Doubles) -> Estimate:
        value = float(weights @ self.values)
        reach = Z * math.sqrt(self.covariance(weights, weights))
        return Estimate.within(value, value - reach, max(value + reach, reach / 2), (0, math.inf))

    def ratio(
        self, above: Doubles, below: Doubles, limits: tuple[float, float] = (0, 1)
    ) -> Estimate:
        """Of two weighted sums, whose true ratio lies within `limits`."""
        found = self.fieller(above, below, limits)
        # Noise can carry a whole interval past a limit. What is left must not look exact.
        least = (found.high - found.low) / 4
        low, high = min(found.low, limits[1] - least), max(found.high, limits[0] + least)
        return Estimate.within(found.value, low, high, limits)

    def fieller(self, above: Doubles, below: Doubles, limits: tuple[float, float]) -> Estimate:
        """A ratio with Fieller's interval, not cut to `limits`. It is all of them where the noise
        leaves open whether there is anyone below the line."""
        divisor = float(below @ self.values)
        room = divisor**2 - Z**2 * self.covariance(below, below)
        if divisor <= 1e-6 or room <= 0:
            return Estimate(sum(limits) / 2, *limits)
        value = float(above @ self.values) / divisor
        rest = above - value * below
        lean = Z**2 * self.covariance(rest, below)
        reach = math.sqrt(lean**2 + room * Z**2 * self.covariance(rest, rest))
        return Estimate(value, value - (lean + reach) / room, value - (lean - reach) / room)

    def share(self, place: int) -> Estimate:
        """Of all the people."""
        one = np.zeros(len(self.values))
        one[place] = 1
        return self.ratio(one, np.ones(len(one)))


def count(inquiry: Inquiry, parts: Sequence[Counting], fraction: float) -> list[Counts]:
    """Ask one question, and pool what its parts say about the number of people."""
    found = []
    for part, answer in zip(parts, ask(inquiry, parts, fraction), strict=True):
        gains = np.ones(part.size)
        if isinstance(part, Moments):
            gains[1:-1:2] = GAIN
        found.append((answer.totals / gains, np.square(answer.noise / gains)))
    if not all(variances.all() for _, variances in found):
        return [Counts(values, variances, float(variances.sum())) for values, variances in found]
    precisions = [1 / variances.sum() for _, variances in found]
    people = np.average([values.sum() for values, _ in found], weights=precisions)
    return [
        Counts(values + (people - values.sum()) * noise / noise.sum(), noise, 1 / sum(precisions))
        for values, noise in found
    ]
