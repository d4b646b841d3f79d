"""Each row's outputs in Keras, and whether they are logits."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from fl_dpftrl.frameworks import scales
from fl_dpftrl.frameworks.keras.rows import RowGraph, State, call_of
from fl_dpftrl.silos.computing.predicting import Outputs, Scale
from fl_dpftrl.silos.computing.slots import Call


class RowPredictions:
    """What making this raises depends on no record."""

    def __init__(self, model: keras.Model, data: Any, scale: Scale | None) -> None:
        if len(keras.tree.flatten(data[1])) != 1:
            raise ValueError("predictions needs one array of targets.")
        self._model, self._scale = model, scale
        self.graph = RowGraph(model, data, self._one_row)

    def outputs(self, key: bytes, call: Call) -> Outputs:
        predicted, observed = self.graph.run(key, call)
        return Outputs(predicted, observed, self._scale or "unknown")

    def made_up(self) -> Outputs | None:
        shapes = [x.shape[1:] for x in self.graph.results]
        if not all(shape.is_fully_defined() for shape in shapes):
            return None
        predicted, observed = (np.zeros((1, *shape)) for shape in shapes)
        return Outputs(predicted, observed, self._scale or "unknown")

    def _one_row(self, inputs: Any, targets: Any, seeds: State) -> tuple[tf.Tensor, tf.Tensor]:
        outputs = keras.tree.flatten(call_of(self._model, seeds, inputs, training=False)[0])
        if len(outputs) != 1:
            raise ValueError(
                "predictions needs a model with one output. Give it a model that shares this one's "
                "layers, and returns only what is to be scored."
            )
        self._scale = self._scale or _scale_of(outputs[0])
        return tf.cast(outputs[0], tf.float64), tf.cast(keras.tree.flatten(targets)[0], tf.float64)


@tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
def _scale_of(output: tf.Tensor) -> Scale:
    """A constant, and what is made of constants alone, has no scale."""
    found: dict[str, Scale] = {}
    for op in output.graph.get_operations():
        given = [found[x.op.name] for x in op.inputs if x.dtype.is_floating and x.op.name in found]
        if op.type != "Const" and (given or not any(x.dtype.is_floating for x in op.inputs)):
            found[op.name] = scales.after(op.type, given)
    return found.get(output.op.name, "logits")
