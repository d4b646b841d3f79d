"""What a learned mechanism minimises: the noise in W·G, for a lower-triangular workload W.

W applies the server's momentum, then its learning rates, then sums the steps. The objective only
steers the search. No privacy claim depends on it.
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from scipy.signal import lfilter

from fl_dpftrl.privacy.participation import Participation

Array: TypeAlias = NDArray[np.floating[Any]]

OBJECTIVES = ("mean", "max", "windowed")

MAX_SCHEDULED_ROUNDS = 4096
"""A window or learning rates make W a full rounds × rounds matrix, which limits the rounds."""


@dataclass(frozen=True)
class Objective:
    """The mean, or with `kind="max"` the largest, squared norm of the rows of W·M.

    With a `window` τ the steps are summed within windows of τ rounds, and each sum but the last of
    a window is divided by √τ. This is Λ·A of DP-MF+ (Koloskova and others, 2023).
    """

    rounds: int
    kind: str = "mean"
    window: int | None = None
    momentum: float = 0.0
    learning_rates: tuple[float, ...] | None = None

    @property
    def is_toeplitz(self) -> bool:
        return self.window is None and self.learning_rates is None

    def reduce(self, row_errors: Array) -> float:
        return float(row_errors.max() if self.kind == "max" else row_errors.mean())

    def apply(self, noise: Array) -> Array:
        """W·`noise`, for an array with one row a round."""
        result = noise.copy()
        if self.momentum:
            _accumulate(result, self.momentum)
        self._scale_by_rates(result)
        for window in self._windows(result):
            _accumulate(window)
            self._discount(window)
        return result

    def apply_transposed(self, errors: Array) -> Array:
        """Wᵀ·`errors`: each stage of `apply` in the other order, and backward in time."""
        result = errors.copy()
        for window in self._windows(result):
            self._discount(window)
            _accumulate(window[::-1])
        self._scale_by_rates(result)
        if self.momentum:
            _accumulate(result[::-1], self.momentum)
        return result

    def toeplitz_loss(self, column: Array) -> tuple[float, NDArray[Any]]:
        """The objective for the Toeplitz M with this first column, and its gradient."""
        if not self.is_toeplitz:
            product = self._toeplitz_form @ column
            return float(column @ product), 2 * product
        errors = self.apply(column)
        weighted = self._repeats * errors
        return float(weighted @ errors), 2 * self.apply_transposed(weighted)

    @cached_property
    def _row_weights(self) -> Array:
        """A weighted mean stands for the objective. With a Toeplitz M the last row is the worst."""
        if self.kind == "max":
            return np.append(np.zeros(self.rounds - 1), 1.0)
        return np.full(self.rounds, 1 / self.rounds)

    @cached_property
    def _repeats(self) -> Array:
        """Entry i of the first column of a Toeplitz W·M is in every row from i on."""
        return np.cumsum(self._row_weights[::-1])[::-1].copy()

    @cached_property
    def _toeplitz_form(self) -> Array:
        """Q[i, j] = Σ G[i + s, j + s], so that tr(Mᵀ·G·M) = mᵀ·Q·m for G = Wᵀ·weights·W."""
        form = self.apply_transposed(self._row_weights[:, None] * self.apply(np.eye(self.rounds)))
        for i in range(self.rounds - 2, -1, -1):
            form[i, :-1] += form[i + 1, 1:]
        return form

    def _windows(self, values: Array) -> list[Array]:
        length = self.window or self.rounds
        return [values[start : start + length] for start in range(0, self.rounds, length)]

    def _discount(self, sums: Array) -> None:
        if self.window is not None:
            sums[: self.window - 1] *= self.window**-0.5

    def _scale_by_rates(self, steps: Array) -> None:
        if self.learning_rates is not None:
            rates = np.array(self.learning_rates) / max(self.learning_rates)
            # A rate of 0 would make W singular, and invite unbounded noise in that round.
            np.multiply(steps.T, np.maximum(rates, 1e-3).astype(steps.dtype), out=steps.T)


@dataclass(frozen=True)
class Problem:
    """What a mechanism is designed for."""

    rounds: int
    limits: Participation
    objective: Objective
    bands: int | None = None
    restart_every: int | None = None


def _accumulate(values: Array, decay: float = 1.0) -> None:
    """In place, add to each row `decay` times the new row before it."""
    if values.ndim == 1:
        values[:] = np.cumsum(values) if decay == 1 else lfilter([1.0], [1.0, -decay], values)
    else:  # Row by row is several times faster than NumPy's and SciPy's scans down a column.
        for earlier, row in pairwise(values):
            row += earlier if decay == 1 else decay * earlier
