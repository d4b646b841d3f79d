"""A number's mean and spread, from the totals of a `Moments`."""

import math
from dataclasses import dataclass

import numpy as np
from scipy import special

from fl_dpftrl.mechanisms.contract import Doubles
from fl_dpftrl.questions.estimate import Estimate, Z
from fl_dpftrl.questions.reading.counts import CERTAIN, Counts

# Generalised Pareto tails, from nearly exponential to heavy, with scales in half-widths of the
# core. They suit real clinical columns. No interval of a mean or a spread rests on them.
_SHAPES, _SCALES = (
    grid.reshape(-1, 1, 1) for grid in np.meshgrid([0.01, 0.15, 0.3], np.geomspace(0.1, 3, 9))
)
_MISFIT = 0.4  # How far a real tail strays from the nearest of those, as a share of each count.
_WORST = -1e30  # R² has no lower limit, and JSON has no infinity.


@dataclass(frozen=True)
class Layout:
    """The knots of a `Moments`: one piece for the core of the values, and others for the tails."""

    knots: tuple[float, ...]
    core: int = 0


class Distribution:
    """A far place's noise is multiplied by its distance, and mostly nobody is there. So a value
    takes each place in a tail only as far as it can be trusted, and fills in from a smooth tail.
    An interval must hold whatever the tails are like, so each of its ends takes in full the places
    that could push the truth past it.
    """

    def __init__(self, layout: Layout, counts: Counts) -> None:
        self._counts, self._bounds = counts, (layout.knots[0], layout.knots[-1])
        # For a place between two knots, these are the two. For a knot's place, both are that knot.
        doubled = np.repeat(layout.knots, 2)
        self._left, self._right = doubled[:-1], doubled[1:]
        self._shares, self._trust, self._people = _smoothed(layout, counts)
        # Any weights from 0 to 1 keep an interval's other end safe. It takes more of a tail than
        # the value does, since it may not fill in what it leaves out.
        self._near = 25 * self._trust / (1 + 24 * self._trust)
        middles = (self._left + self._right) / 2
        self._centre = float(np.clip(middles @ self._shares, *self._bounds))
        self._offsets = middles - self._centre

    @property
    def mean(self) -> Estimate:
        centre, offsets, (low, high) = self._centre, self._offsets, self._bounds
        limits = low - centre, high - centre
        least = self._average(offsets * np.where(offsets > 0, self._near, 1), limits).low
        most = self._average(offsets * np.where(offsets < 0, self._near, 1), limits).high
        return Estimate.within(centre, centre + least, centre + most, self._bounds)

    @property
    def std(self) -> Estimate:
        low, high = self._bounds
        shift = self._average(self._offsets * self._trust, (low - high, high - low))
        # The mean square about a point exceeds the variance by its squared distance from the mean.
        return self._root(self._centre, (high - low) / 2, ((shift.high - shift.low) / 2 / Z) ** 2)

    @property
    def root_mean_square(self) -> Estimate:
        return self._root(0.0, max(map(abs, self._bounds)), 0.0)

    def explained(self, errors: "Distribution") -> Estimate:
        """R²: one less the mean square of `errors` over this variance."""
        variance = self.std.value**2, self._square(self._centre, self._trust)[1]
        squared = errors.root_mean_square.value**2, errors._square(0.0, errors._trust)[1]
        if variance[0] == 0 or min(self._people, errors._people) == 0:
            return Estimate(0.0, _WORST, 1.0)
        # Each end allows for any tail in one of the two, and takes the likely tail in the other.
        least = _least_ratio(squared, self._square(self._centre, 1.0))
        inverse = _least_ratio(variance, errors._square(0.0, 1.0))
        low = 1 - 1 / inverse if inverse else _WORST
        return Estimate.within(1 - squared[0] / variance[0], low, 1 - least, (_WORST, 1))

    def _root(self, about: float, largest: float, excess: float) -> Estimate:
        if self._people == 0:
            return Estimate(largest, 0.0, largest)
        squares, limits = self._squares(about), (0, largest**2)
        least = self._average(squares * self._near, limits).low - excess
        most = self._average(squares, limits).high
        value = _positive(float(squares @ self._shares), self._square(about, self._trust)[1])
        return Estimate.within(value**0.5, max(least, 0) ** 0.5, max(most, 0) ** 0.5, (0, largest))

    def _squares(self, about: float) -> Doubles:
        return np.asarray((self._left - about) * (self._right - about))

    def _square(self, about: float, trust: Doubles | float) -> tuple[float, float]:
        """The mean square distance from a point, and the standard deviation of its noise."""
        counts, weights = self._counts, np.append(self._squares(about) * trust, 0.0)
        value = float(weights @ counts.values) / (self._people or 1)
        rest = weights - value * counts.present
        return value, math.sqrt(counts.covariance(rest, rest)) / (self._people or 1)

    def _average(self, weights: Doubles, limits: tuple[float, float]) -> Estimate:
        return self._counts.fieller(np.append(weights, 0.0), self._counts.present, limits)


