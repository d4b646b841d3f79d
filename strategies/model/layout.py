"""Between Flower's named arrays and the one flat vector that is clipped and noised."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from flwr.app import Array
from numpy.typing import NDArray

from fl_dpftrl.mechanisms.contract import Floats
from fl_dpftrl.strategies.model import npy
from fl_dpftrl.strategies.model.key_patterns import matching
from fl_dpftrl.strategies.model.running_statistics import statistic_keys

FLOAT_TYPES = ("float16", "float32", "float64")


class UnusableReplyError(ValueError):
    """The reply counts as a zero update. The text may quote the client."""


@dataclass(frozen=True)
class Slot:
    """One trained array, and its place in the flat vector."""

    key: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    span: slice
    nonnegative: bool

    @cached_property
    def header(self) -> bytes:
        return npy.header_for(self.dtype, self.shape)

    @cached_property
    def saved_bytes(self) -> int:
        return len(self.header) + math.prod(self.shape) * self.dtype.itemsize


class Layout:
    """Which arrays of a model are trained. Integer, boolean and frozen ones keep their value."""

    def __init__(
        self,
        model: Mapping[str, Array],
        frozen_keys: Collection[str] = (),
        nonnegative_keys: Collection[str] = (),
    ) -> None:
        self.description = describe(model)
        frozen_keys = matching("frozen_keys", frozen_keys if model else (), model.keys())
        nonnegative_keys = matching(
            "nonnegative_keys", nonnegative_keys if model else (), model.keys()
        )
        self.slots: list[Slot] = []
        self.size = 0
        for key, array in model.items():
            shape, _, dtype, _ = npy.header_of(array.data)
            if dtype.kind == "f" and key not in frozen_keys:
                span = slice(self.size, self.size + math.prod(shape))
                self.slots.append(Slot(key, shape, dtype, span, key in nonnegative_keys))
                self.size = span.stop
        if model and not self.size:
            raise ValueError("The model has no floating-point array that is not frozen.")
        # Never float16: its rounding would erase the noise.
        self.dtype = np.result_type(np.float32, *{slot.dtype for slot in self.slots})
        self.lossless = not self.rounded_spans
        self._statistics = statistic_keys(model, [s.key for s in self.slots if s.nonnegative])

    @cached_property
    def statistics(self) -> NDArray[np.intp]:
        """The places of the running means and variances in the flat vector, in order."""
        spans = [slot.span for slot in self.slots if slot.key in self._statistics]
        return np.concatenate([np.arange(0), *(np.arange(s.start, s.stop) for s in spans)])

    @cached_property
    def rounded_spans(self) -> list[slice]:
        """Where the released model does not give the weights back."""
        return [s.span for s in self.slots if s.nonnegative or s.dtype != self.dtype]

    def untrained(self, model: Mapping[str, Array]) -> dict[str, bytes]:
        trained = {slot.key for slot in self.slots}
        return {key: array.data for key, array in model.items() if key not in trained}

    def read(self, arrays: Mapping[str, Array]) -> list[Floats]:
        """View the trained arrays of a reply, flat and in the model's order, without a copy."""
        arrays = dict(arrays.items())  # Looking keys up in Flower's records is slow.
        if not arrays.keys() <= self.description.keys():
            unknown = next(key for key in arrays if key not in self.description)
            raise UnusableReplyError(f"the model has no array {unknown!r}")
        return [_view(slot, arrays.get(slot.key)) for slot in self.slots]

    def flatten(self, model: Mapping[str, Array]) -> Floats:
        return np.concatenate(self.read(model) or [np.zeros(0)], dtype=self.dtype)

    def unflatten(self, weights: Floats, model: Mapping[str, Array]) -> dict[str, Array]:
        """`model` with its trained arrays taken from `weights`, each in its own type and range."""
        arrays = dict(model)
        for slot in self.slots:
            values = weights[slot.span]
            if slot.nonnegative or slot.dtype != self.dtype:
                limits = np.finfo(slot.dtype)
                values = values.clip(limits.tiny if slot.nonnegative else limits.min, limits.max)
            arrays[slot.key] = npy.array_of(
                values.astype(slot.dtype, copy=False).reshape(slot.shape)
            )
        return arrays


def describe(model: Mapping[str, Array]) -> dict[str, str]:
    """The type and shape of each array of the server's own model."""
    description = {}
    for key, array in model.items():
        shape, _, dtype, _ = npy.header_of(array.data)
        if dtype.kind not in "iub" and dtype.name not in FLOAT_TYPES:
            raise ValueError(
                f"Array {key!r} has type {array.dtype}, which is not supported. "
                f"Cast it to one of {', '.join(FLOAT_TYPES)}."
            )
        description[key] = f"{dtype.name}{list(shape)}"
    return description


def _view(slot: Slot, array: Array | None) -> Floats:
    if array is None:
        raise UnusableReplyError(f"array {slot.key!r} is missing")
    # Only the bytes count: Flower does not check an Array's other fields against them.
    data = array.data
    if len(data) == slot.saved_bytes and data.startswith(slot.header):
        return np.frombuffer(data, slot.dtype, -1, len(slot.header))
    try:
        shape, fortran_order, dtype, offset = npy.header_of(data)
        found = f"type {dtype} and shape {shape}"
    except Exception as error:  # A hostile header raises many kinds, even when it is printed.
        raise UnusableReplyError(f"array {slot.key!r} is not in NumPy's format") from error
    if dtype.kind != "f" or dtype.itemsize > 8:
        raise UnusableReplyError(f"array {slot.key!r} has {found}, and says {array.dtype}")
    if shape != slot.shape:
        raise UnusableReplyError(f"array {slot.key!r} has {found}, not {slot.shape}")
    if len(data) - offset != (slot.span.stop - slot.span.start) * dtype.itemsize:
        raise UnusableReplyError(f"array {slot.key!r} has the wrong number of bytes")
    # By name: a header can attach fields to a float type, which Numba then takes for a record.
    values = np.frombuffer(data, dtype.str, offset=offset)
    if not dtype.isnative:
        values = values.astype(dtype.newbyteorder())
    return values.reshape(slot.shape, order="F").ravel() if fortran_order else values
