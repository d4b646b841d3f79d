"""The numerical search that learned mechanisms share.

Nothing here is trusted: a plan computes the sensitivity of whatever the search returns. Limits are
on steps and never on time, so equal problems give equal plans.
"""

from collections.abc import Callable, Sequence

import numpy as np
from scipy.fft import irfft, next_fast_len, rfft
from scipy.optimize import minimize

from fl_dpftrl.mechanisms.contract import Doubles
from fl_dpftrl.mechanisms.design.objective import Problem
from fl_dpftrl.mechanisms.toeplitz import most_bands
from fl_dpftrl.privacy.participation import Participation
from fl_dpftrl.privacy.sensitivity.toeplitz import evenly_spaced

UNSTABLE = 1e3
"""The logarithm of the error that stands for a trial step that went too far."""


def descend(
    loss: Callable[[Doubles], tuple[float, Doubles]],
    start: Doubles,
    *,
    steps: int,
    tolerance: float = 1e-9,
    bounds: Sequence[tuple[float | None, float | None]] | None = None,
) -> tuple[Doubles, float]:
    """The best point that L-BFGS finds, and its loss. `loss` also gives its gradient."""
    options = {"maxiter": steps, "maxfun": 2 * steps, "ftol": tolerance, "gtol": 1e-9, "maxcor": 20}
    result = minimize(loss, start, jac=True, method="L-BFGS-B", bounds=bounds, options=options)
    return result.x, float(result.fun)


def spaced_loss(column: Doubles, limits: Participation) -> tuple[float, Doubles]:
    """The squared sensitivity of a Toeplitz C at rounds 0, b, 2b, …, and its gradient."""
    total = evenly_spaced(column, limits)
    return float(total @ total), 2 * evenly_spaced(total[::-1], limits)[::-1]


def through_reciprocal(gradient: Doubles, inverse: Doubles, bands: int) -> Doubles:
    """Turn a gradient in the series 1/p into one in p's first coefficients: d(1/p) = −dp / p²."""
    size = next_fast_len(3 * len(inverse), real=True)
    return -np.asarray(irfft(rfft(gradient, size) * rfft(inverse, size).conj() ** 2, size)[:bands])


def square_root_of_sums(length: int) -> Doubles:
    """The first column of √A, which is near the best Toeplitz C for one participation."""
    return np.cumprod(np.append(1.0, 1 - 0.5 / np.arange(1, length)))


def checked_bands(problem: Problem, default: int) -> int:
    """The bands asked for, or the default. No more than the rounds can be used."""
    n = problem.rounds
    if problem.bands is None:
        return default
    if min(problem.bands, n) > most_bands(n):
        raise ValueError(
            f"bands is limited to {most_bands(n):,} for {n:,} rounds, and is {problem.bands:,}. "
            'Use fewer, or mechanism="blt".'
        )
    return min(problem.bands, n)
