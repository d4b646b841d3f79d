"""The gradients of one array for a chunk of rows, in a form that can be measured and summed.

The first axis of every field is the rows, or after `pooled` the people, and no operation but
`summed` and `add_to` reaches across it. Nor may one row's values choose how the others are
computed. Fields are NumPy arrays, or PyTorch tensors on any device.
"""

import math
import sys
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

# The most products that `Outer.add_to` adds in one go.
TERMS = 2**12
# How many times shorter than its terms an `Outer` may be, and still be measured unbuilt.
CANCELLATION = 2**7
# The most values in one left and one right vector, up to which rounding is within the margin.
WIDEST = 2**21
# More than a squared norm can lose to underflow.
_UNDERFLOW = 2.0**-1000
# Nothing beside the square of the least clipping norm.
_NEGLIGIBLE = 2.0**-750


def library(values: Any) -> Any:
    return np if isinstance(values, np.ndarray) else sys.modules["torch"]


def wide(values: Any) -> Any:
    xp = library(values)
    return xp.asarray(values, dtype=xp.float64)


def on_host(values: Any) -> Any:
    return values if isinstance(values, np.ndarray) else values.cpu().numpy()


class Form(Protocol):
    """Its fields are its arrays, and nothing else."""

    def dense(self) -> Any:
        """One flat gradient for each row."""

    def pooled(self, people: int) -> "Form":
        """In float64, with each person's rows, which are consecutive, added up."""

    def squares(self) -> Any:
        """Each person's squared norm. Where it is not finite, that of `summed` may yet be."""

    def summed(self) -> Any:
        """The rows' flat sum, built in float64."""

    def add_to(self, total: Any, weights: Any) -> None:
        """Add the weighted sum over the people to the flat `total`."""


# Under this key, an adapter may give each row's share of the clipping norm, as a `Dense`.
SHARE = None
Forms: TypeAlias = dict[str | None, Form]


def only(form: Form, chosen: NDArray[np.int64]) -> Form:
    """The same form for some of its rows or people."""
    return type(form)(*(_taken(values, chosen) for values in vars(form).values()))


def _taken(values: Any, chosen: NDArray[np.int64]) -> Any:
    if isinstance(values, np.ndarray):
        return values[chosen]
    return values.index_select(0, library(values).from_numpy(chosen).to(values.device))


@dataclass(frozen=True)
class Dense:
    """Row i's gradient is `values[i]`."""

    values: Any

    def dense(self) -> Any:
        return self.values.reshape(len(self.values), -1)

    def pooled(self, people: int) -> Form:
        values = wide(self.values).reshape(people, len(self.values) // people, -1)
        return Dense(values[:, 0] if values.shape[1] == 1 else values.sum(1))

    def squares(self) -> Any:
        return _squares(self.values)

    def summed(self) -> Any:
        return wide(self.dense()).sum(0)

    def add_to(self, total: Any, weights: Any) -> None:
        total += weights @ self.values


@dataclass(frozen=True)
class Outer:
    """Row i's gradient is Σₜ left[i, t] ⊗ right[i, t], as in a linear layer, and is never built."""

    left: Any
    right: Any

    def dense(self) -> Any:
        xp = library(self.left)
        dtype = xp.promote_types(xp.promote_types(self.left.dtype, self.right.dtype), xp.float32)
        built = xp.asarray(self.left, dtype=dtype).mT @ xp.asarray(self.right, dtype=dtype)
        return built.reshape(len(built), -1)

    def pooled(self, people: int) -> Form:
        left, right = (x.reshape(people, -1, x.shape[2]) for x in (self.left, self.right))
        (_, terms, height), width = left.shape, right.shape[2]
        if terms * (height + width) >= height * width or terms > TERMS or height + width > WIDEST:
            return Dense(Outer(left, right).dense()).pooled(people)
        return Outer(wide(left), wide(right))

    def squares(self) -> Any:
        if self.left.shape[1] == 1:  # One term cannot cancel.
            return (_squares(self.left[:, 0]) + _UNDERFLOW) * (
                _squares(self.right[:, 0]) + _UNDERFLOW
            )
        return ghost_squares(self.left @ self.left.mT, self.right @ self.right.mT)

    def summed(self) -> Any:
        left, right = (wide(x).reshape(-1, x.shape[2]) for x in (self.left, self.right))
        return (left.T @ right).reshape(-1)

    def add_to(self, total: Any, weights: Any) -> None:
        left, right = self.left, self.right
        if left.shape[2] < right.shape[2]:
            left = left * weights[:, None, None]
        else:
            right = right * weights[:, None, None]
        left, right = (x.reshape(-1, x.shape[2]) for x in (left, right))
        matrix = total.reshape(left.shape[1], right.shape[1])
        # In place, each term may be rounded into the total, and the margin pays for one a person.
        if len(left) == len(weights) and library(left) is not np:
            matrix.addmm_(left.T, right)
            return
        for start in range(0, len(left), TERMS):
            matrix += left[start : start + TERMS].T @ right[start : start + TERMS]


def ghost_squares(left: Any, right: Any) -> Any:
    """The squared norm of Σₜ lₜ ⊗ rₜ, given the Gram matrices of the l and of the r.

    Rounding, here and in `add_to`, is relative to S = Σₜ ‖lₜ‖·‖rₜ‖ and not to the norm. Where the
    norm is at least S / CANCELLATION, the result is off by under
    (WIDEST + 2·TERMS) · CANCELLATION² · 2⁻⁵³ < 2⁻¹⁷ of itself. Elsewhere it is NaN.
    """
    squares = (left * right).sum(2).sum(1) + _NEGLIGIBLE
    lengths = [(x.diagonal(0, 1, 2) + _UNDERFLOW) ** 0.5 for x in (left, right)]
    squares[((lengths[0] * lengths[1]).sum(1) / CANCELLATION) ** 2 > squares] = math.nan
    return squares


def _squares(values: Any) -> Any:
    if isinstance(values, np.ndarray):
        return np.vecdot(values, values)
    return library(values).linalg.vector_norm(values, dim=-1).square()
