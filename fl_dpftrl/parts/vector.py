"""A unit's whole vector: its update, and the parts that go through the mechanism beside it.

That is the clipped update over the clipping norm, times √(update_share), followed by each part's
row, times √(its share). The shares add up to 1, so the vector's norm is at most 1, as the plan
assumes. A missing reply is the zero vector.
"""

from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np

from fl_dpftrl.mechanisms.contract import Doubles
from fl_dpftrl.parts.contract import Part, Reading, Units
from fl_dpftrl.parts.metric import Metric
from fl_dpftrl.parts.vote import Vote

KINDS: dict[str, type[Part]] = {kind.__name__: kind for kind in (Metric, Vote)}


@dataclass(frozen=True)
class Vector:
    parts: tuple[Part, ...]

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
        return np.concatenate([np.zeros(0), *(part.encode(units).sum(0) for part in self.parts)])

    def read(self, means: Doubles, clipping_norm: float) -> Reading:
        reading, ends = Reading(clipping_norm), np.cumsum([part.size for part in self.parts])
        for part, own in zip(self.parts, np.split(means, ends), strict=False):
            part.read(own, reading)
        return reading

    def as_json(self) -> list[Any]:
        parts: Any = self.parts
        return [[type(part).__name__, asdict(part)] for part in parts]

    @classmethod
    def of_json(cls, parts: list[Any]) -> Self:
        return cls(tuple(KINDS[kind](**fields) for kind, fields in parts))
