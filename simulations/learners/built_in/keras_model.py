"""A Keras model as a pure function of one flat vector of weights, compiled for whole cohorts."""

import functools
import logging
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import softmax

from fl_dpftrl.simulations.data import Examples
from fl_dpftrl.simulations.learners.built_in.architectures import Shape, build
from fl_dpftrl.simulations.learners.built_in.backend import keras, tf
from fl_dpftrl.simulations.learners.built_in.weights import Weights

_EVALUATION_BATCH = 2048


class FlatModel:
    """Only trainable weights are in the vector. Every other variable keeps its first value.

    With no `classes`, the model predicts one number.
    """

    def __init__(self, name: str, input_shape: Shape, classes: int) -> None:
        self._build = functools.partial(build, name, input_shape, classes or 1)
        self._input_shape, self._classes = input_shape, classes
        self._network = self._build(seed=0)
        self._variables = list(self._network.trainable_variables)
        if not self._variables:
            raise ValueError(f"model {name} has no trainable weights.")
        self.shapes = [tuple(variable.shape) for variable in self._variables]
        self._sizes = [int(np.prod(shape)) for shape in self.shapes]
        self.size = sum(self._sizes)
        self._random_states = [
            variable
            for variable in self._network.variables
            if variable.name == "seed_generator_state"
        ]
        for layer in self._network._flatten_layers():
            if isinstance(layer, keras.layers.BatchNormalization):
                # Its statistics never leave a node, so it must train as it is evaluated: on the
                # stored ones. Its scale and offset are already in the vector, and still learn.
                layer.trainable = False
        self._gives_logits = _gives_logits(self._network, name, input_shape, classes)
        self._steps: dict[int, Callable[..., Any]] = {}
        signature = [tf.TensorSpec((self.size,)), tf.TensorSpec((None, *input_shape))]
        self._predict = _first_that_runs(
            [_graph(self._outputs, signature), self._outputs],
            tf.zeros(self.size),
            tf.zeros((1, *input_shape)),
        )

    def initial_weights(self, seed: int) -> Weights:
        variables = self._build(seed=seed).trainable_variables
        return np.concatenate([np.ravel(each.numpy()) for each in variables], dtype=np.float32)

    def predictions(self, weights: Weights, features: NDArray[np.float32]) -> NDArray[np.float64]:
        """For each example, a probability for each class, or one number."""
        batches = np.split(features, range(_EVALUATION_BATCH, len(features), _EVALUATION_BATCH))
        outputs = np.concatenate([self._predict(weights, each) for each in batches], dtype=float)
        if not self._classes:
            return outputs
        if self._gives_logits:
            return np.asarray(softmax(outputs, axis=1))
        return np.asarray(outputs / outputs.sum(axis=1, keepdims=True))

    def all_weights(self, weights: Weights) -> list[NDArray[Any]]:
        """What `set_weights` takes, for a new model of this architecture."""
        network = self._build(seed=0)
        for variable, value in zip(network.trainable_variables, self._split(weights), strict=True):
            variable.assign(value)
        return list(network.get_weights())

    def step(
        self, weights: Weights, batches: Examples, seeds: NDArray[np.int64], rate: float
    ) -> Weights:
        """Take one SGD step on each of m nodes, and return their m vectors.

        `batches` has a leading axis of m nodes. `weights` has one too, or is shared by all.
        """
        return self._moved(weights, batches, seeds, rate, keep=1)

    def gradients(self, weights: Weights, batches: Examples, seeds: NDArray[np.int64]) -> Weights:
        """One gradient for each of m batches."""
        return self._moved(weights, batches, seeds, rate=-1, keep=0)

    def _moved(
        self, weights: Weights, batches: Examples, seeds: NDArray[np.int64], rate: float, keep: int
    ) -> Weights:
        """keep · weights − rate · gradient, for each batch."""
        arguments = (
            weights,
            batches.features,
            batches.labels,
            seeds,
            *np.array([rate, keep], "f4"),
        )
        if weights.ndim not in self._steps:
            self._steps[weights.ndim] = self._compile(arguments)
        return np.asarray(self._steps[weights.ndim](*arguments))

    def _compile(self, sample: tuple[Any, ...]) -> Callable[..., Any]:
        """Find the fastest way that works: vectorised, compiled node by node, or eager."""
        signature = [
            tf.TensorSpec((None, self.size)[-sample[0].ndim :]),
            tf.TensorSpec((None, None, *self._input_shape)),
            tf.TensorSpec((None, None), tf.int32 if self._classes else tf.float32),
            tf.TensorSpec((None,), tf.int64),
            tf.TensorSpec(()),
            tf.TensorSpec(()),
        ]
        vectorised = functools.partial(self._step_nodes, tf.vectorized_map)
        in_turn = functools.partial(
            self._step_nodes, functools.partial(tf.map_fn, fn_output_signature=tf.float32)
        )
        compiled = [_graph(way, signature) for way in (vectorised, in_turn)]
        return _first_that_runs([*compiled, in_turn], *sample)

    def _step_nodes(
        self, over: Any, weights: Any, features: Any, labels: Any, seeds: Any, rate: Any, keep: Any
    ) -> Any:
        nodes = (features, labels, seeds)
        if len(weights.shape) == 1:
            updates = over(lambda node: self._update(rate, weights, *node), nodes)
        else:
            updates = over(lambda node: self._update(rate, *node), (weights, *nodes))
        return keep * weights + updates

    def _update(self, rate: Any, weights: Any, features: Any, labels: Any, seed: Any) -> Any:
        values = self._split(weights)
        # Dropout and its like draw from the node's seed, whoever else is in the cohort.
        states = [
            (state, tf.cast(tf.stack([seed, 1000 * index]), state.dtype))
            for index, state in enumerate(self._random_states)
        ]
        with tf.GradientTape() as tape:
            tape.watch(values)
            with keras.StatelessScope(
                [*zip(self._variables, values, strict=True), *states], collect_losses=True
            ):
                outputs = tf.cast(self._network(features, training=True), tf.float32)
                penalty = sum(self._network.losses)
            loss = penalty + self._loss(outputs, labels)
        steps = tape.gradient(loss, values, output_gradients=-rate, unconnected_gradients="zero")
        return tf.concat([tf.reshape(step, [-1]) for step in steps], axis=0)

    def _loss(self, outputs: Any, labels: Any) -> Any:
        """The mean cross-entropy, or half the mean squared error."""
        if not self._classes:
            return tf.reduce_mean(tf.square(outputs[:, 0] - labels)) / 2
        if self._gives_logits:
            logs = tf.nn.log_softmax(outputs)
        else:
            logs = tf.math.log(outputs + keras.config.epsilon())
        return -tf.reduce_mean(tf.reduce_sum(tf.one_hot(labels, self._classes) * logs, axis=-1))

    def _outputs(self, weights: Any, features: Any) -> Any:
        with keras.StatelessScope(list(zip(self._variables, self._split(weights), strict=True))):
            return self._network(features, training=False)

    def _split(self, weights: Any) -> list[Any]:
        pieces = zip(tf.split(weights, self._sizes), self._variables, strict=True)
        return [tf.reshape(piece, variable.shape) for piece, variable in pieces]


