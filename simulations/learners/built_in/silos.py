"""Silos that hold a study's own data, and answer through `fl_dpftrl.silos.answer`."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
from flwr.app import RecordDict
from numpy.typing import NDArray
from scipy.special import softmax

from fl_dpftrl.silos import answer
from fl_dpftrl.silos.computing.forms import Outer
from fl_dpftrl.simulations.data.federation import Indices
from fl_dpftrl.simulations.learners.built_in.clients import LINEAR, Clients, as_learned, model_for
from fl_dpftrl.simulations.learners.built_in.weights import Weights, joined, split
from fl_dpftrl.simulations.network.nodes import Node, train_message


@dataclass(frozen=True)
class Silos(Clients):
    """A silo takes no step of its own: it gives the gradients of the rows that `answer` draws."""

    def train(self, request: RecordDict, nodes: Sequence[Node]) -> Iterator[RecordDict]:
        data = self.federation
        assert data.ids is not None
        server_round = cast(int, request.config_records["config"]["server-round"])
        for node in nodes:
            first, end = data.offsets[node.partition : node.partition + 2]
            yield answer(
                train_message(request, node.node_id, name="simulated"),
                ids=data.ids[first:end],
                gradients=functools.partial(self._gradients, first, node.own_seed + server_round),
                folder=node.folder,
                seed=node.own_seed,
            ).content

    def _gradients(
        self, first: int, seed: int, arrays: Mapping[str, NDArray[Any]], rows: Indices
    ) -> dict[str, Any]:
        if self.model in LINEAR:
            return {"0": self._outer_products(arrays["0"], first + rows)}
        batches = as_learned(self.federation, first + rows[:, None])
        seeds = np.random.default_rng(seed).integers(2**30) + rows
        model = model_for(self.model, self.federation)
        return split(model.gradients(joined(arrays.items()), batches, seeds), self.shapes)

    def _outer_products(self, weights: Weights, rows: Indices) -> Outer:
        """A row's gradient is its features times its errors, and need never be built."""
        examples = as_learned(self.federation, rows)
        inputs = np.ones((len(rows), len(weights)), np.float32)
        inputs[:, :-1] = examples.features.reshape(len(rows), -1)
        if self.model == "linear-centred":
            inputs[:, :-1] -= inputs[:, :-1].mean(axis=1, keepdims=True)
        outputs = inputs @ weights
        if self.federation.classes:
            errors = softmax(outputs, axis=1)
            errors[np.arange(len(rows)), examples.labels] -= 1
        else:
            errors = outputs - examples.labels[:, None]
        return Outer(inputs[:, None], errors[:, None])
