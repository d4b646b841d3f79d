"""The AUC, the ROC curve and the calibration, from a histogram of log-odds for each outcome."""

import math
from itertools import pairwise

import numpy as np
from scipy import optimize, special

from fl_dpftrl.mechanisms.contract import Doubles
from fl_dpftrl.questions.estimate import Estimate, Z
from fl_dpftrl.questions.reading.counts import ENOUGH, Counts
from fl_dpftrl.questions.reading.ranging import Sketch
from fl_dpftrl.questions.scores import Band

LOG_ODDS = (-16.0, 16.0)
_MOST_BINS = 1000
_MOST_BANDS = 10


def bins_for(signal: float) -> int:
    """`signal` is the people with the rarer outcome, over the noise in a count. The AUC's noise
    grows as the root of the number of bins, and what they hide falls as its square."""
    return round(min(max(1.5 * max(signal, 0) ** 0.4, 3), _MOST_BINS))


def edges_for(sketch: Sketch, bins: int) -> tuple[float, ...]:
    """Bins with equal shares of the two outcomes together, if the risks are about right."""
    risks = special.expit((sketch.edges[:-1] + sketch.edges[1:]) / 2)
    weights = risks / (risks @ sketch.counts) + (1 - risks) / ((1 - risks) @ sketch.counts)
    return tuple(np.unique(sketch.quantiles(np.arange(1, bins) / bins, weights)).tolist())