def _smoothed(layout: Layout, counts: Counts) -> tuple[Doubles, Doubles, float]:
    """Each place's likely share, the weight of its total in that, and the people with a value."""
    found, noise = counts.values[:-1], counts.variances[:-1]
    masses, trust, people = found.copy(), np.ones(len(found)), float(found.sum())
    if people > 1e-6 and noise.any():
        knots, core = np.array(layout.knots), layout.core
        half = (knots[core + 1] - knots[core]) / 2
        below = np.arange(2 * core - 1, -1, -1), knots[core] - knots[core::-1]
        above = np.arange(2 * core + 3, len(found)), knots[core + 1 :] - knots[core + 1]
        for tail, distances in (own for own in (below, above) if len(own[0])):
            expected = _fitted(distances / half, found[tail], noise[tail], people)
            doubt = np.square(_MISFIT * expected)
            certain = found[tail] > CERTAIN * np.sqrt(noise[tail])
            trust[tail] = np.where(certain, 1, doubt / (doubt + noise[tail]))
            masses[tail] = expected + trust[tail] * (found[tail] - expected)
        # The number of people with a value is known from the other parts too.
        spare, known = people - masses.clip(0).sum(), counts.covariance(*[counts.present] * 2)
        masses = masses.clip(0) + spare * noise * trust / (noise @ trust + known)
    masses = masses.clip(0)
    if people <= 1e-6 or not masses.any():
        return np.eye(len(found))[2 * layout.core + 1], trust, 0.0
    return masses / masses.sum(), trust, people


def _fitted(knots: Doubles, found: Doubles, noise: Doubles, people: float) -> Doubles:
    """The posterior median of each place in a tail. `knots` are distances from the core's edge."""
    cuts = np.expm1(np.linspace(np.log1p(knots[:-1]), np.log1p(knots[1:]), 13, axis=1))
    t = ((cuts[:, 1:] + cuts[:, :-1]) / 2 - knots[:-1, None]) / np.diff(knots)[:, None]
    slices = -np.diff((1 + _SHAPES * cuts / _SCALES) ** (-1 / _SHAPES))
    shapes = np.zeros((len(slices), len(found)))
    shapes[:, 0::2] = np.sum(slices * 2 * t * (1 - t), axis=2)
    shapes[:, 1::2] = np.sum(slices * t**2, axis=2)
    shapes[:, 1:-1:2] += np.sum(slices * (1 - t) ** 2, axis=2)[:, 1:]
    fewest = math.sqrt(noise.max()) / 10
    sizes = np.geomspace(fewest, max(people / 2, fewest), 16)
    tails = np.multiply.outer(sizes, shapes).reshape(-1, len(found))
    variances = noise + np.square(_MISFIT * tails)
    misfits = np.minimum(np.square(found - tails) / variances, CERTAIN**2) + np.log(variances)
    weights = special.softmax(-misfits.sum(axis=1) / 2)
    return np.asarray(np.quantile(tails, 0.5, axis=0, weights=weights, method="inverted_cdf"))


def _positive(value: float, noise: float) -> float:
    """The median of a Gaussian that is cut off at 0. A spread of 0 would blow features up."""
    if noise <= 1e-12 * abs(value):
        return max(value, 0.0)
    score = max(value / noise, -2.0)
    return float(noise * (score - special.ndtri(special.ndtr(score) / 2)))


def _least_ratio(above: tuple[float, float], below: tuple[float, float]) -> float:
    """Fieller's lower limit for two positive numbers, each given with its independent noise."""
    (a, s), (b, t) = above, below
    if (room := a**2 - (Z * s) ** 2) <= 0 or a <= 0:
        return 0.0
    divisor = a * b + Z * math.sqrt((b * s) ** 2 + room * t**2)
    return room / divisor if divisor > 0 else 0.0
