"""The ε of Gaussian releases that each take a Poisson sample, rounding toward more noise.

It comes from dp-accounting's pessimistic privacy loss distribution (PLD), which takes the worse of
the two directions: with the unit against without it, and the reverse. Any grid gives an upper
bound, so the choice of grid decides only how tight ε is, and how quick.
"""

import math
from dataclasses import replace
from functools import cache, lru_cache, reduce
from typing import Any, TypeAlias

from dp_accounting.pld.privacy_loss_distribution import from_gaussian_mechanism
from scipy.optimize import brentq

from fl_dpftrl.privacy import accounting
from fl_dpftrl.privacy.accounting import Releases

# Rounding in the PLD's Fourier transform moves δ by less than this for each release.
_ROUNDING = 1e-15
# Past these, e^ε nears the end of float64, and no amplification is claimed.
LARGEST_MU, _LARGEST_EPSILON = 20.0, 500.0
_MOST_POINTS = 2**15
_TOLERANCE = 1e-6


Runs: TypeAlias = tuple[Releases, ...]


def unamplified(runs: Runs, delta: float) -> float:
    """The ε for a unit that every release takes. It holds whoever knows the samples."""
    mu = math.hypot(*(run.mu * math.sqrt(run.count) for run in runs))
    return accounting.epsilon_for(mu, delta)


def least_delta(count: int) -> float:
    """The smallest δ at which so many releases are amplified."""
    return max(count, 100) / 1e14  # Ten times the margin for rounding, or more.


@lru_cache(maxsize=4096)
def epsilon_for(runs: Runs, delta: float, step: float | None = None) -> float:
    """The ε of all these releases together, on a grid of privacy losses `step` apart."""
    count, bound = sum(run.count for run in runs), unamplified(runs, delta)
    if not _amplified(runs, delta):
        return bound
    step = step or _settled_step(runs, delta)
    parts = (_one(run.mu, run.probability, step).self_compose(run.count) for run in runs)
    whole = reduce(lambda first, second: first.compose(second), parts)
    epsilon = float(whole.get_epsilon_for_delta(delta - _ROUNDING * count))
    return min(accounting.round_up(epsilon, 9), bound) if epsilon <= _LARGEST_EPSILON else bound


def with_gaussian(run: Releases, mu: float) -> Runs:
    return (run, Releases(mu)) if mu else (run,)


def epsilon_of_first(count: int, whole: Releases, delta: float, beside: float = 0.0) -> float:
    """The ε of the first releases. They share the whole run's grid, so that ε never falls."""
    first = with_gaussian(replace(whole, count=min(count, whole.count)), beside)
    if not _amplified(runs := with_gaussian(whole, beside), delta):
        return unamplified(first, delta)
    return epsilon_for(first, delta, _settled_step(runs, delta))


def _amplified(runs: Runs, delta: float) -> bool:
    return (
        unamplified(runs, delta) > 0
        and delta >= least_delta(sum(run.count for run in runs))
        and any(run.probability < 1 for run in runs)
        and all(run.mu <= LARGEST_MU for run in runs)
    )


@lru_cache(maxsize=64)
def _settled_step(runs: Runs, delta: float) -> float:
    """Refine the grid for as long as the ε on it asks for a finer one."""
    step, epsilon = math.inf, unamplified(runs, delta)
    while (finer := _step(runs, epsilon)) < step:
        step, epsilon = finer, epsilon_for(runs, delta, finer)
    return step


def mu_for(
    epsilon: float, delta: float, probability: float, count: int, beside: float = 0.0
) -> float:
    """About the largest μ of one release that keeps them all within `epsilon`. Check the result.

    `beside` is the μ of one more Gaussian release, which is not sampled.
    """
    safe = accounting.remainder(accounting.mu_for(epsilon, delta), beside) / math.sqrt(count)
    if probability == 1 or safe >= LARGEST_MU:
        return safe
    target = min(epsilon, 0.9 * _LARGEST_EPSILON)

    @cache
    def excess(mu: float) -> float:
        runs = with_gaussian(Releases(mu, probability, count), beside)
        return epsilon_for(runs, delta, _step(runs, target)) - target

    # Many releases together are nearly Gaussian, with μ² = count·probability²·(e^(μ₁²) − 1).
    low = high = min(math.sqrt(math.log1p((safe / probability) ** 2)), LARGEST_MU)
    while excess(low) > 0 and low > safe:
        low, high = low / 1.25, low
    while excess(high) <= 0 and high < LARGEST_MU:
        low, high = high, min(high * 1.25, LARGEST_MU)
    if excess(low) > 0:
        return safe
    root = brentq(excess, low, high, xtol=1e-300, rtol=_TOLERANCE) if excess(high) > 0 else high
    return max(float(root) / (1 + _TOLERANCE), safe)


def _step(runs: Runs, epsilon: float) -> float:
    """A power of two. The grid adds about step²/6 to each release's variance, so 0.1% to ε."""
    count = sum(run.count for run in runs)
    wanted = min(epsilon, _LARGEST_EPSILON) / max(200, 50 * math.sqrt(count))
    # The largest loss of one release, ten standard deviations out.
    reach = max(math.log1p(r.probability * math.expm1(r.mu * (r.mu / 2 + 10))) for r in runs)
    return float(2.0 ** math.floor(math.log2(max(wanted, reach / _MOST_POINTS, 1e-12))))


@lru_cache(maxsize=8)
def _one(mu: float, probability: float, step: float) -> Any:
    return from_gaussian_mechanism(
        1 / mu,
        sampling_prob=probability,
        value_discretization_interval=step,
        pessimistic_estimate=True,
    )
