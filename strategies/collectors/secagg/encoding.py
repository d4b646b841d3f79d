"""What one node puts into the secure sum, and how the server reads the sum.

A node sends one float64 vector with weight 1, and every coordinate lies in [−1, 1]:

    its clipped update, in clipping norms | its parts | three counts for the log | a zero

SecAgg+ runs with max_weight = 1, clipping_range = 1 and quantization_range = Q, a power of two.
It computes (x + 1)·Q/2 and rounds that up or down at random, so x lands on a multiple of
step = 2/Q. Those multiples are exact in float64, and float rounding is monotonic. So x lands on
one of the two that enclose it, whatever the random numbers are:

- The d coordinates of the update move by less than √d·step in norm. The node clips to
  1 − √d·step, so what reaches the sum has a norm of at most 1.
- A part of one value stays in [−1, 1], because both ends are multiples of the step. A longer part
  leaves room as the update does.
- Zero stays zero, so a node that fails adds exactly what a missing node adds.

The integers of n nodes, and their weights, add up to at most n·Q. That is below the modulus, so
nothing wraps around.
"""

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, Self, cast

import numpy as np
from flwr.app import Array, ConfigRecord, RecordDict
from flwr.common import NDArrays

from fl_dpftrl.aggregation.clipping import ClippedSum
from fl_dpftrl.mechanisms.contract import Doubles
from fl_dpftrl.parts.contract import Part, Units
from fl_dpftrl.parts.vector import Vector
from fl_dpftrl.parts.vote import was_clipped
from fl_dpftrl.strategies.model.layout import Layout, UnusableReplyError
from fl_dpftrl.strategies.run.caveats import SECURE_AGGREGATION, Caveats
from fl_dpftrl.strategies.run.collector import Config, Question, Sums, Tally
from fl_dpftrl.strategies.run.state import TrainingState
from fl_dpftrl.strategies.selection.contract import Cohort
from fl_dpftrl.strategies.transport.messages import arrays_of, metrics_of

# The server's `Encoding` travels under this key of the fit config. Our mod puts the mark under it
# in every reply. Change the version whenever the vector or the terms change.
KEY = "fl-dpftrl.secagg"
MARK = ConfigRecord({"version": 2})
MODULUS = 1 << 32

_COUNTS = 3
_MOST_ROUNDING = 0.5


def levels_for(cohort: int) -> int:
    """The largest power of two Q with cohort·Q < MODULUS."""
    return MODULUS >> cohort.bit_length()


def rounding(size: int, levels: int) -> float:
    """The most that SecAgg+ can add to the norm of an update, in clipping norms."""
    return 2 * (math.isqrt(size) + 1) / levels


def check_room(size: int, cohort: int) -> None:
    levels = levels_for(cohort)
    if not levels or rounding(size, levels) > _MOST_ROUNDING:
        raise ValueError(
            f"With num_sampled_clients={cohort:,}, SecAgg+ has {levels:,} levels for each of "
            f"{size:,} trained values. Its rounding could take more than {_MOST_ROUNDING:.0%} of "
            "the clipping norm. Use a smaller cohort, or name more arrays in frozen_keys."
        )


