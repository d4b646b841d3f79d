"""Each row's gradient in Keras: one row's graph, which TensorFlow then vectorises over a chunk.

A call either gives each row what it would in that place beside any other rows, or raises. A single
row for which it raises runs in the graph as it is.
"""

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from fl_dpftrl.aggregation.randomness import derive, keystream
from fl_dpftrl.frameworks.keras.allowed import indices_in_range, refuse_hidden, refuse_state
from fl_dpftrl.frameworks.keras.private import as_compiled
from fl_dpftrl.silos.computing.forms import Dense, Form, Outer
from fl_dpftrl.silos.computing.slots import Call
from fl_dpftrl.silos.own_log import log


class RowGradients:
    """Tracing sees only types and shapes, so whether it fails depends on no record."""

    def __init__(
        self,
        model: keras.Model,
        loss: Callable[[Any, Any], Any],
        data: Any,
        trained: Mapping[str, keras.Variable],
    ) -> None:
        self._model, self._loss, self._data, self._trained = model, loss, data, trained
        self._generators = [v for v in model.variables if v.name == "seed_generator_state"]
        example = (keras.tree.map_structure(lambda x: x[:0], data), self._seeds(0))
        specs = tf.nest.map_structure(
            lambda x: tf.TensorSpec((None, *x.shape[1:]), tf.as_dtype(x.dtype)), example
        )
        self._alone = tf.function(self._first_row, input_signature=specs)
        self._together = tf.function(self._all_rows, input_signature=specs)
        self.vectorised, self.built_values = True, 0
        refuse_state(self._alone.get_concrete_function().graph)
        try:
            outputs, _ = self._together.get_concrete_function().structured_outputs
        except Exception as error:
            reason = str(error).strip().rpartition("\n")[2].strip()
            log.warning("This model cannot be vectorised, so rows run one at a time. %s", reason)
            self.vectorised = False
        else:
            built = (key for key, factors in outputs.items() if len(factors) == 1)
            self.built_values = sum(math.prod(trained[key].shape) for key in built)

    def forms(self, key: bytes, call: Call) -> dict[str, Form]:
        seeds = self._seeds(len(call.rows))
        for i in set(call.originals) if self._generators else ():
            seeds[i] = keystream(derive(key, call.tags[i]), seeds[i].size).reshape(-1, 2) % 2**30
        chunk = keras.tree.map_structure(lambda x: x[call.rows], self._data)
        found = self._run(chunk, seeds[call.originals])
        return {
            name: (Outer if len(factors) == 2 else Dense)(*map(np.asarray, factors))
            for name, factors in found.items()
        }

    def _run(self, chunk: Any, seeds: Any) -> Any:
        if len(seeds) > 1:
            return self._checked(chunk, seeds)
        if self.vectorised:
            with suppress(Exception):
                return self._checked(chunk, seeds)
        return self._alone(chunk, seeds)

    def _checked(self, chunk: Any, seeds: Any) -> Any:
        found, in_range = self._together(chunk, seeds)
        if not np.all(in_range):
            raise IndexError("A row has an index that is out of range.")
        return found

    def _seeds(self, rows: int) -> Any:
        return np.zeros((rows, len(self._generators), 2), np.int32)

    def _first_row(self, *chunk: Any) -> Any:
        found = self._one_row(tf.nest.map_structure(lambda x: x[0], chunk))
        return tf.nest.map_structure(lambda x: x[None], found)

    def _all_rows(self, *chunk: Any) -> Any:
        return tf.vectorized_map(self._watched_row, chunk, warn=False)

    def _watched_row(self, row: Any) -> Any:
        graph = tf.compat.v1.get_default_graph()
        before = len(graph.get_operations())
        found = self._one_row(row)
        return found, indices_in_range(graph.get_operations()[before:])

    def _one_row(self, row: Any) -> dict[str, tuple[tf.Tensor, ...]]:
        """A weight's gradient, or the two factors of it where the weight only multiplies."""
        inputs, targets = tf.nest.map_structure(lambda x: x[None], row[0])
        values = {key: tf.identity(variable.value) for key, variable in self._trained.items()}
        state = {id(self._trained[key]): value for key, value in values.items()}
        state |= {id(v): tf.cast(row[1][i], v.dtype) for i, v in enumerate(self._generators)}
        # The new state is dropped, so a layer cannot carry anything from one row to the next.
        outputs, _, penalties = self._model.stateless_call(
            [state.get(id(v), v.value) for v in self._model.trainable_variables],
            [state.get(id(v), v.value) for v in self._model.non_trainable_variables],
            inputs,
            training=True,
            return_losses=True,
        )
        own = [(v, state.get(id(v), v.value)) for v in self._model.variables]
        terms = [self._score(targets, outputs, own), *map(tf.reduce_sum, penalties)]

        products = {key: _only_product(value) for key, value in values.items()}
        sources = [op.outputs[0] if op else values[key] for key, op in products.items()]
        found = tf.gradients(terms, sources)
        refuse_hidden({key: values[key] for key, x in zip(values, found, strict=True) if x is None})
        found = [tf.zeros_like(s) if x is None else x for s, x in zip(sources, found, strict=True)]
        return {
            key: (_matrix(op.inputs[0]), _matrix(gradient)) if op else (_floats(gradient),)
            for (key, op), gradient in zip(products.items(), found, strict=True)
        }

    def _score(self, targets: Any, outputs: Any, state: list[tuple[Any, Any]]) -> tf.Tensor:
        """The loss sees the row's own weights too, in case it holds a penalty on them."""
        nested = any(map(keras.tree.is_nested, (targets, outputs)))
        loss = (
            self._loss if nested or isinstance(self._loss, keras.Loss) else as_compiled(self._loss)
        )
        with keras.StatelessScope(state) as scope:
            value = tf.reduce_mean(loss(targets, outputs))
        if scope.state_mapping.keys() - {id(variable) for variable, _ in state}:
            raise ValueError(
                "The loss changes a variable or a seed of its own, which carries state from one "
                "record to the next. Move that into a layer of the model."
            )
        return value


@tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
def _only_product(weight: tf.Tensor) -> tf.Operation | None:
    """The operation x @ weight, if the graph has no other use for the weight."""
    flips = {"MatMul": ("transpose_a", "transpose_b"), "BatchMatMulV2": ("adj_x", "adj_y")}
    uses = weight.consumers()
    if len(uses) != 1 or weight.shape.rank != 2 or uses[0].type not in flips:
        return None
    plain = uses[0].inputs[0] is not weight and not any(map(uses[0].get_attr, flips[uses[0].type]))
    return uses[0] if plain else None


def _matrix(x: tf.Tensor) -> tf.Tensor:
    return _floats(tf.reshape(x, (-1, x.shape[-1])))


def _floats(x: Any) -> tf.Tensor:
    x = tf.convert_to_tensor(x)
    return tf.cast(x, tf.float32) if x.dtype.size < 4 else x
