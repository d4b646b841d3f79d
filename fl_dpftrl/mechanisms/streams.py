"""The two ways to stream the noise of a banded matrix. Rows are read from the diagonal backward."""

import numpy as np

from fl_dpftrl.mechanisms.contract import Doubles, Draw


def substitute(row_of_c: Doubles, t: int, draw: Draw, buffers: Doubles) -> Doubles:
    """Solve row t of C·x = z, with the last few x in `buffers` as a ring."""
    noise = draw(t, 0)
    if len(row_of_c) > 1:
        weights = np.zeros(min(t, len(buffers)))
        weights[(t - np.arange(1, len(row_of_c))) % len(buffers)] = row_of_c[1:]
        noise -= weighted_sum(weights, buffers[: len(weights)])
    noise /= float(row_of_c[0])
    if len(buffers):
        buffers[t % len(buffers)] = noise
    return noise


def weighted_sum(weights: Doubles, rows: Doubles) -> Doubles:
    # With one row, `@` leaves BLAS for a loop that is ten times slower.
    return weights * rows[0] if len(rows) == 1 else weights @ rows


def combine_draws(row_of_m: Doubles, t: int, draw: Draw) -> Doubles:
    """Row t of M·Z, from earlier draws made again. This round's comes last, and is rounded once."""
    oldest = len(row_of_m) - 1
    noise = draw(t - oldest, 0) * float(row_of_m[oldest])
    for lag in reversed(range(oldest)):
        noise += draw(t - lag, 0) * row_of_m[lag]
    return noise
