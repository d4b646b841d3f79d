"""Banded C. With at most b bands a node's columns are orthogonal, and only their norms matter."""

from dataclasses import astuple, dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np

from fl_dpftrl import checks
from fl_dpftrl.mechanisms.contract import Doubles, Draw, seal
from fl_dpftrl.mechanisms.streams import substitute
from fl_dpftrl.mechanisms.toeplitz import lower_toeplitz, most_bands, reciprocal
from fl_dpftrl.privacy.participation import Participation
from fl_dpftrl.privacy.sensitivity import Sensitivity
from fl_dpftrl.privacy.sensitivity.columns import are_orthogonal, column_sensitivity


@dataclass(frozen=True, eq=False)
class ScaledToeplitz:
    """C[i, j] = row_scales[i] · coefficients[i − j] · column_scales[j]."""

    coefficients: Doubles
    row_scales: Doubles
    column_scales: Doubles
    lookback: ClassVar[int] = 0

    def __post_init__(self) -> None:
        for name in ("coefficients", "row_scales", "column_scales"):
            seal(name, getattr(self, name), 1)
        checks.whole("bands", len(self.coefficients), at_most=most_bands(self.rounds))
        if len(self.column_scales) != self.rounds:
            raise ValueError("row_scales and column_scales must have one length.")
        if min(self.coefficients[0], self.row_scales.min(), self.column_scales.min()) <= 1e-9:
            raise ValueError("The diagonal of a banded matrix must be positive.")
        # Larger scales could make much of a coefficient whose square has underflowed to zero.
        if max(np.abs(x).max() for x in astuple(self)) >= 1e9:
            raise ValueError("A banded matrix's coefficients and scales must be below 1e9.")

    @property
    def rounds(self) -> int:
        return len(self.row_scales)

    @property
    def bands(self) -> int:
        return len(self.coefficients)

    @property
    def stored(self) -> int:
        return self.bands - 1

    @property
    def noise_column(self) -> Doubles:
        """The first column of M."""
        return np.asarray(self._reciprocal / self.column_scales / self.row_scales[0])

    @cached_property
    def fresh_noise(self) -> float:
        return float(1 / (self.coefficients[0] * (self.row_scales * self.column_scales).max()))

    def sensitivity(self, limits: Participation, released: int) -> Sensitivity:
        require_orthogonal(len(self.coefficients), limits)
        lengths = squared_lengths(self.coefficients, self.row_scales[:released])
        return column_sensitivity(lengths * self.column_scales[:released] ** 2, limits)

    def row_errors(self) -> Doubles:
        if np.ptp(self.row_scales) == np.ptp(self.column_scales) == 0:
            return np.cumsum(np.cumsum(self.noise_column) ** 2)
        errors, row, weights = np.empty(self.rounds), np.zeros(self.rounds), self.row_scales**-2
        for t, scale in enumerate(self.column_scales):
            row[: t + 1] += self._reciprocal[t::-1] / scale
            errors[t] = row[: t + 1] ** 2 @ weights[: t + 1]
        return errors

    def noising_matrix(self) -> Doubles:
        matrix = lower_toeplitz(self._reciprocal)
        matrix /= self.column_scales[:, None]
        matrix /= self.row_scales
        return matrix

    def step(self, t: int, draw: Draw, buffers: Doubles) -> Doubles:
        scales = self.row_scales[t] * self.column_scales[t::-1][: len(self.coefficients)]
        return substitute(self.coefficients[: len(scales)] * scales, t, draw, buffers)

    @cached_property
    def _reciprocal(self) -> Doubles:
        return reciprocal(self.coefficients, self.rounds)


def squared_lengths(coefficients: Doubles, row_scales: Doubles) -> Doubles:
    """Of the columns, before their own scales. The last ones are cut short."""
    return np.convolve(row_scales[::-1] ** 2, coefficients**2)[: len(row_scales)][::-1]


def require_orthogonal(bands: int, limits: Participation) -> None:
    if not are_orthogonal(bands, limits):
        raise ValueError(
            f"bands={bands:,} is more than min_separation={limits.min_separation:,}. "
            'Use fewer bands, or mechanism="banded-inverse" or "blt".'
        )