@dataclass(frozen=True)
class Encoding:
    """One round's terms, which the server sends to its cohort."""

    clipping_norm: float
    levels: int
    frozen_keys: list[str]
    vector: Vector[Part]
    release_client_metrics: bool

    def dumps(self) -> str:
        return json.dumps(vars(self) | {"vector": self.vector.as_json()})

    @classmethod
    def loads(cls, text: str) -> Self:
        fields = json.loads(text)
        return cls(**fields | {"vector": Vector.of_json(fields["vector"])})

    def zeros(self, layout: Layout) -> Doubles:
        """The vector of a node that has no usable update."""
        return np.zeros(layout.size + self.vector.size + _COUNTS + 1)

    def encode(
        self,
        layout: Layout,
        sent: Mapping[str, Array],
        trained: Mapping[str, Array],
        metrics: Mapping[str, object],
    ) -> Doubles:
        """One node's vector. Raises UnusableReplyError where the plain round would."""
        room = 1 - rounding(layout.size, self.levels)
        update = ClippedSum(layout.flatten(sent), self.clipping_norm * room, 1)
        norm = update.add(layout.read(trained))
        if math.isnan(norm):
            raise UnusableReplyError("the update holds NaN or infinity")
        norm /= self.clipping_norm
        counts = [1, was_clipped(norm, metrics), min(norm, 1)]
        parts = self.vector.sum_of(Units.of_updates([norm], [metrics]))
        sizes = [part.size for part in self.vector.parts]
        parts *= np.repeat([1 - rounding(n, self.levels) * (n > 1) for n in sizes], sizes or 0)
        # The margin in ClippedSum pays for this division, and for the product in `decode`.
        scaled = np.divide(update.total, self.clipping_norm, dtype=np.float64)
        return np.concatenate([scaled, parts, counts, [0]])

    def decode(self, layout: Layout, mean: NDArrays, nodes: int) -> tuple[Sums, Doubles]:
        """The summed updates, parts and counts, from the mean that SecAgg+ makes of `nodes`.

        Raises UnusableReplyError if no nodes that follow `encode` could have made it.
        """
        if [array.shape for array in mean] != [self.zeros(layout).shape]:
            raise UnusableReplyError("the sum has the wrong shape")
        # The sum is a multiple of the step, so rounding undoes the division without any error.
        total = np.rint(mean[0] * (nodes * self.levels / 2)) * (2 / self.levels)
        updates, parts, counts = np.split(total, [layout.size, -_COUNTS - 1])
        # A mask that did not cancel leaves a random number in every coordinate.
        if counts[-1] != 0 or not np.abs(total).max() <= nodes:
            raise UnusableReplyError("the masks did not cancel")
        return Sums(updates * self.clipping_norm, parts), counts[:-1]


@dataclass(frozen=True)
class SecureSum:
    """Nodes clip, and the one reply is the mean that SecAgg+ makes of their vectors."""

    release_client_metrics: bool
    caveats: ClassVar[Caveats] = SECURE_AGGREGATION
    adds_noise: ClassVar[bool] = True

    def working_bytes(self, state: TrainingState) -> int:
        """Flower holds the cohort's masked vectors at once."""
        return (state.cohort + 4) * 8 * state.layout.size

    def open(
        self, state: TrainingState, cohort: Cohort, config: Config, question: Question | None = None
    ) -> "_Collection":
        frozen, levels = list(state.layout.untrained(state.model)), levels_for(state.cohort)
        terms = state.clipping_norm, levels, frozen, state.vector, self.release_client_metrics
        encoding = Encoding(*terms)
        ours = {"server-round": state.round + 1, "clipping_norm": state.clipping_norm}
        return _Collection(
            state, encoding, {**config, **ours, KEY: encoding.dumps()}, cohort.node_ids
        )


@dataclass(frozen=True, repr=False)
class _Collection:
    state: TrainingState
    encoding: Encoding
    config: Config
    node_ids: Sequence[int]

    def collect(self, replies: Iterable[tuple[int | str, RecordDict]], tally: Tally) -> Sums:
        layout, tally.clipped = self.state.layout, 0
        sums = Sums(np.zeros(layout.size), np.zeros(self.encoding.vector.size))
        for node, content in replies:
            try:
                mean = [array.numpy() for array in arrays_of(content).values()]
                nodes = cast(int, metrics_of(content)["nodes"])
                sums, (usable, clipped, norms) = self.encoding.decode(layout, mean, nodes)
            except UnusableReplyError as error:
                tally.reject(node, str(error))
            else:
                tally.usable, tally.clipped = round(usable), round(clipped)
                tally.clipped_norms = norms * self.encoding.clipping_norm
        return sums
