"""What every part provides."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from fl_dpftrl.mechanisms.contract import Doubles


@dataclass(frozen=True)
class Units:
    """What is known of some units whose updates are usable."""

    norms: Doubles
    """The length of each update before it was clipped, in clipping norms."""
    metrics: Sequence[Mapping[str, object]]


@dataclass
class Reading:
    """What a round's parts tell the run. The noise covers all of it."""

    clipping_norm: float
    """That of this round, until a part sets the next one's."""
    metrics: dict[str, float] = field(default_factory=dict)


class Part(Protocol):
    """One slice of a unit's vector. It is a frozen dataclass, and travels field by field."""

    @property
    def size(self) -> int: ...

    @property
    def share(self) -> float:
        """Of the vector's squared norm, and so of the budget ρ."""

    @property
    def words(self) -> str:
        """What it is, for the privacy statement."""

    def encode(self, units: Units) -> Doubles:
        """A row for each unit, whose norm is at most 1 and which depends on that unit alone."""

    def read(self, means: Doubles, reading: Reading) -> None:
        """Take the noisy sum of the rows, over the planned cohort."""
