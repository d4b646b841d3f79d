"""Two small questions that find where a number's values lie inside its bounds.

The noise in a mean grows with the range, and in a variance with its square. So a coarse histogram
looks over all the bounds, and a finer one where the first found people. A mistake here costs
accuracy only: the last question still covers all the bounds.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fl_dpftrl.mechanisms.contract import Doubles
from fl_dpftrl.parts.counts import Histogram
from fl_dpftrl.parts.source import Source
from fl_dpftrl.questions.asking import Answer, Inquiry
from fl_dpftrl.questions.reading.counts import CERTAIN, Counting, ask
from fl_dpftrl.questions.reading.distribution import Layout

Bounds = tuple[float, float]
_FIRST = 0.4  # The first question's part of the two.
_MOST_BINS = 16
_MOST_PIECES = 5  # In each tail.
_PENALTY = 1.2  # A bin lengthens a run if it holds more than this many standard deviations.
_WIDENING = 2.2  # The same for a bin that is wider than its neighbour, where a mistake costs more.
_LIKELY = 4.0  # A run is taken for people if it holds this many.
_GROWTH = 2.0  # How much farther out each knot of a tail is than the last.


@dataclass(frozen=True)
class Sketch:
    """A histogram of the stretch where people were found, or one bin of all the bounds."""

    bounds: Bounds
    edges: Doubles
    counts: Doubles
    found: bool = True

    def quantiles(self, levels: Any, weights: Any = 1.0) -> Any:
        masses = np.cumsum([0, *(self.counts * weights)])
        return np.interp(levels, masses / masses[-1], self.edges)

    def layout(self) -> Layout:
        (low, high), median = self.bounds, float(self.quantiles(0.5))
        start, end = self.edges[[0, -1]]
        half = (end - start) / 2
        below = _tail(start, low, -max(median - start, half))
        above = _tail(end, high, max(end - median, half))
        return Layout(tuple(map(float, [*below[::-1], *above])), len(below) - 1)


def sketch(
    inquiry: Inquiry,
    wanted: Sequence[tuple[Source, Bounds]],
    fraction: float,
    beside: Sequence[Counting] = (),
) -> tuple[list[Sketch], list[Answer]]:
    """A sketch of each source, and the answers to the parts that go `beside` the first question."""
    # Where people are few, more bins would each hold fewer than their noise.
    signal = inquiry.population * inquiry.mu * math.sqrt(fraction * _FIRST / len(wanted))
    bins = int(np.clip(signal / 2, 4, _MOST_BINS))
    found = [Sketch(bounds, np.array(bounds), np.ones(1), False) for _, bounds in wanted]
    answers: list[Answer] = []
    for grid, own, extra in ((_coarse, _FIRST, beside), (_fine, 1 - _FIRST, ())):
        grids = [_distinct(grid(last, bins), last.bounds) for last in found]
        parts = [
            Histogram(source, tuple(edges[1:-1].tolist()))
            for (source, _), edges in zip(wanted, grids, strict=True)
        ]
        replies = ask(inquiry, [*parts, *extra], fraction * own)
        found = list(map(_occupied, found, grids, replies))
        answers += replies[len(parts) :]
    return found, answers


def _coarse(last: Sketch, bins: int) -> Doubles:
    """Even bins, and ever finer ones toward 0, where loose bounds leave most measurements."""
    low, high = last.bounds
    width, anchor = (high - low) / bins, min(max(low, 0.0), high)
    smallest = 1e-9 if width > 1e12 else min(width / 300, 0.1)
    steps = width / 3.0 ** np.arange(math.ceil(math.log(width / smallest, 3)) + 1)
    even = anchor + width * np.arange(-bins, bins + 1)
    return np.concatenate([even, anchor + steps, anchor - steps])


def _fine(last: Sketch, bins: int) -> Doubles:
    """Even bins where people were found, and ever wider ones outside."""
    start, end = last.edges[[0, -1]]
    steps = (end - start) * np.array([0.1, 0.3, 0.7, 1.5])
    return np.concatenate([np.linspace(start, end, bins + 1), start - steps, end + steps])


def _distinct(edges: Doubles, bounds: Bounds) -> Doubles:
    """In order from one bound to the other, without bins that rounding alone made."""
    low, high = bounds
    inner = np.unique(edges[(edges > low) & (edges < high)])
    gaps = np.minimum(np.diff([low, *inner]), high - inner)
    return np.array([low, *inner[gaps > 1e-12 * np.abs(inner)], high])


def _occupied(last: Sketch, edges: Doubles, answer: Answer) -> Sketch:
    """The run of bins that stands out most from the noise, and any bin that is beyond doubt."""
    counts, noise = answer.totals[:-1], max(float(answer.noise[0]), 1e-6)
    widths = np.pad(np.diff(edges), 1, "edge")
    widens = widths[1:-1] > 1.4 * np.minimum(widths[:-2], widths[2:])
    gains = np.cumsum([0, *(counts / noise - np.where(widens, _WIDENING, _PENALTY))])
    end = int(np.argmax(gains - np.minimum.accumulate(gains)))
    start = int(np.argmin(gains[: end + 1]))
    if counts[start:end].sum() <= _LIKELY * noise * math.sqrt(end - start):
        return last
    certain = np.flatnonzero(counts > CERTAIN * noise)
    start, end = min([start, *certain]), max([end, *(certain + 1)])
    return Sketch(last.bounds, edges[start : end + 1], counts[start:end].clip(noise / 1e3))


def _tail(edge: float, bound: float, reach: float) -> list[float]:
    """Knots from the core's edge to a bound, each a few times as far from the core's middle."""
    ratio = 1 + (bound - edge) / reach
    if ratio < 1.3:
        return [bound]
    pieces = min(max(round(math.log(ratio, _GROWTH)), 1), _MOST_PIECES)
    growth = min(ratio ** (1 / pieces), 1.25 * _GROWTH)
    return [*(edge + reach * (growth**piece - 1) for piece in range(pieces)), bound]
