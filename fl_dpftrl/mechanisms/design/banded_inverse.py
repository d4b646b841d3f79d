"""Learns a banded Toeplitz noising matrix."""

import numpy as np

from fl_dpftrl.mechanisms.banded_inverse import BandedInverse
from fl_dpftrl.mechanisms.contract import Doubles
from fl_dpftrl.mechanisms.design.objective import Problem
from fl_dpftrl.mechanisms.design.search import (
    UNSTABLE,
    checked_bands,
    descend,
    spaced_loss,
    square_root_of_sums,
    through_reciprocal,
)
from fl_dpftrl.mechanisms.toeplitz import most_bands, padded, reciprocal
from fl_dpftrl.privacy.sensitivity.toeplitz import envelope

_FEWEST_DEFAULT_BANDS = 16


def default_bands(problem: Problem) -> int:
    bands = max(problem.limits.min_separation, _FEWEST_DEFAULT_BANDS)
    return min(bands, most_bands(problem.rounds))


def design(problem: Problem) -> BandedInverse:
    """Minimise log(error × the bound on sensitivity²), over the first column of A·M."""
    n, limits = problem.rounds, problem.limits
    bands = checked_bands(problem, default_bands(problem))

    def loss(sums: Doubles) -> tuple[float, Doubles]:
        coefficients = np.diff(sums, prepend=0.0)
        column = reciprocal(coefficients, n)
        if not np.abs(column).max() < 1e30:
            return UNSTABLE, np.zeros(bands)
        bound = envelope(column, limits)
        sensitivity, by_bound = spaced_loss(bound, limits)
        # Each entry of the envelope is the size of the next coefficient that touches it.
        touching = np.flatnonzero(bound == np.abs(column))
        source = touching[touching.searchsorted(np.arange(n))]
        by_column = np.bincount(source, by_bound, n) * np.sign(column)
        error, by_noise = problem.objective.toeplitz_loss(padded(coefficients, n))
        gradient = (
            through_reciprocal(by_column / sensitivity, column, bands) + by_noise[:bands] / error
        )
        return np.log(error * sensitivity), -np.diff(gradient, append=0.0)

    # The envelope has kinks at which a search can stall, so a second one starts from b bands.
    root = square_root_of_sums(bands)
    cuts = sorted({bands, min(limits.min_separation, bands)})
    starts = (np.maximum(root, root[cut - 1]) for cut in cuts)
    fits = (descend(loss, start, steps=300, tolerance=1e-8) for start in starts)
    sums, _ = min(fits, key=lambda fit: fit[1])
    coefficients = np.diff(sums, prepend=0.0) * np.sign(sums[0])
    return BandedInverse(n, coefficients * np.linalg.norm(reciprocal(coefficients, n)))
