"""The two ways to stream the noise of a banded matrix. Rows are read from the diagonal backward."""

import numpy as np

from fl_dpftrl.mechanisms.contract import Doubles, Draw, Floats


def substitute(row_of_c: Doubles, t: int, draw: Draw, buffers: Floats) -> Floats:
    """Solve row t of C·x = z, with the last few x in `buffers` as a ring."""
    noise = draw(t, 0)
    if len(row_of_c) > 1:
        weights = np.zeros(min(t, len(buffers)), buffers.dtype)
        weights[(t - np.arange(1, len(row_of_c))) % len(buffers)] = row_of_c[1:]
        noise -= weighted_sum(weights, buffers[: len(weights)])
    noise /= float(row_of_c[0])
    if len(buffers):
        buffers[t % len(buffers)] = noise
    return noise


def weighted_sum(weights: Floats, rows: Floats) -> Floats:
    # With one row, `@` leaves BLAS for a loop that is ten times slower.
    return weights * rows[0] if len(rows) == 1 else weights @ rows


def combine_draws(row_of_m: Doubles, t: int, draw: Draw) -> Floats:
    """Row t of M·Z, from this round's draw and earlier ones made again.

    It is float64 for any draws. Rounding M would change C by that times its condition number.
    """
    noise: Floats = np.multiply(draw(t, 0), row_of_m[0], dtype=np.float64)
    for lag in range(1, len(row_of_m)):
        noise += np.multiply(draw(t - lag, 0), row_of_m[lag], dtype=np.float64)
    return noise
