"""What every mechanism provides. Rounds are numbered from 0 in this layer."""

from collections.abc import Callable
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from fl_dpftrl.privacy.participation import Participation
from fl_dpftrl.privacy.sensitivity import Sensitivity

Floats: TypeAlias = NDArray[np.floating[Any]]
Doubles: TypeAlias = NDArray[np.float64]

Draw: TypeAlias = Callable[[int, int], Doubles]
"""`draw(round, index)`: one row of Z, on the coordinates at hand, in an array of the caller's own.

The same arguments give the same standard normal values, and other arguments independent ones.
"""


class Mechanism(Protocol):
    """An immutable factorization A = B·C of the running-sum matrix.

    Each is a frozen dataclass of whole numbers, booleans and float64 arrays, which a plan file
    holds field by field. It refuses fields that would break the argument for its sensitivity.
    One whose C is banded also has `bands`, which sampling needs.
    """

    def __hash__(self) -> int: ...

    @property
    def rounds(self) -> int:
        """The number of rows of A."""

    @property
    def stored(self) -> int:
        """How many model-sized arrays the stream keeps between rounds."""

    @property
    def lookback(self) -> int:
        """How many earlier rounds' draws `step` may ask for again."""

    @property
    def fresh_noise(self) -> float:
        """The least weight, over the rounds, that a row of M gives its own round's last draw."""

    def sensitivity(self, limits: Participation, released: int) -> Sensitivity:
        """The sensitivity of what the first `released` ≥ 1 rounds release. It never falls."""

    def row_errors(self) -> Doubles:
        """The squared norm of each row of B = A·M, without forming the matrix."""

    def noising_matrix(self) -> Doubles:
        """M = A⁻¹·B, with one row a round and one column a draw, by round and then by index."""

    def step(self, t: int, draw: Draw, buffers: Doubles) -> Doubles:
        """Return row t of M·Z, and advance `buffers` in place.

        `buffers` has `stored` rows, is zero before round 0, and has the draws' width. Coordinates
        do not interact, so a caller may run a round tile by tile. The caller may change the row.
        """


def seal(name: str, array: Doubles, dimensions: int) -> None:
    """Check one of a mechanism's arrays, and make it read-only."""
    if array.ndim != dimensions or array.size == 0 or not np.isfinite(array).all():
        raise ValueError(f"{name} must be a {dimensions}-dimensional array of finite numbers.")
    array.flags.writeable = False
