"""What all mechanisms with a Toeplitz C share. Its inverse M is Toeplitz too."""

from abc import ABC, abstractmethod
from functools import cached_property

import numpy as np
from scipy.linalg import toeplitz
from scipy.signal import lfilter

from fl_dpftrl.mechanisms.contract import Doubles
from fl_dpftrl.privacy.participation import Participation
from fl_dpftrl.privacy.sensitivity import Sensitivity
from fl_dpftrl.privacy.sensitivity.toeplitz import toeplitz_sensitivity

MAX_BAND_ENTRIES = 2**25
"""The limit on rounds × bands."""


class Toeplitz(ABC):
    """Derives sensitivity, errors and the dense matrix from the first columns of C and M."""

    @property
    @abstractmethod
    def column(self) -> Doubles:
        """The first column of C."""

    @property
    @abstractmethod
    def noise_column(self) -> Doubles:
        """The first column of M."""

    @cached_property
    def fresh_noise(self) -> float:
        return float(self.noise_column[0])

    def sensitivity(self, limits: Participation, released: int) -> Sensitivity:
        return toeplitz_sensitivity(self.column[:released], limits)

    def row_errors(self) -> Doubles:
        return np.cumsum(np.cumsum(self.noise_column) ** 2)

    def noising_matrix(self) -> Doubles:
        return lower_toeplitz(self.noise_column)


def lower_toeplitz(column: Doubles) -> Doubles:
    return np.asarray(toeplitz(column, np.zeros(len(column))))


def padded(coefficients: Doubles, length: int) -> Doubles:
    """The first `length` terms of a series that ends in zeros."""
    return np.concatenate([coefficients, np.zeros(length)])[:length]


def reciprocal(coefficients: Doubles, length: int) -> Doubles:
    """The first column of the inverse of a banded Toeplitz matrix."""
    # A floor far below any rounding error keeps the tail out of the slow subnormal numbers.
    impulse = np.full(length, 1e-100)
    impulse[0] = 1.0
    return np.asarray(lfilter([1.0], coefficients, impulse))


def most_bands(rounds: int) -> int:
    return min(rounds, MAX_BAND_ENTRIES // rounds)
