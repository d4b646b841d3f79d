"""A silo's share: its values and its part of the noise, as whole steps of a grid, modulo 2ⁿ."""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from fl_dpftrl.aggregation import randomness
from fl_dpftrl.aggregation.precision import grid_for
from fl_dpftrl.mechanisms.contract import Doubles, Mechanism
from fl_dpftrl.privacy.participation import Participation

_TILE = 1 << 15
# At least so many zeros follow the values. They add up to zero only if the masks cancel.
_CHECKS = 2
# Far enough below 2⁶³ that no value leaves int64, even thousands of times past the expected reach.
_MOST_STEPS = 2**48


@dataclass(frozen=True)
class Sharing:
    """Both sides work this out for themselves, from the plan, the file and the roster."""

    size: int
    honest: int
    """How many of the roster add noise that the server cannot know."""
    grid: float
    dtype: np.dtype[Any]

    @classmethod
    def of(cls, size: int, noise: float, roster: int, colluders: int, reach: float) -> Self:
        """`reach` is about the most that a value of the sum can be. Anything more wraps."""
        honest = max(1, roster - colluders)
        # On a coarser grid, the rounded shares would show more than their sum does.
        grid = min(grid_for(noise), 2.0 ** math.floor(math.log2(noise / math.sqrt(honest) / 4)))
        steps = (reach + 10 * noise * math.sqrt(roster / honest)) / grid
        if not steps < _MOST_STEPS:
            raise ValueError("The plan has too little noise for a sum over so many people.")
        return cls(size, honest, grid, np.dtype("<u4" if steps < 2**31 else "<u8"))

    @property
    def label(self) -> bytes:
        """Masks are bound to it. Shares on two grids would add up with too little noise."""
        return f"{self.size} {self.honest} {self.grid.hex()} {self.dtype.str}".encode()

    def zeros(self) -> NDArray[Any]:
        return np.zeros(-(-(self.size + _CHECKS) // 4) * 4, self.dtype)

    def encode(self, values: Doubles, noise: float, key: bytes) -> NDArray[Any]:
        """`noise` is what the honest silos' shares must add up to."""
        share, deviation = self.zeros(), noise / math.sqrt(self.honest) / self.grid
        for start in range(0, self.size, _TILE):
            # The whole steps are set aside, so that the values' size takes no digit of the noise.
            rest = values[start : start + _TILE] / self.grid
            rest -= (whole := np.trunc(rest))
            rest += deviation * randomness.normal(key, len(rest), start=start)
            steps = whole.astype(np.int64) + np.rint(rest).astype(np.int64)
            share[start : start + len(steps)] = steps.astype(self.dtype)
        return share

    def decode(self, total: NDArray[Any]) -> Doubles | None:
        """The noisy sum, or None if the masks did not cancel."""
        if total[self.size :].any():
            return None
        steps = total[: self.size].view(f"<i{total.itemsize}")
        return np.asarray(np.multiply(steps, self.grid, dtype=float))


def row_length(mechanism: Mechanism) -> float:
    """About the most that the entries of one row of C add up to."""
    rounds = mechanism.rounds
    column = mechanism.sensitivity(Participation(rounds, 1), rounds).value
    return math.sqrt(getattr(mechanism, "bands", rounds)) * column
