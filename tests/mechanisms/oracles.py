"""Slow and obvious ways to get what the product computes quickly."""

import numpy as np
from hypothesis import strategies as st

from fl_dpftrl.privacy.participation import Participation


def allowed_sets(rounds, limits):
    """Every non-empty set of rounds that one node may take part in."""

    def extend(taken):
        yield taken
        if len(taken) < limits.max_participations:
            step = limits.min_separation if limits.cyclic else 1
            for t in range(taken[-1] + limits.min_separation, rounds, step):
                yield from extend([*taken, t])

    for first in range(rounds):
        yield from extend([first])


def largest_sum(entries, limits):
    """The largest Σ entries[i, j] over i and j in one allowed set."""
    sets = list(allowed_sets(len(entries), limits))
    members = np.zeros((len(sets), len(entries)))
    for row, taken in zip(members, sets, strict=True):
        row[taken] = 1
    return np.sum(members @ entries * members, axis=1).max()


def revealed_gram(noising, released):
    """X for exactly what the first rounds reveal: the inverse of their noise's covariance."""
    return np.linalg.inv(noising[:released] @ noising[:released].T)


def tree_matrix(rounds, period):
    """C for the tree: a row for each complete subtree, with ones on its leaves."""
    rows = []
    for start in range(0, rounds, period):
        end = min(start + period, rounds)
        for size in 2 ** np.arange(period.bit_length()):
            for first in range(start, end - size + 1, size):
                rows.append((first <= np.arange(rounds)) & (np.arange(rounds) < first + size))
    return np.array(rows, dtype=float)


def stream(mechanism, draw, width, dtype):
    """Every round's noise, from `step`."""
    buffers = np.zeros((mechanism.stored, width), dtype)
    return np.array([mechanism.step(t, draw, buffers) for t in range(mechanism.rounds)])


def normalised(plan, figure="rmse"):
    return getattr(plan, figure) * plan.sensitivity / plan.noise_multiplier


def rules(rounds):
    return st.builds(
        Participation, st.integers(1, rounds + 2), st.integers(1, rounds), st.booleans()
    )
