"""Fresh noise on every running sum: C = A. Each round takes the last round's noise back."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from fl_dpftrl.mechanisms.contract import Doubles, Draw
from fl_dpftrl.mechanisms.toeplitz import Toeplitz, padded


@dataclass(frozen=True)
class Prefix(Toeplitz):
    rounds: int
    stored: ClassVar[int] = 0
    lookback: ClassVar[int] = 1

    @property
    def column(self) -> Doubles:
        return np.ones(self.rounds)

    @property
    def noise_column(self) -> Doubles:
        return padded(np.array([1.0, -1.0]), self.rounds)

    def step(self, t: int, draw: Draw, buffers: Doubles) -> Doubles:
        noise = draw(t, 0)
        if t > 0:
            noise -= draw(t - 1, 0)
        return noise