class Risks:
    """Reads a histogram with two outcomes."""

    def __init__(self, sketch: Sketch, edges: tuple[float, ...], counts: Counts) -> None:
        self._sketch, self._counts = sketch, counts
        self._edges = np.array([-np.inf, *edges, np.inf])
        self._bins = len(edges) + 1
        self._zeros, self._ones = counts.values[:-1].reshape(2, -1)
        self._shares = np.diff(np.mean(self._cumulative(), axis=0))
        # Such a bin may hold equal predictions, which hide nothing, or ones too close to split.
        self._crowded = self._shares > min(2.5 / self._bins, 0.4)

    @property
    def too_few(self) -> bool:
        """Whether the rarer outcome has too few people."""
        rarer = min(self._zeros.sum(), self._ones.sum())
        return bool(rarer <= ENOUGH * math.sqrt(self._counts.variances[0]) + 1e-6)

    @property
    def tied(self) -> bool:
        return bool(self._shares @ self._crowded > 0.5) and not self.too_few

    @property
    def observed(self) -> Estimate:
        return self._counts.ratio(self._weights(0, 1), self._counts.present)

    @property
    def auc(self) -> Estimate:
        counts, zeros, ones = self._counts, self._zeros, self._ones
        sizes = [counts.people(self._weights(*one_hot)) for one_hot in ((1, 0), (0, 1))]
        if min(size.low for size in sizes) <= 1e-6:
            return Estimate(0.5, 0.0, 1.0)
        n0, n1 = zeros.sum(), ones.sum()
        zeros_below = (np.cumsum(zeros) - zeros / 2) / n0
        ones_above = 1 - (np.cumsum(ones) - ones / 2) / n1
        binned = float(ones @ zeros_below / n1)
        slopes = self._weights((ones_above - binned) / n0, (zeros_below - binned) / n1)
        # As in Fieller's interval, doubt about the divisors widens it.
        doubt = max((1 - size.low / size.value) ** 2 for size in sizes)
        variance = counts.covariance(slopes, slopes) / (1 - doubt)
        # A pair in one bin counts as half above. This is the variance of its true order.
        a, b = zeros.clip(0), ones.clip(0)
        variance += float(np.sum(a * b * (a + b + 1))) / 12 / (n0 * n1) ** 2
        hidden, crowded = _hidden(self._shares, binned), self._crowded
        likely, possible = hidden[~crowded].sum(), hidden[crowded].sum()
        value, reach = binned + likely, Z * math.sqrt(variance + (likely / 2) ** 2)
        # Where one bin holds most people, the others say nothing of the order inside it.
        reach += float((a * b) @ (self._shares > 0.6)) / 2 / (n0 * n1)
        ends = value - reach + min(possible, 0), value + reach + max(possible, 0)
        return Estimate.within(value, *ends)

    @property
    def roc(self) -> tuple[tuple[float, float], ...]:
        points = 1 - np.transpose(self._cumulative())[::-1]
        kept = np.unique(np.linspace(0, self._bins, 101).round().astype(int))
        return tuple((x, y) for x, y in points[kept].tolist())

    @property
    def calibration(self) -> tuple[Band, ...]:
        counts, bands = self._counts, []
        cuts = np.unique(np.linspace(0, self._bins, _MOST_BANDS + 1).round().astype(int))
        for start, end in pairwise(cuts):
            inside = np.zeros(self._bins)
            inside[start:end] = 1
            everyone = self._weights(inside, inside)
            ends = self._edges[[start, end]]
            low, high, middle = special.expit([*ends, *self._middles(ends)]).tolist()
            observed = counts.ratio(self._weights(0, inside), everyone)
            bands.append(Band(low, high, middle, counts.people(everyone), observed))
        return tuple(bands)

    @property
    def correction(self) -> tuple[float, float]:
        """The line from predicted to observed log-odds. Where people are few, it stays near the
        line that changes nothing."""
        middles, people = self._middles(self._edges), self._zeros + self._ones
        noise, centre = float(self._counts.variances[0]), float(self._sketch.quantiles(0.5))

        def misfit(line: Doubles, spread: Doubles) -> Doubles:
            risks = special.expit(centre + line[0] + np.exp(line[1]) * (middles - centre))
            return np.append((self._ones - risks * people) / spread, line / (2.0, 1.0))

        line, risks = np.zeros(2), np.full(self._bins, 0.5)
        for _ in range(3):  # Each bin's weight depends on the fit.
            chance = risks * (1 - risks)
            spread = np.sqrt(noise * (1 - 2 * chance) + people.clip(0) * chance + 0.01)
            line = optimize.least_squares(misfit, line, bounds=(-20, 20), args=(spread,)).x
            risks = special.expit(centre + line[0] + np.exp(line[1]) * (middles - centre))
        # Rounded, so that the optimiser's last digits are not part of the result.
        slope = float(f"{math.exp(line[1]):.6g}")
        return round(float(centre + line[0] - slope * centre), 6), slope

    def _weights(self, zeros: float | Doubles, ones: float | Doubles) -> Doubles:
        each = np.ones(self._bins)
        return np.concatenate([zeros * each, ones * each, [0.0]])

    def _cumulative(self) -> list[Doubles]:
        """For each outcome, its share below each edge. Noise could make that fall."""
        found = []
        for own in (self._zeros, self._ones):
            shares = np.cumsum(own)[:-1] / max(own.sum(), 1e-6)
            found.append(np.array([0, *optimize.isotonic_regression(shares).x.clip(0, 1), 1]))
        return found

    def _middles(self, edges: Doubles) -> Doubles:
        """The median log-odds between each two edges, by the sketch."""
        masses = np.cumsum([0, *self._sketch.counts])
        levels = np.interp(edges, self._sketch.edges, masses / masses[-1])
        return np.asarray(self._sketch.quantiles((levels[:-1] + levels[1:]) / 2))


def _hidden(shares: Doubles, binned: float) -> Doubles:
    """What the order inside each bin adds to the AUC, if the outcomes' scores are two Gaussians.

    `shares` is each bin's mean share of the two outcomes. The Gaussians' distance is the one at
    which such bins would show an AUC of `binned`.
    """
    scores, levels = np.linspace(-6, 12, 721), np.cumsum([0, *shares])

    def rates(distance: float, at: Doubles) -> tuple[Doubles, Doubles]:
        mixed = (special.ndtr(scores) + special.ndtr(scores - distance)) / 2
        cuts = np.interp(at, mixed, scores)
        return special.ndtr(cuts), special.ndtr(cuts - distance)

    def areas(distance: float, at: Doubles) -> Doubles:
        zeros, ones = rates(distance, at)
        return np.asarray(np.diff(ones) * (zeros[:-1] + zeros[1:]) / 2)

    distances = np.linspace(0, 6, 25)
    shown = np.maximum.accumulate([areas(distance, levels).sum() for distance in distances])
    distance = float(np.interp(0.5 + abs(binned - 0.5), shown, distances))
    finer = np.interp(np.arange(16 * len(shares) + 1) / 16, np.arange(len(levels)), levels)
    gained = areas(distance, finer).reshape(-1, 16).sum(axis=1) - areas(distance, levels)
    return np.asarray(np.sign(binned - 0.5) * gained)
