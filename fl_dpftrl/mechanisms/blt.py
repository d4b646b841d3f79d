"""Buffered linear Toeplitz matrices: C's first column is 1, then a sum of decaying exponentials."""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np

from fl_dpftrl.mechanisms.contract import Doubles, Draw, seal
from fl_dpftrl.mechanisms.streams import weighted_sum
from fl_dpftrl.mechanisms.toeplitz import Toeplitz

MAX_BUFFERS = 5


@dataclass(frozen=True, eq=False)
class BufferedToeplitz(Toeplitz):
    """c[0] = 1 and c[i] = Σ weights·decays^(i − 1), scaled to norm 1."""

    rounds: int
    decays: Doubles
    weights: Doubles
    lookback: ClassVar[int] = 0

    def __post_init__(self) -> None:
        for name, values in (("decays", self.decays), ("weights", self.weights)):
            seal(name, values, 1)
            if not np.all((values >= 0) & (values <= 1)):
                raise ValueError(f"{name} must be from 0 to 1.")
        if not len(self.decays) == len(self.weights) <= MAX_BUFFERS:
            raise ValueError(f"decays and weights must have one length, at most {MAX_BUFFERS}.")

    @property
    def stored(self) -> int:
        return len(self.decays)

    @cached_property
    def column(self) -> Doubles:
        return _series(self.decays, self.weights, self.rounds) / self._norm

    @cached_property
    def noise_column(self) -> Doubles:
        # `step` multiplies its buffers by diag(decays) − 1·weightsᵀ, which is similar to this.
        root = np.sqrt(self.weights)
        decays, modes = np.linalg.eigh(np.diag(self.decays) - np.outer(root, root))
        return _series(decays, -((root @ modes) ** 2), self.rounds) * self._norm

    @cached_property
    def _norm(self) -> float:
        return float(np.linalg.norm(_series(self.decays, self.weights, self.rounds)))

    def step(self, t: int, draw: Draw, buffers: Doubles) -> Doubles:
        """Solve row t of C·x = z. Buffer j holds Σ decays[j]^(t − 1 − s)·x[s] over s < t."""
        noise = draw(t, 0)
        noise *= self._norm
        noise -= weighted_sum(self.weights, buffers)
        for decay, buffer in zip(self.decays.tolist(), buffers, strict=True):
            buffer *= decay
            buffer += noise
        return noise


def _series(decays: Doubles, weights: Doubles, length: int) -> Doubles:
    return np.concatenate([[1.0], weights @ decays[:, None] ** np.arange(length - 1)])
