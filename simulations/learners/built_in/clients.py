"""What a simulated node does with a request: local SGD on its own examples."""

import functools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from flwr.app import RecordDict

from fl_dpftrl.simulations.data import Examples, Federation
from fl_dpftrl.simulations.data.federation import Indices
from fl_dpftrl.simulations.learners.built_in.weights import Shapes, Weights, as_record, weights_of
from fl_dpftrl.simulations.network.nodes import Node, weighing

if TYPE_CHECKING:
    from fl_dpftrl.simulations.learners.built_in.keras_model import FlatModel

LINEAR = ("linear", "linear-centred", "scattering")
# A cohort is trained in pieces whose weights and batches hold about this many numbers.
_NUMBERS_AT_ONCE = 2**23
# These keep the random streams of one seed apart. The world's are 0 and 1.
_LAYERS, _SHUFFLES = 2, 3


def model_for(name: str, federation: Federation) -> "FlatModel":
    """The model for this data. It is traced once in a process, however many runs use it."""
    return _model(name, federation.train.features.shape[1:], len(federation.classes))


@functools.lru_cache(maxsize=8)
def _model(name: str, input_shape: tuple[int, ...], classes: int) -> "FlatModel":
    # TensorFlow takes seconds to load, and bad data or a bad budget is refused before it has.
    from fl_dpftrl.simulations.learners.built_in.keras_model import FlatModel

    return FlatModel(name, input_shape, classes)


def as_learned(federation: Federation, rows: Indices) -> Examples:
    """These training examples, with a number to predict on the scale that the model learns."""
    examples = federation.train.take(rows)
    if federation.classes:
        return examples
    labels = (examples.labels - federation.label_mean) / federation.label_deviation
    return Examples(examples.features, labels.astype(np.float32))


@dataclass(frozen=True)
class Clients:
    """The nodes of a federation. A reply depends on the request and the partition alone."""

    federation: Federation
    model: str
    epochs: int = 1
    batch_size: int = 32

    @property
    def shapes(self) -> Shapes:
        """A linear model travels as one matrix, whose last row is the bias."""
        if self.model in LINEAR:
            inputs = math.prod(self.federation.train.features.shape[1:])
            return [(inputs + 1, len(self.federation.classes) or 1)]
        return model_for(self.model, self.federation).shapes

    def train(self, request: RecordDict, nodes: Sequence[Node]) -> Iterator[RecordDict]:
        weights = weights_of(request.array_records["arrays"])
        config: Any = request.config_records["config"]
        sizes = np.diff(self.federation.offsets)
        batch = min(self.batch_size, sizes.max()) * self.federation.train.features[0].size
        at_once = max(1, _NUMBERS_AT_ONCE // (len(weights) + batch))
        for start in range(0, len(nodes), at_once):
            partitions = [node.partition for node in nodes[start : start + at_once]]
            trained = self._train_together(
                weights, partitions, nodes[0].seed, config["server-round"], config["learning-rate"]
            )
            for node, own in zip(partitions, trained, strict=True):
                arrays = as_record(own, self.shapes)
                yield RecordDict({"arrays": arrays, "metrics": weighing(int(sizes[node]))})

    def _train_together(
        self, weights: Weights, nodes: Sequence[int], seed: int, server_round: int, rate: float
    ) -> Weights:
        """Nodes whose batch has the same length at the same step share a call. None is padded."""
        calls: dict[tuple[int, int], dict[int, Indices]] = defaultdict(dict)
        for position, node in enumerate(nodes):
            for step, rows in enumerate(self._batches(node, seed, server_round)):
                calls[step, len(rows)][position] = rows
        trained = np.empty((len(nodes), len(weights)), np.float32)
        for (step, _), members in sorted(calls.items()):
            positions = list(members)
            batches = as_learned(self.federation, np.array(list(members.values())))
            random = np.random.default_rng([seed, _LAYERS, server_round, step])
            trained[positions] = model_for(self.model, self.federation).step(
                trained[positions] if step else weights,
                batches,
                random.integers(2**30) + np.asarray(nodes, np.int64)[positions],
                rate,
            )
        return trained

    def _batches(self, node: int, seed: int, server_round: int) -> list[Indices]:
        rows = np.arange(self.federation.offsets[node], self.federation.offsets[node + 1])
        if len(rows) <= self.batch_size:
            return [rows] * self.epochs
        random = np.random.default_rng([seed, _SHUFFLES, server_round, node])
        cuts = range(self.batch_size, len(rows), self.batch_size)
        return [
            batch for _ in range(self.epochs) for batch in np.split(random.permutation(rows), cuts)
        ]
