"""A mechanism that holds every entry of C: a user's own, or one learned entry by entry."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.linalg.lapack import dtrtri

from fl_dpftrl.mechanisms.contract import Doubles, Draw, seal
from fl_dpftrl.mechanisms.streams import combine_draws, substitute
from fl_dpftrl.privacy.participation import Participation
from fl_dpftrl.privacy.sensitivity import Sensitivity
from fl_dpftrl.privacy.sensitivity.columns import are_orthogonal, column_sensitivity
from fl_dpftrl.privacy.sensitivity.matrix import matrix_sensitivity, sensitivity_profile

MAX_ROUNDS = 4096
# Sensitivity is computed from C and noise from its inverse, so the two must agree closely.
_MAX_CONDITION = 1e6
_ENTRY_RANGE = 1e12


@dataclass(frozen=True, eq=False)
class Matrix:
    """Stores past noise if C has fewer bands than its inverse, and otherwise draws it again."""

    matrix: Doubles

    def __post_init__(self) -> None:
        seal("The mechanism's matrix", self.matrix, 2)
        problem = self._problem()
        if problem:
            raise ValueError(f"The mechanism's matrix must be {problem}.")

    def _problem(self) -> str | None:
        sizes = np.abs(self.matrix)
        if sizes.shape != (self.rounds, self.rounds) or np.triu(sizes, 1).any():
            return "square and lower-triangular: a round cannot depend on later ones"
        if not np.diag(sizes).all():
            return "invertible, and has a zero on its diagonal"
        if not 1 / _ENTRY_RANGE <= sizes.max() <= _ENTRY_RANGE:
            return (
                f"scaled so that its largest entry is from {1 / _ENTRY_RANGE:g} to {_ENTRY_RANGE:g}"
            )
        with np.errstate(over="ignore"):
            condition = sizes.sum(axis=1).max() * np.abs(self._inverse).sum(axis=1).max()
        if not condition <= _MAX_CONDITION:
            return (
                f"safely invertible: its condition number is {condition:.3g}, "
                f"and the limit is {_MAX_CONDITION:g}"
            )
        return None

    @property
    def rounds(self) -> int:
        return len(self.matrix)

    @cached_property
    def stored(self) -> int:
        return self.bands - 1 if self.bands < bands_of(self._inverse) else 0

    @cached_property
    def lookback(self) -> int:
        return 0 if self.stored else bands_of(self._inverse) - 1

    @cached_property
    def fresh_noise(self) -> float:
        return float(1 / np.abs(np.diag(self.matrix)).max())

    def sensitivity(self, limits: Participation, released: int) -> Sensitivity:
        if (limits, released) not in self._sensitivities:
            self._sensitivities[limits, released] = self._sensitivity(limits, released)
        return self._sensitivities[limits, released]

    def _sensitivity(self, limits: Participation, released: int) -> Sensitivity:
        if are_orthogonal(self.bands, limits):
            block = self.matrix[:released, :released]
            return column_sensitivity(np.einsum("ij,ij->j", block, block), limits)
        if released == self.rounds:
            return matrix_sensitivity(self.matrix, limits)
        if limits not in self._profiles:
            self._profiles[limits] = sensitivity_profile(self.matrix, limits)
        return Sensitivity(self._profiles[limits][released - 1], exact=False)

    def row_errors(self) -> Doubles:
        return np.asarray(np.sum(np.cumsum(self._inverse, axis=0) ** 2, axis=1))

    def noising_matrix(self) -> Doubles:
        return self._inverse.copy()

    def step(self, t: int, draw: Draw, buffers: Doubles) -> Doubles:
        if self.stored:
            return substitute(self.matrix[t, t::-1][: self.bands], t, draw, buffers)
        return combine_draws(self._inverse[t, t::-1][: self.lookback + 1], t, draw)

    @cached_property
    def _inverse(self) -> Doubles:
        return invert(self.matrix)

    @cached_property
    def bands(self) -> int:
        return bands_of(self.matrix)

    @cached_property
    def _sensitivities(self) -> dict[tuple[Participation, int], Sensitivity]:
        return {}

    @cached_property
    def _profiles(self) -> dict[Participation, list[float]]:
        return {}


def invert(lower: Doubles) -> Doubles:
    # LAPACK reads columns first, so the transpose costs no copy in another order.
    return np.asarray(dtrtri(lower.T, lower=0)[0].T)


def bands_of(lower: Doubles) -> int:
    """The diagonals from the main one to the last that is not all zero."""
    return int(np.max(np.arange(len(lower)) - np.argmax(lower != 0, axis=1))) + 1


def from_array(array: NDArray[Any], rounds: int) -> Matrix:
    """A user's own C, copied and not rescaled."""
    if rounds > MAX_ROUNDS:
        raise ValueError(
            f"A matrix as mechanism is limited to {MAX_ROUNDS:,} rounds, and rounds is "
            f'{rounds:,}. Use mechanism="blt".'
        )
    if array.shape != (rounds, rounds) or array.dtype.kind not in "biuf":
        raise ValueError(
            f"mechanism must be a real matrix of shape {(rounds, rounds)} for rounds={rounds}, "
            f"and is {array.dtype} of shape {array.shape}."
        )
    return Matrix(np.array(array, dtype=np.float64, order="C") + 0.0)  # −0.0 becomes 0.0
