"""Between μ and ε, on the exact curve of the Gaussian mechanism, rounding toward more noise.

A μ-Gaussian-DP run is (ε, δ)-DP for δ = Φ(μ/2 − ε/μ) − e^ε·Φ(−μ/2 − ε/μ). dp-accounting solves this
with a root finder that may stop on either side of the root, so its answer gets a margin here.
"""

import math
from dataclasses import dataclass
from decimal import ROUND_CEILING, Context
from functools import lru_cache

import numpy as np
from dp_accounting import get_epsilon_gaussian, get_sigma_gaussian
from scipy.special import ndtri

_TOLERANCE = 1e-15
_RELATIVE_MARGIN = 1e-11
# For a tiny μ the curve's two terms cancel, which leaves an error in ε that grows with log(1/δ).
_ABSOLUTE_MARGIN = 1e-14
# Below this they cancel altogether, and ε can come out far too small. A larger μ is always safe.
_SMALL_MU = 1e-9
_LARGE_MU = 1e5


@dataclass(frozen=True)
class Releases:
    """`count` releases, each μ-Gaussian-DP, and each of which takes a unit with `probability`."""

    mu: float
    probability: float = 1.0
    count: int = 1


@lru_cache(maxsize=4096)
def epsilon_for(mu: float, delta: float) -> float:
    """The ε of a μ-Gaussian-DP run at `delta`, rounded up to nine digits."""
    if mu <= delta:
        return 0.0  # At ε = 0 the curve is Φ(μ/2) − Φ(−μ/2), which is below μ.
    if mu > _LARGE_MU:
        # The second term cannot be evaluated here. Leaving it out raises ε by about 1 in 5e9.
        epsilon = mu * (mu / 2 - float(ndtri(delta)))
    else:
        with np.errstate(divide="ignore"):
            epsilon = float(get_epsilon_gaussian(1 / max(mu, _SMALL_MU), delta, _TOLERANCE))
    margin = _RELATIVE_MARGIN * epsilon + _ABSOLUTE_MARGIN * (1 - math.log(delta))
    return round_up(epsilon + margin, digits=9)


def mu_for(epsilon: float, delta: float) -> float:
    """The largest μ, to about nine digits, for which `epsilon_for` is at most `epsilon`."""
    with np.errstate(divide="ignore"):
        mu = 1 / float(get_sigma_gaussian(epsilon, delta, _TOLERANCE))
    step = _RELATIVE_MARGIN
    while epsilon_for(mu, delta) > epsilon:
        mu, step = mu / (1 + step), 2 * step
    # The last bits of μ may then be lost, in a division or on another machine, at no cost in ε.
    return mu / (1 + _RELATIVE_MARGIN)


def remainder(mu: float, used: float) -> float:
    """The μ that is left. Gaussian releases add up in μ²."""
    return mu * math.sqrt(1 - (used / mu) ** 2)


def round_up(value: float, digits: int) -> float:
    """The least number of so many significant digits that is not below `value`."""
    if math.isinf(value):
        return value
    return float(Context(digits, ROUND_CEILING).create_decimal(repr(value)))


def format_up(value: float | None) -> str:
    """A privacy figure to five digits, never below its value. None stands for infinity."""
    return "∞" if value is None or math.isinf(value) else f"{round_up(value, digits=5):g}"
