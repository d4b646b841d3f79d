"""Chooses how much of a banded C is learned."""

import numpy as np

from fl_dpftrl.mechanisms.banded import ScaledToeplitz, require_orthogonal, squared_lengths
from fl_dpftrl.mechanisms.design import banded_search
from fl_dpftrl.mechanisms.design.objective import Objective, Problem
from fl_dpftrl.mechanisms.design.search import checked_bands
from fl_dpftrl.mechanisms.matrix import Matrix
from fl_dpftrl.mechanisms.toeplitz import most_bands
from fl_dpftrl.privacy.participation import Participation

MAX_ROUNDS_FOR_ALL_ENTRIES = 512
MAX_ROUNDS_FOR_SCALES = 4096


def design(problem: Problem) -> Matrix | ScaledToeplitz:
    """Learn as much of the matrix as its size affords."""
    n = problem.rounds
    bands = checked_bands(problem, default_bands(problem))
    require_orthogonal(bands, problem.limits)
    coefficients = banded_search.fit_coefficients(problem.objective, bands)
    if n <= MAX_ROUNDS_FOR_ALL_ENTRIES:
        return Matrix(banded_search.fit_entries(problem, coefficients))
    if n > MAX_ROUNDS_FOR_SCALES:
        return ScaledToeplitz(coefficients, np.ones(n), np.ones(n))
    rows, columns = banded_search.fit_scales(problem, coefficients)
    longest = np.sqrt(np.max(squared_lengths(coefficients, rows) * columns**2))
    return ScaledToeplitz(coefficients, rows, columns / longest)


def default_bands(problem: Problem) -> int:
    """The most bands that the limits and the size allow."""
    n, limits = problem.rounds, problem.limits
    return min(n if limits.max_participations == 1 else limits.min_separation, most_bands(n))


def level(objective: Objective, bands: int) -> Matrix | ScaledToeplitz:
    """The banded C of least error whose columns all have norm 1, or beyond a size at most 1."""
    n = objective.rounds
    if not MAX_ROUNDS_FOR_ALL_ENTRIES < n <= MAX_ROUNDS_FOR_SCALES:
        # For a single participation the best column norms are equal.
        return design(Problem(n, Participation(n, 1), objective, bands))
    # Learning the row scales too would take seconds, and gain about 0.3%.
    coefficients, rows = banded_search.fit_coefficients(objective, bands), np.ones(n)
    return ScaledToeplitz(coefficients, rows, squared_lengths(coefficients, rows) ** -0.5)
