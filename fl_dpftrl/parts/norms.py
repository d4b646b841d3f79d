"""Parts that a run uses to watch and to steer itself. Each follows from an update's norm.

Their shares change from round to round. So each is read as it was released, not divided by its
share, and added up over the rounds: only then does later noise cancel earlier noise.
"""

import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from fl_dpftrl import checks
from fl_dpftrl.mechanisms.contract import Doubles
from fl_dpftrl.parts.contract import Reading, Units
from fl_dpftrl.parts.vote import was_clipped

CENTRES = np.arange(-20.0, 21.0)
"""Natural logarithms of norms, from 2e-9 to 5e8."""
LARGEST_SCALE = 1e6
_AT_A_TIME = 1 << 12
_NOTHING = 1e-60  # A silo rounds a norm of zero up, by far less than this.


@dataclass(frozen=True)
class _Measure:
    share: float

    def read(self, means: Doubles, reading: Reading) -> None:
        reading.measured[type(self)] = means * math.sqrt(self.share)


@dataclass(frozen=True)
class Contributors(_Measure):
    """1 for a usable update. If `strict`, one that is all zeros does not count."""

    strict: bool
    size: ClassVar[int] = 1

    def total(self, units: Units) -> Doubles:
        counted = units.norms > _NOTHING if self.strict else units.norms >= 0
        return np.array([np.count_nonzero(counted)], float)


@dataclass(frozen=True)
class Clipped(_Measure):
    size: ClassVar[int] = 1

    def total(self, units: Units) -> Doubles:
        return np.array([sum(map(was_clipped, units.norms.tolist(), units.metrics))], float)


@dataclass(frozen=True)
class Lengths(_Measure):
    """A smooth histogram of the norms that are not zero. `unit` is the round's clipping norm."""

    unit: float
    size: ClassVar[int] = len(CENTRES)

    def __post_init__(self) -> None:
        checks.real("unit", self.unit, above=0)

    def total(self, units: Units) -> Doubles:
        with np.errstate(over="ignore"):
            return _histogram(units.norms[units.norms > _NOTHING] * self.unit)


@dataclass(frozen=True)
class Balance(_Measure):
    """A smooth histogram of how much longer the other gradients are than that of array `bias`.

    A silo multiplies the bias's gradient by `scale` before it clips. Its margin pays for that
    rounding, and in this range no square's underflow comes near the least clipping norm.
    """

    bias: str
    scale: float
    size: ClassVar[int] = len(CENTRES)

    def __post_init__(self) -> None:
        if not isinstance(self.bias, str):
            raise ValueError(f"bias must be a string, and is {self.bias!r:.80}.")
        checks.real("scale", self.scale, at_least=1 / LARGEST_SCALE, at_most=LARGEST_SCALE)

    def total(self, units: Units) -> Doubles:
        return _histogram(units.balances[~np.isnan(units.balances)])


def _histogram(norms: Doubles) -> Doubles:
    starts = range(0, len(norms), _AT_A_TIME)
    return sum((bells(norms[at : at + _AT_A_TIME]).sum(0) for at in starts), 0 * CENTRES)


def bells(norms: Doubles) -> Doubles:
    """For each norm, a bell curve around its logarithm, whose length is just under 1."""
    logarithms = np.log(np.clip(norms, *np.exp(CENTRES[[0, -1]])))
    curves = np.exp(-0.5 * np.minimum((logarithms[:, None] - CENTRES) ** 2, 200))
    return np.asarray(curves / ((1 + 1e-9) * np.linalg.norm(curves, axis=1, keepdims=True)))
