"""The loops of the noise, in NumPy. `numba_noise` is their faster twin."""

import math

import numpy as np
from numpy.typing import NDArray

from fl_dpftrl.mechanisms.contract import Doubles, Floats


def box_muller(words: NDArray[np.uint64]) -> Doubles:
    """Two normal values for each two words: one for the radius, then one for the angle."""
    return polar((words[0::2] + 0.5) * 2.0**-64, words[1::2])


def polar(uniform: Doubles, turns: NDArray[np.uint64]) -> Doubles:
    radius, angle = np.sqrt(-2 * np.log(uniform)), turns.view("<i8") * (math.pi * 2.0**-63)
    values = np.empty(2 * len(radius))
    np.multiply(radius, np.cos(angle), out=values[0::2])
    np.multiply(radius, np.sin(angle), out=values[1::2])
    return values


def narrow(values: Doubles, dither: NDArray[np.int32], step: float, stored: Floats) -> None:
    """Add up to half a `step` of dither either way, and store the nearest multiple of `step`."""
    shifted = dither * 2.0**-32
    shifted += values / step
    np.multiply(np.rint(shifted, out=shifted), step, out=stored)


def widen(stored: Floats, dither: NDArray[np.int32], step: float, values: Doubles) -> None:
    """Take the dither off again."""
    np.multiply(dither, -step * 2.0**-32, out=values)
    values += stored
