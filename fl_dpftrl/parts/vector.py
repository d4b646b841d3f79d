"""A unit's whole vector: its update, and the parts that go through the mechanism beside it.

That is the clipped update over the clipping norm, times √(update_share), followed by each part's
row, times √(its share). The shares add up to 1, so the vector's norm is at most 1, as the plan
assumes. A missing reply is the zero vector.
"""

import hashlib
import json
import math
from dataclasses import asdict, dataclass
from typing import Any, Generic, Self, TypeVar

import numpy as np

from fl_dpftrl import checks
from fl_dpftrl.mechanisms.contract import Doubles
from fl_dpftrl.parts.contract import Part, Reading, RoundPart, Units
from fl_dpftrl.parts.counts import Categories, Histogram
from fl_dpftrl.parts.metric import Metric
from fl_dpftrl.parts.moments import Moments
from fl_dpftrl.parts.norms import Balance, Clipped, Contributors, Lengths
from fl_dpftrl.parts.vote import Vote

P = TypeVar("P", bound=Part, covariant=True)
KINDS: dict[str, Any] = {
    kind.__name__: kind
    for kind in (
        *(Categories, Histogram, Metric, Moments, Vote),
        *(Contributors, Clipped, Lengths, Balance),
    )
}
# More than the widest `describe` asks for. A hundred bytes of JSON can name 5,000 values.
_MOST_PARTS, _MOST_VALUES = 10_000, 2**22


@dataclass(frozen=True)
class Vector(Generic[P]):
    """A question's has no update, and its parts' shares add up to 1."""

    parts: tuple[P, ...]

    def __post_init__(self) -> None:
        checks.whole("The number of parts", len(self.parts), at_least=0, at_most=_MOST_PARTS)
        checks.whole("The size of all parts", self.size, at_least=0, at_most=_MOST_VALUES)
        shares = [checks.real("A part's share", part.share, above=0) for part in self.parts]
        checks.real("The sum of the parts' shares", math.fsum(shares), at_most=1 + 1e-12)

    @property
    def size(self) -> int:
        """Without the update."""
        return sum(part.size for part in self.parts)

    @property
    def update_share(self) -> float:
        return 1 - sum(part.share for part in self.parts)

    @property
    def scale(self) -> Doubles:
        """What each value of the parts is multiplied by."""
        return np.sqrt([part.share for part in self.parts for _ in range(part.size)])

    def sum_of(self, units: Units) -> Doubles:
        """The parts' rows, added up and not yet scaled."""
        return np.concatenate([np.zeros(0), *(part.total(units) for part in self.parts)])

    def read(self: "Vector[RoundPart]", means: Doubles, clipping_norm: float) -> Reading:
        reading, ends = Reading(clipping_norm), np.cumsum([part.size for part in self.parts])
        for part, own in zip(self.parts, np.split(means, ends), strict=False):
            part.read(own, reading)
        return reading

    def as_json(self) -> list[Any]:
        parts: Any = self.parts
        return [[type(part).__name__, asdict(part)] for part in parts]

    @property
    def digest(self) -> str:
        return hashlib.sha256(json.dumps(self.as_json()).encode()).hexdigest()

    @classmethod
    def of_json(cls, parts: list[Any]) -> Self:
        return cls(tuple(KINDS[kind](**fields) for kind, fields in parts))
