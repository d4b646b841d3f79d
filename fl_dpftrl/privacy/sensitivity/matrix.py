"""The sensitivity of any lower-triangular C, of any signs: exact where it can be, else a bound."""

import math
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from fl_dpftrl.privacy.participation import Participation
from fl_dpftrl.privacy.sensitivity import Sensitivity
from fl_dpftrl.privacy.sensitivity.columns import best_sum
from fl_dpftrl.privacy.sensitivity.toeplitz import toeplitz_sensitivity

# Limits on work are in sets and array entries, so that every machine gives the same figure.
_MAX_SETS = 50_000
_MAX_SEARCH_WORK = 300_000_000
_MAX_PROFILE_WORK = 5_000_000_000


def matrix_sensitivity(matrix: NDArray[np.float64], limits: Participation) -> Sensitivity:
    n = len(matrix)
    b, k = min(limits.min_separation, n), limits.most_in(n)
    if limits.cyclic:
        # A node stays with the rounds r, r + b, …, and may take any k of those.
        pairs = [_bracket(matrix[r:, r::b], 1, k) for r in range(b)]
        attained, bound = np.max(pairs, axis=0)
    else:
        attained, bound = _bracket(matrix, b, k)
    if np.array_equal(matrix[1:, 1:], matrix[:-1, :-1]):
        bound = min(bound, toeplitz_sensitivity(matrix[:, 0], limits).squared)
    return Sensitivity.between(attained, bound)


def sensitivity_profile(matrix: NDArray[np.float64], limits: Participation) -> list[float]:
    """A non-decreasing bound on the squared sensitivity after 1, 2, …, n rounds.

    Releasing more cannot lower the true sensitivity, so a bound for later rounds holds for earlier
    ones too. That mends a bound that falls as terms cancel, and lets a large matrix skip rounds.
    """
    n, b = len(matrix), limits.min_separation
    work = n * n * (n // b + 1 if limits.cyclic else n // 16 + limits.most_in(n))
    stride = min(n * work // _MAX_PROFILE_WORK, n // 8) + 1
    bounds = np.full(n, np.inf)
    for t in range(n, 0, -stride):
        bounds[t - 1] = matrix_sensitivity(matrix[:t, :t], limits).squared
    return list(np.minimum.accumulate(bounds[::-1])[::-1].tolist())


def _bracket(columns: NDArray[np.float64], b: int, k: int) -> tuple[float, float]:
    """A lower and an upper bound, for at most k of these columns, at least b apart."""
    columns = np.ascontiguousarray(columns)
    gram = columns.T @ columns
    n = len(gram)
    k = min(k, -(-n // b))
    # Signs cancel within an entry of X, so its rounding error is relative to the columns' norms.
    norms = np.sqrt(np.diag(gram))
    sizes = np.abs(gram) + np.outer(len(columns) * np.finfo(float).eps * norms, norms)
    # Orthogonal updates attain the diagonal alone, and equal ones the plain sum.
    attained = max(float(best_sum(np.diag(gram), b, k)), gram[: k * b : b, : k * b : b].sum())
    if b == 1 and k == n:
        return attained, float(sizes.sum())
    counts = (math.comb(n - (j - 1) * (b - 1), j) for j in range(1, k + 1))
    if all(total <= _MAX_SETS for total in accumulate(counts)):
        return max(attained, _enumerated(gram, b, k)), _enumerated(sizes, b, k)
    return attained, _two_stage(sizes, b, k)


def _enumerated(entries: NDArray[np.float64], b: int, k: int) -> float:
    """The largest sum of the entries over one allowed set, by trying every set."""
    rounds = np.arange(len(entries))
    sets, sums = rounds[:, None], np.diag(entries)
    largest = sums.max()
    for _ in range(k - 1):
        parent, added = np.nonzero(sets[:, -1:] + b <= rounds)
        across = entries[sets[parent], added[:, None]].sum(axis=1)
        sets = np.column_stack([sets[parent], added])
        sums = sums[parent] + 2 * across + entries[added, added]
        largest = max(largest, sums.max())
    return float(largest)


def _two_stage(sizes: NDArray[np.float64], b: int, k: int) -> float:
    """Let each round choose the k − 1 companions that are worst for it, then choose the rounds.

    In a true set all rounds have the same companions, so this can only be larger.
    """
    n = len(sizes)
    others = np.triu(sizes, b) + np.tril(sizes, -b)
    if k * b < n and k * n * n <= _MAX_SEARCH_WORK:
        companions = best_sum(others, b, k - 1)
    else:  # Dropping either the count or the separation is quicker, and still a bound.
        any_spacing = np.sort(others, axis=1)[:, n - (k - 1) :].sum(axis=1)
        companions = np.minimum(best_sum(others, b, n), any_spacing)
    return float(best_sum(np.diag(sizes) + companions, b, k))
