"""Chooses the mechanism with the least error at equal privacy.

The candidates depend on the problem alone, never on a clock. `prefix` and the trees are not among
them, since a learned mechanism does better with no more memory.

Learned column norms lower the mean error by moving noise from the first rounds to the last. The
last model is the one that is kept, and it came out less accurate than `blt`'s. So the banded
candidate has equal column norms, unless `max_buffers=None` asks for the least error outright, or
the objective says itself which rounds matter. With momentum, `banded-inverse` is left out on the
same terms: it wins by a few percent with up to a quarter more error in the plain running sums, and
its models came out less accurate too.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from fl_dpftrl.mechanisms.banded import ScaledToeplitz
from fl_dpftrl.mechanisms.contract import Mechanism
from fl_dpftrl.mechanisms.design import banded, banded_inverse, blt, dense
from fl_dpftrl.mechanisms.design.objective import MAX_SCHEDULED_ROUNDS, Objective, Problem
from fl_dpftrl.mechanisms.independent import Independent
from fl_dpftrl.mechanisms.toeplitz import Toeplitz

MAX_DENSE_ROUNDS = 512
MAX_BANDED_ROUNDS = 100_000

# In squared error. It keeps rounding from deciding a tie, which goes to the simpler mechanism.
_WORTH_A_CHANGE = 1e-7


def choose(problem: Problem, max_buffers: int | None) -> tuple[str, Mechanism]:
    """The best mechanism that keeps or regenerates at most `max_buffers` arrays, and its name."""
    cap = problem.rounds if max_buffers is None else max_buffers
    objective, least = problem.objective, math.inf
    level = max_buffers is not None and objective.kind == "mean" and not objective.learning_rates
    for name, mechanism in _candidates(problem, min(cap, problem.rounds - 1), level):
        sensitivity = mechanism.sensitivity(problem.limits, problem.rounds)
        error = squared_error(mechanism, objective) * sensitivity.squared
        if error < least * (1 - _WORTH_A_CHANGE):
            chosen, least = (name, mechanism), error
    return chosen


def squared_error(mechanism: Mechanism, objective: Objective) -> float:
    """The objective's value at a noise multiplier of 1."""
    if objective.is_toeplitz and not objective.momentum:
        return objective.reduce(mechanism.row_errors())
    if objective.rounds > MAX_SCHEDULED_ROUNDS:
        # Only momentum is allowed at this size, and every candidate is Toeplitz.
        assert isinstance(mechanism, Toeplitz | ScaledToeplitz)
        return objective.toeplitz_loss(mechanism.noise_column)[0]
    noise = objective.apply(mechanism.noising_matrix())
    return objective.reduce(np.einsum("ij,ij->i", noise, noise))


def _candidates(problem: Problem, cap: int, level: bool) -> Iterator[tuple[str, Mechanism]]:
    n, limits = problem.rounds, problem.limits
    yield "independent", Independent(n)
    if cap == 0:
        return
    yield "blt", blt.design(problem, cap)
    if n > MAX_BANDED_ROUNDS:
        return
    if not (level and problem.objective.momentum):
        bands = min(cap + 1, banded_inverse.default_bands(problem))
        yield "banded-inverse", banded_inverse.design(replace(problem, bands=bands))
    if dense.fits(limits) and n - 1 <= cap and n <= MAX_DENSE_ROUNDS:
        yield "dense", dense.design(problem)
    bands = min(cap + 1, banded.default_bands(problem))
    if level:
        yield "banded", banded.level(problem.objective, bands)
    else:
        yield "banded", banded.design(replace(problem, bands=bands))
