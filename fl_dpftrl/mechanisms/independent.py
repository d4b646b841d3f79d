"""Fresh noise in every round: C = I."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from fl_dpftrl.mechanisms.contract import Doubles, Draw
from fl_dpftrl.mechanisms.toeplitz import Toeplitz, padded


@dataclass(frozen=True)
class Independent(Toeplitz):
    rounds: int
    bands: ClassVar[int] = 1
    stored: ClassVar[int] = 0
    lookback: ClassVar[int] = 0

    @property
    def column(self) -> Doubles:
        return padded(np.ones(1), self.rounds)

    @property
    def noise_column(self) -> Doubles:
        return self.column

    def step(self, t: int, draw: Draw, buffers: Doubles) -> Doubles:
        return draw(t, 0)
