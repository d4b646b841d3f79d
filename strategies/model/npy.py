"""The bytes of a Flower `Array`, which are NumPy's NPY format, without needless copies."""

import io
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from flwr.app import Array
from numpy.typing import NDArray

STYPE = "numpy.ndarray"


class Header(NamedTuple):
    shape: tuple[int, ...]
    fortran_order: bool
    dtype: np.dtype[Any]
    length: int


def array_of(values: NDArray[Any]) -> Array:
    """The same as `Array(values)` in C order, with one copy where that makes two."""
    data = header_for(values.dtype, values.shape) + np.ascontiguousarray(values).data
    return Array(_name(values.dtype), values.shape, STYPE, data)


@lru_cache(maxsize=4096)
def header_for(dtype: np.dtype[Any], shape: tuple[int, ...]) -> bytes:
    """What `np.save` writes before the values of such an array."""
    file = io.BytesIO()
    fields = {"descr": dtype.str, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file, fields)
    return file.getvalue()


def header_of(data: bytes) -> Header:
    return _parse(data[: 10 + int.from_bytes(data[8:10], "little")])


@lru_cache(maxsize=512)
def _parse(header: bytes) -> Header:
    file = io.BytesIO(header)
    np.lib.format.read_magic(file)
    return Header(*np.lib.format.read_array_header_1_0(file), len(header))


_name = lru_cache(maxsize=64)(str)  # Printing a type takes longer than copying a small array.
