"""The sensitivity when a node's columns of C are orthogonal: a search over their squared norms."""

import numpy as np
from numpy.typing import NDArray

from fl_dpftrl.privacy.participation import Participation
from fl_dpftrl.privacy.sensitivity import Sensitivity


def are_orthogonal(bands: int, limits: Participation) -> bool:
    """Columns b apart share no row if C has at most b bands. A single column needs nothing."""
    return bands <= limits.min_separation or limits.max_participations == 1


def column_sensitivity(squared_norms: NDArray[np.float64], limits: Participation) -> Sensitivity:
    """Exact, given `are_orthogonal`: X is then diagonal on every allowed set of rounds."""
    n = len(squared_norms)
    b, k = min(limits.min_separation, n), limits.most_in(n)
    # Under norms that never rise, the earliest rounds are the worst. Long runs need this shortcut.
    bound = np.maximum.accumulate(squared_norms[::-1])[::-1][::b][:k].sum()
    if squared_norms[::b][:k].sum() >= bound * (1 - 1e-13):
        return Sensitivity(float(bound))
    if limits.cyclic:
        cycles = np.concatenate([squared_norms, np.zeros(-n % b)]).reshape(-1, b)
        return Sensitivity(float(np.sort(cycles, axis=0)[-k:].sum(axis=0).max()))
    return Sensitivity(float(best_sum(squared_norms, b, k)))


def best_sum(values: NDArray[np.float64], b: int, k: int) -> NDArray[np.float64]:
    """The largest sum of at most k non-negative values at least b apart, along the first axis."""
    n = len(values)
    best = np.zeros((b + n, *values.shape[1:]))  # best[b + t] uses rounds up to t.
    if k * b >= n:  # The count cannot bind, so one sweep will do.
        for t in range(0, n, b):
            block = values[t : t + b]
            taken = np.maximum.accumulate(block + best[t : t + len(block)], axis=0)
            best[b + t : b + t + len(block)] = np.maximum(taken, best[b + t - 1])
    else:
        for _ in range(k):
            np.maximum.accumulate(values + best[:n], axis=0, out=best[b:])
    return np.asarray(best[-1])
