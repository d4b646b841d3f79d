"""The private names of Keras and TensorFlow, which any release may change."""

from typing import Any

import keras

CUSTOM_GRADIENT = "_gradient_op_type"


def layers_of(layer: keras.Layer, **options: bool) -> list[keras.Layer]:
    return list(layer._flatten_layers(**options))


def as_compiled(loss: Any) -> keras.Loss:
    """As in `compile`, the result applies the outputs' mask and matches the two ranks."""
    return keras.src.losses.LossFunctionWrapper(loss, name="loss")
