"""Learns the decays and weights of a buffered linear Toeplitz matrix."""

from collections.abc import Callable, Iterator

import numpy as np
from scipy.special import expit

from fl_dpftrl.mechanisms.blt import MAX_BUFFERS, BufferedToeplitz
from fl_dpftrl.mechanisms.contract import Doubles
from fl_dpftrl.mechanisms.design.objective import Problem
from fl_dpftrl.mechanisms.design.search import UNSTABLE, descend, spaced_loss

_WORTH_A_BUFFER = 1e-3  # in squared error


def design(problem: Problem, max_buffers: int = MAX_BUFFERS) -> BufferedToeplitz:
    """Add buffers for as long as each one pays."""
    least = np.inf
    for buffers in range(1, min(max_buffers, MAX_BUFFERS) + 1):
        fits = (_fit(problem, start) for start in _starts(problem, buffers))
        mechanism, loss = min(fits, key=lambda fit: fit[1])
        if loss > least - _WORTH_A_BUFFER:
            break
        best, least = mechanism, loss
    return best


def _starts(problem: Problem, buffers: int) -> Iterator[Doubles]:
    """Logits in the two basins: all decays within a node's absence, or one that hardly decays."""
    slowest = -np.log(problem.rounds / problem.limits.max_participations + 1)
    yield np.linspace(slowest, 1, 2 * buffers, endpoint=False)
    if buffers > 1:
        lasting = -np.log(problem.rounds) - np.array([3, 1])
        yield np.append(lasting, np.linspace(slowest, 1, 2 * buffers - 2, endpoint=False))


def _fit(problem: Problem, logits: Doubles) -> tuple[BufferedToeplitz, float]:
    """Minimise log(error × sensitivity²) over C(x) = Π (1 − zeroᵢ·x) / (1 − poleᵢ·x).

    Poles and zeros alternate on the way down from 1 to 0, which makes every weight positive. The
    variables are the first one's logit and the distances between the logits.
    """
    n = problem.rounds

    def loss(gaps: Doubles) -> tuple[float, Doubles]:
        if gaps.sum() > 20:  # Roots this close to 0 could not be told apart.
            return UNSTABLE, np.zeros(len(gaps))
        rates = expit(np.cumsum(gaps))
        poles, zeros = rates[0::2], rates[1::2]
        column, from_column = _expand(poles, zeros, n)
        noise_column, from_noise = _expand(zeros, poles, n)
        sensitivity, by_column = spaced_loss(column, problem.limits)
        error, by_noise = problem.objective.toeplitz_loss(noise_column)
        by_rate = from_column(by_column / sensitivity) + from_noise(by_noise / error)[::-1]
        by_logit = by_rate.T.ravel() * rates * (1 - rates)
        return np.log(error * sensitivity), np.cumsum(by_logit[::-1])[::-1]

    bounds = [(-20.0, 3.0), *[(1e-4, 12.0)] * (len(logits) - 1)]
    gaps, value = descend(loss, np.diff(logits, prepend=0), steps=60, tolerance=1e-7, bounds=bounds)
    rates = expit(np.cumsum(gaps))
    weights = _residues(rates[0::2], rates[1::2])[0]
    # Single precision keeps the search's last digits, which differ by processor, out of a plan.
    decays, weights = (x.astype(np.float32).astype(np.float64) for x in (1 - rates[0::2], weights))
    return BufferedToeplitz(n, decays, weights), value


def _residues(poles: Doubles, zeros: Doubles) -> tuple[Doubles, Doubles, Doubles]:
    """The weights, and the distances they are made of. Roots are given as 1 − root."""
    to_zeros = zeros - poles[:, None]
    to_poles = poles - poles[:, None] + np.eye(len(poles))
    return np.prod(to_zeros / to_poles, axis=1), to_zeros, to_poles


def _expand(poles: Doubles, zeros: Doubles, n: int) -> tuple[Doubles, Callable[[Doubles], Doubles]]:
    """The series of the ratio, and a map from its gradient to those of the poles and the zeros."""
    weights, to_zeros, to_poles = _residues(poles, zeros)
    lags = np.arange(n - 1.0)
    powers = np.exp(np.maximum(np.log1p(-poles)[:, None] * lags, -100))

    def pull_back(gradient: Doubles) -> Doubles:
        by_log_weight = weights * (powers @ gradient[1:])
        via_zeros, via_poles = by_log_weight[:, None] / to_zeros, by_log_weight[:, None] / to_poles
        by_pole = via_poles.sum(axis=1) - via_poles.sum(axis=0) - via_zeros.sum(axis=1)
        by_pole -= weights * (powers @ (lags * gradient[1:])) / (1 - poles)
        return np.stack([by_pole, via_zeros.sum(axis=0)])

    return np.concatenate([[1.0], weights @ powers]), pull_back
