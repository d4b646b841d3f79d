"""Learns a banded C: first a Toeplitz one, and from there every entry, or row and column scales.

W is the objective's workload, M = C⁻¹ the noising matrix, and N = W·M the noise in what is
trained. The error e[t] of round t is the squared norm of row t of N. Each search runs L-BFGS on the
logarithm of the error at sensitivity 1. Every gradient is derived below by the chain rule, and
`by_x` is the loss's derivative by x.

Sources: with at most b bands, one node's columns are orthogonal, so the sensitivity follows from
the column norms alone (Choquette-Choo and others, 2023, arXiv:2306.08153). McKenna (2024,
arXiv:2405.15913) searches over a banded Toeplitz C, as `fit_coefficients` does, and over the
directions of columns of equal norm. `fit_entries` adds to the latter the unequal norms of
`_allowance`. Those, and `fit_scales`, are derived here.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.typing import NDArray
from scipy.linalg.blas import dtrmm
from scipy.signal import fftconvolve

from fl_dpftrl.mechanisms.contract import Doubles, Floats
from fl_dpftrl.mechanisms.design.objective import Objective, Problem
from fl_dpftrl.mechanisms.design.search import (
    UNSTABLE,
    descend,
    square_root_of_sums,
    through_reciprocal,
)
from fl_dpftrl.mechanisms.matrix import invert
from fl_dpftrl.mechanisms.toeplitz import lower_toeplitz, reciprocal
from fl_dpftrl.privacy.participation import Participation

_KNOTS = 20


def fit_coefficients(objective: Objective, bands: int) -> Doubles:
    """The banded Toeplitz C of least error whose first column has norm 1.

    The first column of M is the power series m = 1/c, and no column of C is longer than c. The loss
    log(error(m)·‖c‖²) does not change with the scale of c, so the search needs no constraint.
    """

    def loss(coefficients: Doubles) -> tuple[float, Doubles]:
        inverse = reciprocal(coefficients, objective.rounds)
        if not np.abs(inverse).max() < 1e30:
            return UNSTABLE, np.zeros(bands)
        error, by_inverse = objective.toeplitz_loss(inverse)
        norm = float(coefficients @ coefficients)
        gradient = through_reciprocal(by_inverse / error, inverse, bands) + 2 * coefficients / norm
        return np.log(error * norm), gradient

    coefficients, _ = descend(loss, square_root_of_sums(bands), steps=100, tolerance=1e-8)
    return np.asarray(coefficients / np.linalg.norm(coefficients) * np.sign(coefficients[0]))


def fit_entries(problem: Problem, coefficients: Doubles) -> Doubles:
    """The whole matrix. The variables are the budget's shares, then the columns' directions.

    Column j is √a[j]·d/‖d‖, for its allowance a[j] and a free direction d within the bands.
    """
    n, objective = problem.rounds, problem.objective
    rows, columns = np.nonzero(np.tri(n) - np.tri(n, k=-len(coefficients)))

    def build(x: Doubles) -> tuple[Doubles, Doubles]:
        entries = x[n + 1 :]
        allowance, _ = _allowance(x[: n + 1], problem.limits)
        stretch = np.sqrt(allowance / np.bincount(columns, entries**2))[columns]
        matrix = np.zeros((n, n))
        matrix[rows, columns] = entries * stretch
        return matrix, stretch

    def loss(x: Doubles, power: int) -> tuple[float, Doubles]:
        matrix, stretch = build(x)
        inverse = invert(matrix)
        noise = objective.apply(inverse)
        if not np.abs(noise).max() < 1e30:
            return UNSTABLE, np.zeros(len(x))
        value, weights = _power_mean(np.einsum("ij,ij->i", noise, noise), power)
        # dM = −M·dC·M gives dN = −N·dC·M, and the loss changes by 2·⟨weights·N, dN⟩. So its
        # gradient in C is G = −2·Nᵀ·weights·N·Mᵀ, and both products are triangular.
        right = dtrmm(1.0, inverse.T, noise.T, trans_a=1).T
        by_entry = dtrmm(-2.0, noise.T * weights, right)[rows, columns]
        entries = matrix[rows, columns]
        allowance, pull_back = _allowance(x[: n + 1], problem.limits)
        # For column j, let outward = ⟨G_j, C_j⟩ / a[j]. C_j grows as √a[j], so the derivative by
        # a[j] is half of that. By d it is G_j less its part along C_j, times √a[j]/‖d‖.
        outward = np.bincount(columns, by_entry * entries) / allowance
        gradient = [pull_back(outward / 2), (by_entry - entries * outward[columns]) * stretch]
        return value, np.concatenate(gradient)

    x = np.concatenate([_first_shares(problem) * np.sqrt(n), coefficients[rows - columns]])
    for power in _powers(objective):
        x, _ = descend(partial(loss, power=power), x, steps=60, tolerance=1e-6)
    matrix, _ = build(x)
    return np.asarray(matrix / np.linalg.norm(matrix, axis=0).max())


def fit_scales(problem: Problem, coefficients: Doubles) -> tuple[Doubles, Doubles]:
    """The row and column scales of a Toeplitz matrix, which gain nearly as much as all entries.

    The variables are the knots of two curves: the rows' log-scales, and each cycle's share.
    With T the Toeplitz matrix of c and r the squared row scales, column j of diag(√r)·T has the
    squared length l[j] = Σ c[s]²·r[j + s]. Scaling it to its allowance a[j] gives
    C = diag(√r)·T·diag(√(a/l)), and so M = diag(√(l/a))·T⁻¹·diag(1/√r).
    """
    n, objective = problem.rounds, problem.objective
    b = min(problem.limits.min_separation, n)
    cycle = np.arange(n) // b
    # The factors 4 and 10 here and below even out the curvature, which saves most of the steps.
    row_basis = np.hstack([4 * _hats(np.arange(n)), _hats(cycle)])
    share_basis = _hats(cycle[::b])
    knots = row_basis.shape[1]
    # Single precision halves the time. Rounding keeps out the slow subnormal numbers.
    inverse = lower_toeplitz(reciprocal(coefficients, n).round(12)).astype(np.float32)
    squares = coefficients**2

    def unpack(x: Doubles) -> tuple[Doubles, Doubles, Doubles]:
        """The squares of the row scales and of the column norms that they give, and the shares."""
        rows = np.exp(np.clip(row_basis @ x[:knots], -5, 5))
        shares = np.zeros(n + 1)
        shares[:n:b], shares[n] = share_basis @ x[knots:-1], x[-1]
        return rows, fftconvolve(rows[::-1], squares)[:n][::-1], shares

    def loss(x: Doubles, power: int) -> tuple[float, Doubles]:
        rows, lengths, shares = unpack(x)
        allowance, pull_back = _allowance(shares, problem.limits)
        noising = inverse * np.sqrt(lengths / allowance).astype(np.float32)[:, None]
        noising *= (rows**-0.5).astype(np.float32)
        noise = objective.apply(noising)
        value, weights = _power_mean(np.einsum("ij,ij->i", noise, noise), power)
        # The gradient in M is 2·Wᵀ·weights·N. M[i, j] goes as √(l[i] / (a[i]·r[j])), so with
        # H = M ∘ (Wᵀ·weights·N), the derivative by log l[i] is the sum of row i of H, by log a[i]
        # its negative, and by log r[j] minus the sum of column j.
        noise *= weights.astype(np.float32)[:, None]
        noising *= objective.apply_transposed(noise)
        by_log_length, by_log_row = noising.sum(axis=1), -noising.sum(axis=0)
        # r[j] is also in l[j − s], with the factor c[s]².
        by_log_row = by_log_row + rows * fftconvolve(by_log_length / lengths, squares)[:n]
        by_share = pull_back(-by_log_length / allowance)
        gradient = [by_log_row @ row_basis, by_share[:n:b] @ share_basis, by_share[n:]]
        return value, np.concatenate(gradient)

    first = _first_shares(problem)
    shares = np.append(np.full(share_basis.shape[1], first[0]), first[n])
    x = np.append(np.zeros(knots), 10 * shares / np.linalg.norm(shares))
    for power in _powers(objective):
        x, _ = descend(partial(loss, power=power), x, steps=25, tolerance=1e-6)
    rows, lengths, shares = unpack(x)
    return np.sqrt(rows), np.sqrt(_allowance(shares, problem.limits)[0] / lengths)


def _powers(objective: Objective) -> tuple[int, ...]:
    """Means of ever higher powers close in on the largest error."""
    return (20, 200) if objective.kind == "max" else (1,)


def _power_mean(errors: Floats, power: int) -> tuple[float, Doubles]:
    """log(mean(eᵖ)) / p, and its gradient eᵖ⁻¹ / Σ eᵖ. Dividing by the worst avoids overflow."""
    worst = float(errors.max())
    relative = errors.astype(np.float64) / worst
    weights = np.maximum(relative ** (power - 1), 1e-9)
    total = weights @ relative
    return np.log(worst) + np.log(total / len(errors)) / power, weights / (total * worst)


def _allowance(
    roots: Doubles, limits: Participation
) -> tuple[Doubles, Callable[[Doubles], Doubles]]:
    """Squared column norms of sensitivity at most 1, and the map that pulls their gradient back.

    The squares of `roots`, scaled to sum to 1, are shares of the budget. Share t goes to all of the
    b rounds from t on, of which a node has at most one. A k-th of the last goes to every round.
    A node's rounds thus collect each share at most once, and 1 in all.

    With x the roots, a[t] = (Σ x[s]² over t − b < s ≤ t, + x[n]²/k) / ‖x‖². For a gradient g in a,
    the quotient rule gives 2·x[s]·(the sum of g over the rounds of share s − ⟨g, a⟩) / ‖x‖².
    """
    b, k = limits.min_separation, limits.max_participations
    total = roots @ roots
    allowance = (_window_sums(roots[:-1] ** 2, b) + roots[-1] ** 2 / k) / total + 1e-9

    def pull_back(gradient: Doubles) -> Doubles:
        by_share = np.append(_window_sums(gradient[::-1], b)[::-1], gradient.sum() / k)
        return np.asarray(2 * roots * (by_share - gradient @ allowance) / total)

    return allowance, pull_back


def _first_shares(problem: Problem) -> Doubles:
    """Nearly equal column norms. No root starts at 0, where its gradient would vanish."""
    n, b, k = problem.rounds, problem.limits.min_separation, problem.limits.max_participations
    shares = np.full(n + 1, 0.003 / min(b, n))
    shares[:n:b], shares[n] = (1, 0.01) if k * b >= n else (0.01 * k * b / n, k)
    return np.asarray(np.sqrt(shares / shares.sum()))


def _window_sums(values: Doubles, width: int) -> Doubles:
    """Entry t is the sum of the `width` values that end at t."""
    sums = np.cumsum(values)
    sums[width:] -= sums[:-width].copy()
    return sums


def _hats(positions: NDArray[np.int64]) -> Doubles:
    """A basis of the piecewise linear curves over positions 0, 1, …, through a few knots."""
    places = np.linspace(0, positions[-1], min(_KNOTS, positions[-1] + 1))
    return np.column_stack([np.interp(positions, places, unit) for unit in np.eye(len(places))])
