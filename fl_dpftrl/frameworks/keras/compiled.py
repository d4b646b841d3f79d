"""A loss as `model.compile` applies it: one for each output, weighted and added up."""

from collections.abc import Mapping
from typing import Any

import keras
import tensorflow as tf

from fl_dpftrl.frameworks.keras.private import as_compiled


class CompiledLoss:
    def __init__(self, model: keras.Model, loss: Any, weights: Any) -> None:
        self._names = getattr(model, "output_names", None)
        self._loss, self._weights = loss, 1.0 if weights is None else weights
        if not any(map(_resolved, keras.tree.flatten(loss))):
            raise ValueError("loss must be a function (targets, outputs), its name, or several.")

    def __call__(self, targets: Any, outputs: Any) -> tf.Tensor:
        """Whether this raises while it is traced depends on shapes alone."""
        try:
            return self._by_output(targets, outputs)
        except Exception:
            # The user's own function may be written for all targets and outputs at once.
            is_own = callable(self._loss) and not self._loss.__module__.startswith("keras.")
            if not is_own or not any(map(keras.tree.is_nested, (targets, outputs))):
                raise
        return tf.reduce_mean(self._loss(targets, outputs))

    def _by_output(self, targets: Any, outputs: Any) -> tf.Tensor:
        paths, each = zip(*keras.tree.flatten_with_path(outputs), strict=True)
        names = [path[0] for path in paths] if isinstance(outputs, Mapping) else self._names
        losses = list(map(_resolved, _spread("loss", self._loss, names, len(each))))
        weights = _spread("loss_weights", self._weights, names, len(each))
        if not keras.tree.is_nested(targets):
            targets = [targets]
        if not isinstance(targets, Mapping) and len(targets) == sum(map(bool, losses)):
            given = iter(targets)  # Outputs without a loss need no target.
            targets = [next(given) if loss else None for loss in losses]
        targets = _spread("The targets", targets, names, len(each))
        terms = [
            (1.0 if weight is None else weight) * tf.reduce_mean(loss(target, output))
            for loss, weight, target, output in zip(losses, weights, targets, each, strict=True)
            if loss
        ]
        return sum(terms[1:], terms[0])


def _resolved(loss: Any) -> keras.Loss | None:
    loss = keras.losses.get(loss)
    return loss if loss is None or isinstance(loss, keras.Loss) else as_compiled(loss)


def _spread(what: str, given: Any, names: list[Any] | None, count: int) -> list[Any]:
    """One for each output: from a dict by name, from a list by place, or the same for all."""
    if not keras.tree.is_nested(given):
        return [given] * count
    flat, by_name = keras.tree.flatten(given), isinstance(given, Mapping)
    if by_name and names and given.keys() <= set(names):
        if not any(map(keras.tree.is_nested, given.values())):
            return [given.get(name) for name in names]
        by_name = False
    if by_name or len(flat) != count:
        named = f", named {names}" if names else ""
        raise ValueError(f"{what} must match the model's {count} outputs{named}.")
    return list(flat)
