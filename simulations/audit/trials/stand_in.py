"""The stand-in model that an audit trains, and random directions in it."""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
from flwr.app import Array, ArrayRecord, Message
from numpy.typing import NDArray
from scipy import fft

from fl_dpftrl.strategies.model.npy import array_of

Values: TypeAlias = NDArray[np.float64]

SMALLEST_ARRAY = 256


class StandInModel:
    """Float32 arrays of `size` zeros each. The `trained` ones, end to end, are its coordinates."""

    def __init__(self, names: Sequence[str], trained: Sequence[str], size: int) -> None:
        self.names, self.trained, self.size = tuple(names), tuple(trained), size
        self.width = len(self.trained) * size
        shapes = [(size // 8, 8), (size,)]
        self._zeros = {
            name: Array(np.zeros(shapes[place % 2], np.float32)) for place, name in enumerate(names)
        }

    def zeros(self) -> ArrayRecord:
        return ArrayRecord(self._zeros)

    def record(self, values: NDArray[np.float32]) -> ArrayRecord:
        arrays = dict(self._zeros)
        for name, piece in zip(self.trained, values.reshape(-1, self.size), strict=True):
            arrays[name] = array_of(piece.reshape(arrays[name].shape))
        return ArrayRecord(arrays)

    def read(self, record: ArrayRecord) -> Values:
        pieces = [record[name].numpy().reshape(self.size) for name in self.trained]
        return np.concatenate(pieces, dtype=np.float64)

    def sent_in(self, message: Message) -> Values:
        return self.read(next(iter(message.content.array_records.values())))


class Directions:
    """A random orthonormal basis, each of whose directions is spread over all coordinates.

    It is the cosine basis in a random order, with a random sign on each coordinate.
    """

    def __init__(self, width: int, rng: np.random.Generator) -> None:
        self._signs = rng.choice([-1.0, 1.0], width)
        self._order = rng.permutation(width)

    def first(self, count: int) -> Values:
        """The first `count` directions, one a row."""
        chosen = np.zeros((count, len(self._order)))
        chosen[np.arange(count), self._order[:count]] = 1
        return np.asarray(fft.idct(chosen, norm="ortho") * self._signs)

    def project(self, rows: Values) -> Values:
        """Each row's component along each direction."""
        return np.asarray(fft.dct(rows * self._signs, norm="ortho")[:, self._order])
