"""What every part provides."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fl_dpftrl.mechanisms.contract import Doubles


@dataclass(frozen=True)
class Units:
    """What is known of some units, row by row. A part reads the fields that it needs."""

    weights: Doubles
    """One for each row. Those of one unit's rows add up to at most 1."""
    norms: Doubles = field(default_factory=lambda: np.zeros(0))
    """In a round, a row is a unit with a usable update. This is its length, in clipping norms."""
    metrics: Sequence[Mapping[str, object]] = ()
    """What each node reported."""
    balances: Doubles = field(default_factory=lambda: np.zeros(0))
    """In a silo's round, the norm of a person's other gradients over that of the bias's."""
    columns: Mapping[str, NDArray[Any]] = field(default_factory=dict)
    """The cells of a silo's table, as they are."""
    predicted: Sequence[Doubles] = ()
    """For each model, a line of predictions for each row. It is NaN where that row failed."""
    observed: Doubles = field(default_factory=lambda: np.zeros(0))

    @classmethod
    def of_updates(cls, norms: ArrayLike, metrics: Sequence[Mapping[str, object]] = ()) -> "Units":
        count = np.size(norms)
        return cls(np.ones(count), np.asarray(norms, np.float64), metrics or [{}] * count)


@dataclass
class Reading:
    """What a round's parts tell the run. The noise covers all of it."""

    clipping_norm: float
    """That of this round, until a part sets the next one's."""
    metrics: dict[str, float] = field(default_factory=dict)
    measured: dict[type, Doubles] = field(default_factory=dict)
    """For the run's own use, by the kind of part."""


class Part(Protocol):
    """One slice of a unit's vector. It is a frozen dataclass, and travels field by field as JSON.

    A server that lies may send it any fields. It refuses those that would break its bound.
    """

    @property
    def size(self) -> int: ...

    @property
    def share(self) -> float:
        """Of the vector's squared norm, and so of the budget ρ."""

    def total(self, units: Units) -> Doubles:
        """The weighted sum of a vector for each row, whose norm is at most 1.

        That vector depends on its row alone, and no value in the row can make this raise.
        """


class RoundPart(Part, Protocol):
    """A part that travels beside the update, and that the run reads back after each round."""

    def read(self, means: Doubles, reading: Reading) -> None:
        """Take the noisy total, over the planned cohort."""
