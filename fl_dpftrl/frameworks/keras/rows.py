"""One row's graph in Keras, which TensorFlow then vectorises over a chunk.

A call either gives each row what it would in that place beside any other rows, or raises. A single
row for which it raises runs in the graph as it is.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from fl_dpftrl.aggregation.randomness import derive, keystream
from fl_dpftrl.frameworks.keras.allowed import indices_in_range, refuse_state
from fl_dpftrl.silos import generators
from fl_dpftrl.silos.computing.slots import Call
from fl_dpftrl.silos.own_log import log

State = Mapping[int, tf.Tensor]


class RowGraph:
    """Tracing sees only types and shapes, so whether it fails depends on no record.

    `function` is given a row's inputs and targets as a batch of one, and the row's own seeds.
    """

    def __init__(
        self, model: keras.Model, data: Any, function: Callable[[Any, Any, State], Any]
    ) -> None:
        self._data, self._function = data, function
        self._generators = [v for v in model.variables if is_a_seed(v)]
        example = (keras.tree.map_structure(lambda x: x[:0], data), self._seeds(0))
        specs = tf.nest.map_structure(
            lambda x: tf.TensorSpec((None, *x.shape[1:]), tf.as_dtype(x.dtype)), example
        )
        self._alone = tf.function(self._first_row, input_signature=specs)
        self._together = tf.function(self._all_rows, input_signature=specs)
        traced = self._alone.get_concrete_function()
        refuse_state(traced.graph)
        self.results, self.vectorised = traced.structured_outputs, True
        try:
            self._together.get_concrete_function()
        except Exception as error:
            reason = str(error).strip().rpartition("\n")[2].strip()
            log.warning("This model cannot be vectorised, so rows run one at a time. %s", reason)
            self.vectorised = False

    def run(self, key: bytes, call: Call) -> Any:
        seeds = self._seeds(len(call.rows))
        for i in set(call.originals) if self._generators else ():
            seeds[i] = keystream(derive(key, call.tags[i]), seeds[i].size).reshape(-1, 2) % 2**30
        chunk = keras.tree.map_structure(lambda x: x[call.rows], self._data)
        if not call.shared:  # A graph that is not vectorised can call Python.
            generators.seed(derive(key, "call", call.tags[0], len(call.tags)))
        return self._run(chunk, seeds[call.originals])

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

    def _one_row(self, row: Any) -> Any:
        inputs, targets = tf.nest.map_structure(lambda x: x[None], row[0])
        seeds = {id(v): tf.cast(row[1][i], v.dtype) for i, v in enumerate(self._generators)}
        return self._function(inputs, targets, seeds)


def call_of(model: keras.Model, state: State, inputs: Any, *, training: bool) -> Any:
    """The outputs, the new state and the penalties. The model itself keeps nothing of the row."""
    return model.stateless_call(
        [state.get(id(v), v.value) for v in model.trainable_variables],
        [state.get(id(v), v.value) for v in model.non_trainable_variables],
        inputs,
        training=training,
        return_losses=True,
    )


def is_a_seed(variable: keras.Variable) -> bool:
    return bool(variable.name == "seed_generator_state")
