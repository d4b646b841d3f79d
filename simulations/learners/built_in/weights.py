"""A model's weights are one flat vector here, and travel as arrays in their own shapes.

A run that chooses its settings tells from those shapes what kind of model it has.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np
from flwr.app import ArrayRecord
from numpy.typing import NDArray

from fl_dpftrl.strategies.model.npy import array_of

Weights: TypeAlias = NDArray[np.float32]
Shapes: TypeAlias = Sequence[tuple[int, ...]]


def split(vectors: Weights, shapes: Shapes) -> dict[str, Weights]:
    """Along the last axis."""
    pieces = np.split(
        vectors, np.cumsum([math.prod(shape) for shape in shapes[:-1]], dtype=int), -1
    )
    return {
        str(place): piece.reshape((*vectors.shape[:-1], *shape))
        for place, (piece, shape) in enumerate(zip(pieces, shapes, strict=True))
    }


def joined(arrays: Iterable[tuple[str, NDArray[Any]]]) -> Weights:
    ordered = sorted(arrays, key=lambda pair: int(pair[0]))
    return np.concatenate([array.ravel() for _, array in ordered], dtype=np.float32)


def as_record(weights: Weights, shapes: Shapes = ((-1,),)) -> ArrayRecord:
    record = ArrayRecord()
    for key, array in split(np.asarray(weights, np.float32), shapes).items():
        record[key] = array_of(array)
    return record


def weights_of(record: ArrayRecord) -> Weights:
    return joined((key, array.numpy()) for key, array in record.items())
