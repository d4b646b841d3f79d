"""A Keras model's trainable weights as Flower's arrays, and its gradients and predictions."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

import keras
import numpy as np
from flwr.app import ArrayRecord
from numpy.typing import NDArray

from fl_dpftrl import checks
from fl_dpftrl.frameworks import costs, losses, scales, weights
from fl_dpftrl.frameworks.keras.private import layers_of
from fl_dpftrl.silos.computing.predicting import Model, Predictor, Scale
from fl_dpftrl.silos.computing.sources import CHUNK_ROWS, Adapter, Arrays, Source, chunk_rows

if TYPE_CHECKING:
    from fl_dpftrl.frameworks.keras.row_gradients import RowGradients
    from fl_dpftrl.frameworks.keras.row_predictions import RowPredictions

__all__ = ["arrays", "gradients", "load", "predictions"]

_NARROW = ("bfloat16", "float16")


def arrays(model: keras.Model) -> ArrayRecord:
    """The trainable weights, by names such as "dense_1/kernel", with a shared one once.

    bfloat16 and float16 become float32. After `load`, a weight that training has not moved comes
    back as it was sent, and not as the model's type rounded it.
    """
    return weights.record(model, {name: _numpy(v) for name, v in _trainable(model).items()})


def load(model: keras.Model, arrays: Mapping[str, Any]) -> None:
    """Copy what `arrays` made into the model, keeping each weight's type.

    Raises a ValueError, and changes nothing, if a trainable weight is missing, a key is unknown or
    a shape differs.
    """
    named = _named(model)
    shapes = {name: tuple(variable.shape) for name, variable in named.items()}
    sent = weights.checked(arrays, shapes, _trainable(model))
    for name, values in sent.items():
        named[name].assign(values)
    narrow = [name for name in sent if named[name].dtype in _NARROW]
    weights.remember(model, sent, {name: _numpy(named[name]) for name in narrow})


def gradients(
    model: keras.Model,
    loss: Any,
    dataset: Sequence[Any],
    *,
    loss_weights: Any = None,
    class_weight: losses.ClassWeight = None,
    batch_size: int = CHUNK_ROWS,
) -> Adapter:
    """Each row's gradient, for `fl_dpftrl.silos.answer`, which also loads the model.

    The model and the loss see every row as a batch of one, so no layer can mix records.
    It needs Keras's TensorFlow backend.

    Parameters
    ----------
    model : keras.Model
        It runs with `training=True`, and its own penalties are added to the loss.
        BatchNormalization must have `trainable=False`.
    loss : callable, str, list or dict
        `loss(targets, outputs)` or its name, or one for each output, as in `model.compile`.
    dataset : tuple
        `(inputs, targets)` as NumPy arrays, or lists or dicts of them, as in `model.fit`.
    loss_weights : list or dict, optional
        The weight of each output's loss, as in `model.compile`.
    class_weight : dict, optional
        Each class's weight, as in `model.fit`. It must not come from the records.
    batch_size : int
        The most rows that run at once. It limits the memory needed.
    """
    data = _data_of(dataset)
    from fl_dpftrl.frameworks.keras.compiled import CompiledLoss

    if class_weight is not None and (keras.tree.is_nested(data[1]) or data[1].ndim > 2):
        raise ValueError("class_weight needs one label for each row, as a number or one-hot.")
    _refuse_mixing(model)
    compiled, class_weights = (
        CompiledLoss(model, loss, loss_weights),
        losses.weight_table(class_weight),
    )
    return _Gradients(model, compiled, data, class_weights, checks.whole("batch_size", batch_size))


def predictions(
    model: keras.Model,
    dataset: Sequence[Any],
    *,
    outputs: str | None = None,
    batch_size: int = CHUNK_ROWS,
) -> Predictor:
    """Each row's prediction, for `fl_dpftrl.silos.answer`, which also loads the model.

    It needs Keras's TensorFlow backend.

    Parameters
    ----------
    model : keras.Model
        It runs with `training=False`. Its one output is a value a row, or one for each class.
    dataset : tuple
        As for `gradients`. A target is a number, a class from 0 on, or one-hot.
    outputs : "logits" or "probabilities", optional
        By default they are probabilities if the model ends in a sigmoid or a softmax, and otherwise
        logits. Regression takes them as they are.
    batch_size : int
        The most rows that run at once. It limits the memory needed.
    """
    scale = scales.stated(outputs)
    return _Predictions(model, _data_of(dataset), scale, checks.whole("batch_size", batch_size))


@dataclass(repr=False)
class _Gradients(Adapter):
    model: keras.Model
    loss: Any
    data: Any
    class_weights: NDArray[Any] | None
    batch_size: int
    traced: "dict[tuple[str, ...], RowGradients]" = field(default_factory=dict)

    def __len__(self) -> int:
        return len(_first(self.data))

    @contextmanager
    def open(self, arrays: Arrays, keys: Sequence[str], key: bytes) -> Iterator[Source]:
        from fl_dpftrl.frameworks.keras.row_gradients import RowGradients

        _refuse_mixing(self.model)
        load(self.model, arrays)
        if (keys := tuple(keys)) not in self.traced:
            named = _named(self.model)
            trained = {name: named[name] for name in keys}
            self.traced[keys] = RowGradients(
                self.model, self.loss, self.data, trained, self.class_weights
            )
        rows = self.traced[keys]
        most = chunk_rows(rows.built_values, self.batch_size) if rows.graph.vectorised else 1
        yield Source(partial(rows.forms, key), most, _overhead(self.model), rows.review)


@dataclass(repr=False)
class _Predictions(Predictor):
    model: keras.Model
    data: Any
    scale: Scale | None
    batch_size: int
    traced: "RowPredictions | None" = None

    def __len__(self) -> int:
        return len(_first(self.data))

    @contextmanager
    def open(self, arrays: Arrays, key: bytes) -> Iterator[Model]:
        from fl_dpftrl.frameworks.keras.row_predictions import RowPredictions

        load(self.model, arrays)
        rows = self.traced = self.traced or RowPredictions(self.model, self.data, self.scale)
        most = self.batch_size if rows.graph.vectorised else 1
        yield Model(partial(rows.outputs, key), most, _overhead(self.model), rows.made_up())


def _data_of(dataset: Sequence[Any]) -> Any:
    if (backend := keras.backend.backend()) != "tensorflow":
        raise ValueError(f"A silo needs Keras's TensorFlow backend, and this is {backend}.")
    if not isinstance(dataset, tuple | list) or len(dataset) != 2:
        raise ValueError(
            "dataset must be a pair (inputs, targets) of NumPy arrays. The silo draws its own "
            "rows, and in place of weights for them, gradients takes a class_weight."
        )
    data = keras.tree.map_structure(np.asarray, tuple(dataset))
    if len({x.shape[:1] for x in keras.tree.flatten(data)}) != 1 or not _first(data).ndim:
        raise ValueError("The dataset's inputs and targets must be arrays with equally many rows.")
    return data


def _overhead(model: keras.Model) -> float:
    """What a call costs, in rows. It is guessed from the layers, as the data are not public."""
    layers = layers_of(model)
    tables = {id(v) for x in layers if isinstance(x, keras.layers.Embedding) for v in x.weights}
    shapes = [v.shape for v in model.weights if id(v) not in tables]
    attends = any(isinstance(layer, keras.layers.MultiHeadAttention) for layer in layers)
    return costs.overhead(len(layers), shapes, reads_sequences=bool(tables) or attends)


def _named(model: keras.Model) -> dict[str, keras.Variable]:
    """Every weight, by its layers' names.

    Keras numbers unnamed layers by how many the process has made, which differs between the server
    and a node. Those are numbered again here, within their parent.
    """
    found: dict[int, tuple[str, keras.Variable]] = {}

    def visit(layer: keras.Layer, prefix: str) -> None:
        children = layers_of(layer, include_self=False, recursive=False)
        for child, name in zip(children, _renumbered(children), strict=True):
            visit(child, f"{prefix}{name}/")
        own = [variable for variable in layer.weights if id(variable) not in found]
        for variable, name in zip(own, _renumbered(own), strict=True):
            found[id(variable)] = (prefix + name, variable)

    visit(model, "")
    return dict(found.values())


def _renumbered(things: Sequence[Any]) -> Iterator[str]:
    seen: Counter[str] = Counter()
    for thing in things:
        stem = re.sub(r"_\d+$", "", thing.name)
        automatic = stem.replace("_", "") == type(thing).__name__.replace("_", "").lower()
        name = base = stem if automatic else thing.name
        while seen[name]:
            name = f"{base}_{seen[base]}"
            seen[base] += seen[name] > 0
        seen[name] += 1
        yield name


def _trainable(model: keras.Model) -> dict[str, keras.Variable]:
    trainable = set(map(id, model.trainable_weights))
    return {name: variable for name, variable in _named(model).items() if id(variable) in trainable}


def _numpy(variable: keras.Variable) -> NDArray[Any]:
    return np.asarray(variable.numpy(), np.float32 if variable.dtype in _NARROW else None)


def _first(data: Any) -> Any:
    return keras.tree.flatten(data)[0]


def _refuse_mixing(model: keras.Model) -> None:
    """With one row at a time it would not fail, but would compute something else."""
    for layer in layers_of(model):
        if isinstance(layer, keras.layers.BatchNormalization) and layer.trainable:
            raise ValueError(
                f"Layer {layer.name!r} (BatchNormalization) uses the statistics of its batch, "
                "which mixes records. Replace it with GroupNormalization or LayerNormalization, "
                "or set its trainable to False."
            )
        if isinstance(layer, keras.layers.SpectralNormalization) and layer.trainable:
            raise ValueError(
                f"Layer {layer.name!r} (SpectralNormalization) rescales its kernel in place, which "
                "neither travels nor lasts, so it would stop normalising. Freeze or unwrap it."
            )
    for name, variable in _trainable(model).items():
        if variable.overwrite_with_gradient:
            raise ValueError(
                f"{name!r} keeps a statistic of the batch in place of a gradient, as in float8 "
                "training. Train that layer in another type."
            )
