"""The built-in models, and how a name becomes a Keras model."""

import inspect
from typing import Any

from fl_dpftrl.simulations.learners.built_in.backend import keras
from fl_dpftrl.simulations.user_functions import load_function

Shape = tuple[int, ...]


def _linear(input_shape: Shape, classes: int) -> list[Any]:
    return [keras.layers.Flatten(), keras.layers.Dense(classes, kernel_initializer="zeros")]


def _linear_centred(input_shape: Shape, classes: int) -> list[Any]:
    """Still linear, but an image's brightness no longer uses up the clipping norm."""
    flatten, dense = _linear(input_shape, classes)
    centre = keras.layers.Lambda(lambda x: x - keras.ops.mean(x, axis=-1, keepdims=True))
    return [flatten, centre, dense]


def _mlp(input_shape: Shape, classes: int) -> list[Any]:
    hidden = keras.layers.Dense(64, activation="tanh")
    return [keras.layers.Flatten(), hidden, keras.layers.Dense(classes)]


def _cnn(input_shape: Shape, classes: int) -> list[Any]:
    if len(input_shape) != 3:
        raise ValueError(
            f"model cnn needs images, and an example has shape {input_shape}. Use linear or mlp."
        )
    return [
        keras.layers.Rescaling(2.0, offset=-1.0),
        keras.layers.Conv2D(8, 5, strides=2, padding="same", activation="tanh"),
        keras.layers.Conv2D(16, 3, strides=2, padding="same", activation="tanh"),
        keras.layers.Flatten(),
        keras.layers.Dense(classes),
    ]


_BUILT_IN = {
    "linear": _linear,
    "linear-centred": _linear_centred,
    "scattering": _linear,  # The study has replaced each image by its features.
    "mlp": _mlp,
    "cnn": _cnn,
}


def build(name: str, input_shape: Shape, classes: int, seed: int) -> Any:
    """Build a built-in model, or that of a user's `package.module:function`, from `seed`."""
    keras.utils.set_random_seed(seed)
    if name in _BUILT_IN:
        return keras.Sequential([keras.Input(input_shape), *_BUILT_IN[name](input_shape, classes)])
    function = load_function(name, f"model (unless it is one of {', '.join(_BUILT_IN)})")
    try:
        arguments = (input_shape, classes) if inspect.signature(function).parameters else ()
        model = function(*arguments)
        if not isinstance(model, keras.Model):
            raise TypeError(f"it returned {type(model).__name__}")
        # A subclassed model makes its weights when it is first called.
        model(keras.ops.zeros((1, *input_shape)))
    except Exception as error:  # The user's code may raise anything.
        raise ValueError(
            f"model {name} must take (input_shape, classes) and return a Keras model for examples "
            f"of shape {input_shape}. {type(error).__name__}: {error}"
        ) from error
    return model
