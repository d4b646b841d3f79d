"""The twin of `numpy_noise`, compiled by Numba when this module is imported.

Numba would call the C library's logarithm, sine and cosine for one value at a time. The series here
are vectorised, and each is cut off below float64's own rounding.
"""

import math

import numba
import numpy as np
from numba.types import Array, float32, float64, int32, uint64
from numpy.typing import NDArray

from fl_dpftrl.mechanisms.contract import Doubles, Floats

_ROOT_HALF_BITS = int(np.float64(math.sqrt(0.5)).view(np.int64))
# The terms of artanh(x)/x, sin(x)/x and cos(x), by falling powers of x².
_ARTANH = tuple(1 / (2 * k + 1) for k in reversed(range(10)))
_SINE = tuple((-1) ** k / math.factorial(2 * k + 1) for k in reversed(range(8)))
_COSINE = tuple((-1) ** k / math.factorial(2 * k) for k in reversed(range(9)))


def _series_loop(terms: tuple[float, ...], x: float) -> float:
    value = 0.0
    for k in range(len(terms)):
        value = value * (x * x) + terms[k]
    return value


def _box_muller_loop(words: NDArray[np.uint64]) -> Doubles:
    values = np.empty(len(words))
    for i in range(len(words) // 2):
        # u = (1 + excess)·2^power, with the first factor from √½ to √2.
        bits = np.float64((np.float64(words[2 * i]) + 0.5) * 2.0**-64).view(np.int64)
        power = (bits - _ROOT_HALF_BITS) >> 52
        excess = np.int64(bits - (power << 52)).view(np.float64) - 1
        x = excess / (excess + 2)  # ln(1 + excess) = 2·artanh(x)
        radius = np.sqrt(-2 * (np.int32(power) * math.log(2) + (x + x) * _series(_ARTANH, x)))
        # The angle is the nearest quarter of a turn, and a rest of at most an eighth.
        turn = words[2 * i + 1]
        quarters = (turn + np.uint64(1 << 61)) >> np.uint64(62)
        rest = np.float64(np.int64(turn - (quarters << np.uint64(62)))) * (math.pi * 2.0**-63)
        cosine, sine = _series(_COSINE, rest), rest * _series(_SINE, rest)
        if quarters & np.uint64(1):
            cosine, sine = -sine, cosine
        if quarters & np.uint64(2):
            radius = -radius
        values[2 * i], values[2 * i + 1] = radius * cosine, radius * sine
    return values


def _narrow_loop(values: Doubles, dither: NDArray[np.int32], step: float, stored: Floats) -> None:
    for i in range(len(values)):
        stored[i] = np.rint(values[i] * (1 / step) + dither[i] * 2.0**-32) * step


def _widen_loop(stored: Floats, dither: NDArray[np.int32], step: float, values: Doubles) -> None:
    for i in range(len(values)):
        values[i] = stored[i] - dither[i] * (step * 2.0**-32)


_OPTIONS = {"nogil": True, "error_model": "numpy", "fastmath": {"contract"}}
_DITHER = Array(int32, 1, "C", readonly=True)

_series = numba.njit(inline="always")(_series_loop)
box_muller = numba.njit((Array(uint64, 1, "C", readonly=True),), **_OPTIONS)(_box_muller_loop)
narrow = numba.njit((float64[::1], _DITHER, float64, float32[::1]), **_OPTIONS)(_narrow_loop)
widen = numba.njit((float32[::1], _DITHER, float64, float64[::1]), **_OPTIONS)(_widen_loop)
