"""A banded Toeplitz noising matrix M. Past draws are made again, so no noise is stored."""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np

from fl_dpftrl import checks
from fl_dpftrl.mechanisms.contract import Doubles, Draw, seal
from fl_dpftrl.mechanisms.streams import combine_draws
from fl_dpftrl.mechanisms.toeplitz import Toeplitz, most_bands, padded, reciprocal


@dataclass(frozen=True, eq=False)
class BandedInverse(Toeplitz):
    """M[i, j] = coefficients[i − j]."""

    rounds: int
    coefficients: Doubles
    stored: ClassVar[int] = 0

    def __post_init__(self) -> None:
        seal("coefficients", self.coefficients, 1)
        checks.whole("bands", len(self.coefficients), at_most=most_bands(self.rounds))
        if not (self.coefficients[0] > 0 and np.all(np.abs(self.column) <= 1 + 1e-9)):
            raise ValueError("coefficients must have an inverse whose entries are at most 1.")

    @property
    def lookback(self) -> int:
        return len(self.coefficients) - 1

    @cached_property
    def column(self) -> Doubles:
        return reciprocal(self.coefficients, self.rounds)

    @property
    def noise_column(self) -> Doubles:
        return padded(self.coefficients, self.rounds)

    def step(self, t: int, draw: Draw, buffers: Doubles) -> Doubles:
        return combine_draws(self.coefficients[: t + 1], t, draw)
