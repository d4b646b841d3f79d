"""From a question's noisy totals to shares, means and spreads with their intervals."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import special

from fl_dpftrl.mechanisms.contract import Doubles
from fl_dpftrl.parts.counts import Categories, Histogram
from fl_dpftrl.parts.moments import GAIN, Moments
from fl_dpftrl.parts.vector import Vector
from fl_dpftrl.questions.asking import Answer, Inquiry
from fl_dpftrl.questions.estimate import Estimate, Z

Counting = Categories | Histogram | Moments
CERTAIN = 4.0
"""A count of this many standard deviations is taken for people, wherever it turns up."""
ENOUGH = 20.0
"""People are too few unless they outnumber the noise in one count by this factor."""
# A place in a tail is expected to hold this much of the place before it, give or take twice that.
# It suits real clinical columns, and only the values depend on it: the intervals hold without it.
_DECAY = 0.24
# In standard deviations. One false alarm far out in a tail would ruin a spread.
_OUTLIERS = 5.0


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
        return Estimate.within(value, value - reach, value + reach, (0, math.inf))

    def ratio(
        self, above: Doubles, below: Doubles, limits: tuple[float, float] = (0, 1)
    ) -> Estimate:
        """Of two weighted sums, with Fieller's interval. That is all of `limits` where the noise
        leaves open whether there is anyone below the line."""
        divisor = float(below @ self.values)
        room = divisor**2 - Z**2 * self.covariance(below, below)
        if divisor <= 1e-6 or room <= 0:
            return Estimate(sum(limits) / 2, *limits)
        value = float(above @ self.values) / divisor
        rest = above - value * below
        lean = Z**2 * self.covariance(rest, below)
        reach = math.sqrt(lean**2 + room * Z**2 * self.covariance(rest, rest))
        ends = (value - (lean + reach) / room, value - (lean - reach) / room)
        return Estimate.within(value, *ends, limits)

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


@dataclass(frozen=True)
class Layout:
    """The knots of a `Moments`: one piece for the core of the values, and others for the tails."""

    knots: tuple[float, ...]
    core: int = 0


class Distribution:
    """Reads a `Moments`.

    A far place's noise is multiplied by its distance, and mostly nobody is there. So a value takes
    each place in a tail only as far as it can be trusted. An interval must hold whatever the tails
    are like, so each of its ends takes in full the places that could push the truth past it.
    """

    def __init__(self, layout: Layout, counts: Counts) -> None:
        self._counts, self._bounds = counts, (layout.knots[0], layout.knots[-1])
        # For a place between two knots, these are the two. For a knot's place, both are that knot.
        doubled = np.repeat(layout.knots, 2)
        self._left, self._right = doubled[:-1], doubled[1:]
        self._masses, self._trust = _thinned(counts, 2 * layout.core)
        self._centre = float(np.clip(self._guess(self._left + self._right) / 2, *self._bounds))

    @property
    def mean(self) -> Estimate:
        centre, (low, high) = self._centre, self._bounds
        offsets, limits = (self._left + self._right) / 2 - centre, (low - centre, high - centre)
        least = self._average(offsets * np.where(offsets > 0, self._trust, 1), limits).low
        most = self._average(offsets * np.where(offsets < 0, self._trust, 1), limits).high
        return Estimate.within(centre, centre + least, centre + most, self._bounds)

    @property
    def std(self) -> Estimate:
        low, high = self._bounds
        offsets = ((self._left + self._right) / 2 - self._centre) * self._trust
        shift = self._average(offsets, (low - high, high - low))
        # The mean square about a point exceeds the variance by its squared distance from the mean.
        return self._root(self._centre, (high - low) / 2, ((shift.high - shift.low) / 2 / Z) ** 2)

    @property
    def root_mean_square(self) -> Estimate:
        return self._root(0.0, max(map(abs, self._bounds)), 0.0)

    def _root(self, about: float, largest: float, excess: float) -> Estimate:
        squares, limits = (self._left - about) * (self._right - about), (0, largest**2)
        least = self._average(squares * self._trust, limits).low - excess
        most = self._average(squares, limits).high
        trusted = np.append(squares * self._trust, 0.0)
        noise = math.sqrt(self._counts.covariance(trusted, trusted)) / self._people
        value = min(_positive(self._guess(squares), noise), largest**2)
        return Estimate.within(value**0.5, max(least, 0) ** 0.5, most**0.5, (0, largest))

    @property
    def _people(self) -> float:
        return max(float(self._masses.sum()), 1e-6)

    def _guess(self, weights: Doubles) -> float:
        return float(weights @ self._masses) / self._people

    def _average(self, weights: Doubles, limits: tuple[float, float]) -> Estimate:
        return self._counts.ratio(np.append(weights, 0.0), self._counts.present, limits)


def _thinned(counts: Counts, start: int) -> tuple[Doubles, Doubles]:
    """The people in each place if tails thin out, and the weight of each total in that guess."""
    found, noise = counts.values[:-1], counts.variances[:-1]
    masses, trust = found.copy(), np.ones(len(found))
    for tail, step in ((range(start - 1, -1, -1), -1), (range(start + 3, len(found)), 1)):
        for place in tail:
            if noise[place] and found[place] < _OUTLIERS * math.sqrt(noise[place]):
                expected = _DECAY * max(masses[place - step], 0)
                trust[place] = (2 * expected) ** 2 / ((2 * expected) ** 2 + noise[place])
                masses[place] = expected + trust[place] * (found[place] - expected)
    masses = masses.clip(0)
    if noise.any():
        # The number of people with a value is known from elsewhere too.
        spare, doubt = found.sum() - masses.sum(), noise * trust
        known = counts.covariance(counts.present, counts.present)
        masses = (masses + spare * doubt / (doubt.sum() + known)).clip(0)
    if masses.sum() <= 1e-6:
        masses[start : start + 3] = 1e-6
    return masses, trust


def _positive(value: float, noise: float) -> float:
    """The median of a Gaussian that is cut off at 0. A spread of 0 would blow features up."""
    if noise <= 1e-12 * abs(value):
        return max(value, 0.0)
    score = max(value / noise, -2.0)
    return float(noise * (score - special.ndtri(special.ndtr(score) / 2)))
