"""A Keras model's trainable weights as Flower's arrays, and its gradients for a silo."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import keras
import numpy as np
from flwr.app import ArrayRecord
from numpy.typing import NDArray

from fl_dpftrl import checks
from fl_dpftrl.frameworks import costs, weights
from fl_dpftrl.frameworks.keras.private import layers_of
from fl_dpftrl.silos.computing.sources import CHUNK_ROWS, Adapter, Arrays, Source, chunk_rows

if TYPE_CHECKING:
    from fl_dpftrl.frameworks.keras.rows import RowGradients

__all__ = ["arrays", "gradients", "load"]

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
    model: keras.Model, loss: Any, dataset: Sequence[Any], *, batch_size: int = CHUNK_ROWS
) -> Adapter:
    """Each row's gradient, for `fl_dpftrl.silos.answer`, which also loads the model.

    The model and the loss see every row as a batch of one, so no layer can mix records.
    It needs Keras's TensorFlow backend.

    Parameters
    ----------
    model : keras.Model
        It runs with `training=True`, and its own penalties are added to the loss.
        BatchNormalization must have `trainable=False`.
    loss : callable or str
        `loss(targets, outputs)`, or its name, as in `model.compile`.
    dataset : tuple
        `(inputs, targets)` as NumPy arrays, or lists or dicts of them, as in `model.fit`.
    batch_size : int
        The most rows that run at once. It limits the memory needed.
    """
    if (backend := keras.backend.backend()) != "tensorflow":
        raise ValueError(f"gradients needs Keras's TensorFlow backend, and this is {backend}.")
    if not isinstance(dataset, tuple | list) or len(dataset) != 2:
        raise ValueError("dataset must be a pair (inputs, targets) of NumPy arrays.")
    data = keras.tree.map_structure(np.asarray, tuple(dataset))
    if len({x.shape[:1] for x in keras.tree.flatten(data)}) != 1 or not _first(data).ndim:
        raise ValueError("The dataset's inputs and targets must be arrays with equally many rows.")
    _refuse_mixing(model)
    return _Gradients(model, keras.losses.get(loss), data, checks.whole("batch_size", batch_size))


class _Gradients(Adapter):
    def __init__(
        self, model: keras.Model, loss: Callable[[Any, Any], Any], data: Any, batch_size: int
    ) -> None:
        self._model, self._loss, self._data, self._batch_size = model, loss, data, batch_size
        self._traced: dict[tuple[str, ...], RowGradients] = {}

    def __len__(self) -> int:
        return len(_first(self._data))

    @contextmanager
    def open(self, arrays: Arrays, keys: Sequence[str], key: bytes) -> Iterator[Source]:
        from fl_dpftrl.frameworks.keras.rows import RowGradients

        _refuse_mixing(self._model)
        load(self._model, arrays)
        if (keys := tuple(keys)) not in self._traced:
            named = _named(self._model)
            trained = {name: named[name] for name in keys}
            self._traced[keys] = RowGradients(self._model, self._loss, self._data, trained)
        rows = self._traced[keys]
        most = chunk_rows(rows.built_values, self._batch_size) if rows.vectorised else 1
        yield Source(partial(rows.forms, key), most, _overhead(self._model))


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
    for name, variable in _trainable(model).items():
        if variable.overwrite_with_gradient:
            raise ValueError(
                f"{name!r} keeps a statistic of the batch in place of a gradient, as in float8 "
                "training. Train that layer in another type."
            )
