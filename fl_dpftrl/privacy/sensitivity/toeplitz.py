"""The sensitivity of a lower-triangular Toeplitz matrix, in linear time."""

import numpy as np
from numpy.typing import NDArray

from fl_dpftrl.privacy.participation import Participation
from fl_dpftrl.privacy.sensitivity import Sensitivity


def toeplitz_sensitivity(coefficients: NDArray[np.float64], limits: Participation) -> Sensitivity:
    """Bound the sensitivity of the n × n matrix C[i, j] = c[i − j], for any signs.

    For rounds i ≤ j, X_ij = Σ c[s]·c[s + j − i] over s < n − j. Let e ≥ |c| be non-increasing from
    index b on. In any allowed set, counting from 0, the q-th round is at least q·b, and lies at
    least (q − p)·b after the p-th. So |X_ij| is at most the same sum for e at rounds p·b and q·b:
    that sum has no fewer terms, and none is smaller. Rounds 0, b, 2b, … of e thus bound every set.
    They are allowed under the cyclic rule too, so the bound is exact wherever e = c.
    """
    attained = evenly_spaced(coefficients, limits)
    bound = evenly_spaced(envelope(coefficients, limits), limits)
    return Sensitivity.between(float(attained @ attained), float(bound @ bound))


def envelope(coefficients: NDArray[np.float64], limits: Participation) -> NDArray[np.float64]:
    """The least e ≥ |c| that does not rise from index b on. One participation needs only |c|."""
    result = np.abs(coefficients)
    if limits.most_in(len(result)) > 1:
        tail = result[limits.min_separation :][::-1]
        np.maximum.accumulate(tail, out=tail)
    return result


def evenly_spaced(coefficients: NDArray[np.float64], limits: Participation) -> NDArray[np.float64]:
    """The sum of columns 0, b, 2b, … of the Toeplitz matrix, as many as the limits allow."""
    n = len(coefficients)
    b, k = min(limits.min_separation, n), limits.most_in(n)
    total = np.concatenate([coefficients, np.zeros(-n % b)]).reshape(-1, b).cumsum(axis=0)
    total[k:] -= total[:-k].copy()
    return total.ravel()[:n]
