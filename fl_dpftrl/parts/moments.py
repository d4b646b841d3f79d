"""A part from which a number's count, sum and sum of squares follow exactly."""

from dataclasses import dataclass

import numpy as np

from fl_dpftrl.mechanisms.contract import Doubles
from fl_dpftrl.parts.contract import Units
from fl_dpftrl.parts.source import Source, bin_of, checked_edges, chunks

GAIN = 1.87
"""Just under √3.5, the most that keeps a row's norm at 1."""


@dataclass(frozen=True)
class Moments:
    """A place for each knot, one between each two, and a last one for rows with no value.

    A value is clamped to the outer knots. If it then lies a fraction t of the way from one knot to
    the next, it puts (1 − t)², GAIN · 2t(1 − t) and t² in the three places from the one to the
    other. With s = t(1 − t) ≤ 1/4, the squared norm is 1 − 4s + (2 + 4·GAIN²)·s² ≤ 1.

    These are Bernstein's polynomials, so every quadratic of the value is a weighted sum of the
    places. A far tail has places of its own, whose noise a reader can leave out.
    """

    source: Source
    knots: tuple[float, ...]
    share: float = 1.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "source", Source.of(self.source))
        object.__setattr__(self, "knots", checked_edges("knots", self.knots, 2))

    @property
    def size(self) -> int:
        return 2 * len(self.knots)

    @property
    def columns(self) -> tuple[str, ...]:
        return self.source.columns

    @np.errstate(under="ignore")
    def total(self, units: Units) -> Doubles:
        total, knots = np.zeros(self.size), np.array(self.knots)
        # Rows with no value fall in one more piece, past the last, whose t is NaN and never used.
        widths, count = np.diff(knots), len(knots)
        for rows in chunks(units):
            values, weights = self.source.values(units, rows), units.weights[rows]
            piece = bin_of(values, self.knots[1:-1])
            # Rounding is monotone, so t stays in [0, 1].
            t = values.clip(knots[0], knots[-1], out=values)
            t -= knots.take(piece, mode="clip")
            t /= widths.take(piece, mode="clip")
            rest = 1 - t
            weighted = weights * t
            total[:-2:2] += np.bincount(piece, weights * rest * rest, count)[:-1]
            total[1:-1:2] += np.bincount(piece, weighted * rest, count)[:-1] * (2 * GAIN)
            total[2::2] += np.bincount(piece, weighted * t, count)[:-1]
            total[-1] += weights @ np.isnan(t)
        return total