def _gives_logits(network: Any, name: str, input_shape: Shape, classes: int) -> bool:
    """Tell logits from a softmax's probabilities, by the outputs for a few random examples."""
    probe = np.random.default_rng(0).random((3, *input_shape), dtype=np.float32)
    outputs = np.asarray(network(probe), dtype=np.float32)
    if outputs.shape != (len(probe), classes or 1):
        wanted = f"logit or probability for each of the {classes} classes" if classes else "number"
        raise ValueError(
            f"model {name} must give one {wanted}, and its output has shape {outputs.shape[1:]}."
        )
    return not (outputs.min() >= 0 and np.allclose(outputs.sum(axis=1), 1, atol=1e-2))


def _graph(function: Callable[..., Any], signature: list[Any]) -> Callable[..., Any]:
    """A small model feels the overhead of calling `tf.function`. Its traced graph has less."""
    traced = functools.cache(tf.function(function, input_signature=signature).get_concrete_function)
    types = [spec.dtype for spec in signature]
    return lambda *arguments: traced()(*map(tf.convert_to_tensor, arguments, types))


def _first_that_runs(ways: list[Callable[..., Any]], *sample: Any) -> Callable[..., Any]:
    logger = logging.getLogger("tensorflow")
    level = logger.level
    logger.setLevel(logging.CRITICAL)  # It warns of every operation that it cannot vectorise.
    try:
        for way in ways[:-1]:
            try:
                way(*sample)
            except Exception:  # Tracing a user's layers may raise anything.
                continue
            return way
        return ways[-1]
    finally:
        logger.setLevel(level)
