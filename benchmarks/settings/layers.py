"""Layers in NumPy that give each unit's own gradient, for a whole cohort at once.

Values have the shape (units, places, features), where the places are a unit's rows, or the patches
or tokens of its rows. An array of weights may have a leading axis for the units, which is how nodes
take local steps side by side.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

Values = NDArray[Any]
Arrays = Mapping[str, Values]
Factors = dict[str, tuple[Values, Values]]
"""For each array, the a and b for which aᵀ·b is a unit's gradient."""
Backward = Callable[[Values, Factors], Callable[[], Values]]
"""Notes a layer's factors. The gradient of its input is computed only if it is asked for."""
Layer = Callable[[Arrays, Values], tuple[Values, Backward]]


def chain(*layers: Layer) -> Layer:
    def forward(arrays: Arrays, x: Values) -> tuple[Values, Backward]:
        steps = []
        for layer in layers:
            x, step = layer(arrays, x)
            steps.append(step)

        def backward(dy: Values, factors: Factors) -> Callable[[], Values]:
            for step in steps[:0:-1]:
                dy = step(dy, factors)()
            return steps[0](dy, factors)

        return x, backward

    return forward


def dense(name: str) -> Layer:
    """Multiply by the array `name`, and add the vector `name.bias` if there is one."""

    def forward(arrays: Arrays, x: Values) -> tuple[Values, Backward]:
        weight, bias = arrays[name], arrays.get(f"{name}.bias")

        def backward(dy: Values, factors: Factors) -> Callable[[], Values]:
            factors[name] = x, dy
            if bias is not None:
                factors[f"{name}.bias"] = np.ones_like(dy[:, :1, :1]), dy.sum(1, keepdims=True)
            return lambda: _times(dy, weight.mT)

        y = _times(x, weight)
        return (y if bias is None else y + bias[..., None, :]), backward

    return forward


def relu(arrays: Arrays, x: Values) -> tuple[Values, Backward]:
    return np.maximum(x, 0), lambda dy, _: lambda: dy * (x > 0)


def tanh(arrays: Arrays, x: Values) -> tuple[Values, Backward]:
    y = np.tanh(x)
    return y, lambda dy, _: lambda: dy * (1 - y * y)


def gelu(arrays: Arrays, x: Values) -> tuple[Values, Backward]:
    """The usual approximation by tanh."""
    square = x * x
    gate = 0.5 + 0.5 * np.tanh(x * (0.79788456 + 0.03567741 * square))
    slope = gate + 2 * x * gate * (1 - gate) * (0.79788456 + 0.10703222 * square)
    return x * gate, lambda dy, _: lambda: dy * slope


def normalise(arrays: Arrays, x: Values) -> tuple[Values, Backward]:
    """LayerNorm without weights."""
    centred = x - x.mean(-1, keepdims=True)
    deviation = np.sqrt((centred * centred).mean(-1, keepdims=True) + 1e-5)
    y = centred / deviation

    def slope(dy: Values) -> Values:
        along = y * (dy * y).mean(-1, keepdims=True)
        return np.asarray((dy - dy.mean(-1, keepdims=True) - along) / deviation)

    return y, lambda dy, _: lambda: slope(dy)


def merge(places: int) -> Layer:
    """Make one place of each run of so many. Before `dense`, that is a strided convolution."""

    def forward(arrays: Arrays, x: Values) -> tuple[Values, Backward]:
        merged = x.reshape(len(x), -1, places * x.shape[-1])
        return merged, lambda dy, _: lambda: dy.reshape(x.shape)

    return forward


def patches(images: Values) -> Values:
    """The 64 patches of 7 × 7 pixels in each image of 28 × 28. Runs of four are squares."""
    windows = sliding_window_view(images.reshape(-1, 28, 28), (7, 7), (1, 2))[:, ::3, ::3]
    squares = windows.reshape(-1, 4, 2, 4, 2, 49).swapaxes(2, 3)
    return squares.reshape(len(images), 64, 49)


def lora(name: str, weight: Values, bias: Values) -> Layer:
    """A frozen dense layer, beside the product of the arrays `name.a` and `name.b`."""
    adapter = chain(dense(f"{name}.a"), dense(f"{name}.b"))

    def forward(arrays: Arrays, x: Values) -> tuple[Values, Backward]:
        y, step = adapter(arrays, x)

        def backward(dy: Values, factors: Factors) -> Callable[[], Values]:
            rest = step(dy, factors)
            return lambda: rest() + _times(dy, weight.T)

        return y + _times(x, weight) + bias, backward

    return forward


def residual(layer: Layer) -> Layer:
    def forward(arrays: Arrays, x: Values) -> tuple[Values, Backward]:
        y, step = layer(arrays, x)

        def backward(dy: Values, factors: Factors) -> Callable[[], Values]:
            rest = step(dy, factors)
            return lambda: rest() + dy

        return x + y, backward

    return forward


def _times(x: Values, weight: Values) -> Values:
    if weight.ndim > 2:
        return np.asarray(x @ weight)
    # One large product is several times quicker than one for each unit.
    return np.asarray(x.reshape(-1, x.shape[-1]) @ weight).reshape(*x.shape[:-1], -1)
