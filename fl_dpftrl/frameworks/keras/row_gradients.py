"""Each row's gradient in Keras."""

import math
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from fl_dpftrl.frameworks import losses
from fl_dpftrl.frameworks.keras.allowed import refuse_hidden
from fl_dpftrl.frameworks.keras.compiled import CompiledLoss
from fl_dpftrl.frameworks.keras.rows import RowGraph, State, call_of, is_a_seed
from fl_dpftrl.silos.choosing import Rows
from fl_dpftrl.silos.computing.forms import SHARE, Dense, Forms, Outer
from fl_dpftrl.silos.computing.slots import Call
from fl_dpftrl.silos.computing.sources import Review


class RowGradients:
    """What making this raises depends on no record."""

    def __init__(
        self,
        model: keras.Model,
        loss: CompiledLoss,
        data: Any,
        trained: Mapping[str, keras.Variable],
        class_weights: NDArray[Any] | None,
    ) -> None:
        self._model, self._loss, self._data = model, loss, data
        self._trained, self._class_weights = trained, class_weights
        self.graph = RowGraph(model, data, self._one_row)
        built = (key for key, factors in self.graph.results[0].items() if len(factors) == 1)
        self.built_values = sum(math.prod(trained[key].shape) for key in built)
        made_up = [
            losses.made_up(x.shape[1:], x.dtype.kind == "f", seed).astype(x.dtype)
            for seed, x in enumerate(keras.tree.flatten(data))
        ]
        pull = partial(self._pull, keras.tree.pack_sequence_as(data, made_up))
        losses.refuse_constant(pull, losses.TRIED_ROWS)

    def forms(self, key: bytes, call: Call) -> Forms:
        found, *share = self.graph.run(key, call)
        forms: Forms = {
            name: (Outer if len(factors) == 2 else Dense)(*map(np.asarray, factors))
            for name, factors in found.items()
        }
        return forms | ({SHARE: Dense(np.asarray(share[0]))} if share else {})

    def review(self, call: Call) -> Review:
        rows = call.rows[: losses.TRIED_ROWS]
        batch = keras.tree.map_structure(lambda x: x[rows], self._data)
        found = losses.review(partial(self._pull, batch), len(rows))
        with suppress(Exception):
            _, after, _ = call_of(self._model, {}, _taken(batch[0], slice(1)), training=True)
            for held, new in zip(self._model.non_trainable_variables, after, strict=True):
                if not is_a_seed(held) and not np.array_equal(held, new):
                    return Review(found.errors, [*found.warnings, losses.dropped(held.path)])
        return found

    def _one_row(self, inputs: Any, targets: Any, seeds: State) -> tuple[Any, ...]:
        """Each weight's gradient, or its two factors where it only multiplies. Then any share."""
        values = {key: tf.identity(variable.value) for key, variable in self._trained.items()}
        state = {id(self._trained[key]): value for key, value in values.items()} | {**seeds}
        outputs, _, penalties = call_of(self._model, state, inputs, training=True)
        terms, share = [self._score(targets, outputs, state), *map(tf.reduce_sum, penalties)], []
        if (table := self._class_weights) is not None:
            share = [
                tf.gather(table / table.max(), tf.clip_by_value(_label(targets), 0, len(table) - 1))
            ]
            weighted = terms[0] * tf.cast(share[0], terms[0].dtype)
            terms = [weighted, *(penalty / float(table.max()) for penalty in terms[1:])]

        products = {key: _only_product(value) for key, value in values.items()}
        sources = [op.outputs[0] if op else values[key] for key, op in products.items()]
        found = tf.gradients(terms, sources)
        refuse_hidden({key: values[key] for key, x in zip(values, found, strict=True) if x is None})
        found = [tf.zeros_like(s) if x is None else x for s, x in zip(sources, found, strict=True)]
        gradients = {
            key: (_matrix(op.inputs[0]), _matrix(gradient)) if op else (_floats(gradient),)
            for (key, op), gradient in zip(products.items(), found, strict=True)
        }
        return gradients, *share

    def _score(self, targets: Any, outputs: Any, state: State) -> tf.Tensor:
        """The loss sees the row's own weights too, in case it holds a penalty on them."""
        own = [(v, state.get(id(v), v.value)) for v in self._model.variables]
        with keras.StatelessScope(own) as scope:
            value = self._loss(targets, outputs)
        if scope.state_mapping.keys() - {id(variable) for variable, _ in own}:
            raise ValueError(
                "The loss changes a variable or a seed of its own, which carries state from one "
                "record to the next. Move that into a layer of the model."
            )
        return value

    def _pull(self, batch: Any, inputs: Rows, targets: Rows) -> NDArray[Any]:
        """See `losses.Pull`. Only findings come of it, so here rows may meet."""
        outputs, *_ = call_of(self._model, {}, _taken(batch[0], inputs), training=False)
        ends = [x for x in keras.tree.flatten(outputs) if x.dtype.is_floating]
        with tf.GradientTape() as tape:
            tape.watch(ends)
            value = self._score(_taken(batch[1], targets), outputs, {})
        found = tape.gradient(value, ends, unconnected_gradients="zero")
        return np.hstack([np.reshape(_floats(x), (len(inputs), -1)) for x in found])


def _taken(data: Any, rows: Any) -> Any:
    return keras.tree.map_structure(lambda x: tf.constant(x[rows]), data)


def _label(targets: Any) -> tf.Tensor:
    values = tf.cast(tf.reshape(targets, [-1]), tf.float32)
    return tf.argmax(values) if values.shape[0] > 1 else tf.cast(tf.round(values[0]), tf.int64)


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
