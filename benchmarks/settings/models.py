"""The suite's models, initialised as PyTorch would unless they say otherwise."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from benchmarks.settings import layers, texts
from benchmarks.settings.layers import Layer, Values, chain, dense, merge, relu, tanh

Initial = Callable[[np.random.Generator], dict[str, Values]]


@dataclass(frozen=True)
class Model:
    network: Layer
    initial: Initial


def linear(inputs: int, outputs: int) -> Model:
    """It starts at zero."""
    return Model(dense("head"), lambda rng: _zeros("head", inputs, outputs))


def mlp(*widths: int, activation: Layer = relu) -> Model:
    shapes = {f"dense{i}": shape for i, shape in enumerate(itertools.pairwise(widths))}
    stack = [layer for name in shapes for layer in (dense(name), activation)]
    return Model(chain(*stack[:-1]), lambda rng: _uniform(rng, shapes))


def cnn(activation: Layer, *, normalised: bool = False) -> Model:
    """Two strided convolutions and a head, for the `patches` of images in ten classes."""
    shapes = {"conv1": (49, 8), "conv2": (32, 16), "head": (256, 10)}
    first = dense("conv1"), activation, merge(4)
    second = dense("conv2"), activation, merge(16), *([layers.normalise] if normalised else [])
    return Model(chain(*first, *second, dense("head")), lambda rng: _uniform(rng, shapes))


def next_word() -> Model:
    """Embeddings of the tokens before a word, a hidden layer, and a head."""
    width, hidden = 12, 24

    def initial(rng: np.random.Generator) -> dict[str, Values]:
        shapes = {"hidden": (texts.CONTEXT * width, hidden), "head": (hidden, texts.WORDS)}
        embedding = rng.standard_normal((texts.WORDS + 1, width), np.float32)
        return {"embedding": embedding, **_uniform(rng, shapes)}

    stack = dense("embedding"), merge(texts.CONTEXT), dense("hidden"), tanh, dense("head")
    return Model(chain(*stack), initial)


def lora(classes: int) -> Model:
    """LoRA of rank 4 in MiniLM's last feed-forward block, and a new head on the first token."""
    up, down = texts.last_block()
    block = chain(layers.lora("up", *up), layers.gelu, layers.lora("down", *down))

    def initial(rng: np.random.Generator) -> dict[str, Values]:
        arrays = _uniform(rng, {"head": (texts.WIDTH, classes)})
        for name, (weight, _) in {"up": up, "down": down}.items():
            arrays[f"{name}.a"] = _uniform(rng, {"a": (len(weight), 4)})["a"]
            arrays[f"{name}.b"] = np.zeros((4, weight.shape[1]), np.float32)
        return arrays

    return Model(chain(layers.residual(block), layers.normalise, dense("head")), initial)


def _zeros(name: str, inputs: int, outputs: int) -> dict[str, Values]:
    shapes = {name: (inputs, outputs), f"{name}.bias": (outputs,)}
    return {key: np.zeros(shape, np.float32) for key, shape in shapes.items()}


def _uniform(rng: np.random.Generator, shapes: dict[str, tuple[int, int]]) -> dict[str, Values]:
    return {
        key: (rng.uniform(-1, 1, zeros.shape) / inputs**0.5).astype(np.float32)
        for name, (inputs, outputs) in shapes.items()
        for key, zeros in _zeros(name, inputs, outputs).items()
    }
