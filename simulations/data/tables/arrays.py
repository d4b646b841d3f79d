"""NumPy arrays as columns: NPZ files, and Arrow's lists."""

import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fl_dpftrl.simulations.data import limits
from fl_dpftrl.simulations.data.source import DataSource
from fl_dpftrl.simulations.data.tables.table import RawTable, first, quoted


def read_npz(path: Path, source: DataSource) -> RawTable:
    """Each array is a column. Pairs such as x_train and x_test make one column, x."""
    name, training = source.data, None
    limits.check_archive(name, path, limits.UNPACKED_BYTES)
    with zipfile.ZipFile(path) as archive:
        arrays = {m.removesuffix(".npy"): _read(archive, m, name) for m in archive.namelist()}
    stems = list(dict.fromkeys(title.rpartition("_")[0] for title in arrays))
    if stems and set(arrays) == {f"{s}_{split}" for s in stems for split in ("train", "test")}:
        training = _common_length(name, {f"{s}_train": arrays[f"{s}_train"] for s in stems})
        arrays = {s: _joined(name, s, arrays[f"{s}_train"], arrays[f"{s}_test"]) for s in stems}
    limits.check(name, rows := _common_length(name, arrays), "rows", limits.ROWS)
    columns = {title: _column(array) for title, array in arrays.items()}
    return RawTable(name, columns, np.arange(rows) + 1, training)


def _read(archive: zipfile.ZipFile, member: str, name: str) -> NDArray[Any]:
    place = f"{name}: the array {quoted(member.removesuffix('.npy'))}"
    try:
        with archive.open(member) as file:
            array = np.lib.format.read_array(file, allow_pickle=False)
    except (ValueError, MemoryError) as error:
        raise ValueError(
            f"{place} cannot be read ({error}). Save numbers or strings, not Python objects: "
            "array.astype(str) makes strings."
        ) from None
    if array.ndim == 0 or array.size == 0 or array.dtype.kind not in "biufUSM":
        raise ValueError(
            f"{place} must hold numbers or strings for each example, and has the type "
            f"{array.dtype} and the shape {array.shape}."
        )
    return array.astype(
        str if array.dtype.kind == "M" else array.dtype.newbyteorder("="), copy=False
    )


def _common_length(name: str, arrays: dict[str, NDArray[Any]]) -> int:
    lengths = {len(array): title for title, array in arrays.items()}
    if len(lengths) > 1:
        found = ", ".join(f"{quoted(title)} has {length:,}" for length, title in lengths.items())
        raise ValueError(f"{name}: every array needs one row for each example, but {found}.")
    return next(iter(lengths), 0)


def _joined(name: str, stem: str, train: NDArray[Any], test: NDArray[Any]) -> NDArray[Any]:
    if train.shape[1:] != test.shape[1:] or train.dtype.kind != test.dtype.kind:
        raise ValueError(
            f"{name}: the training and test parts of {quoted(stem)} differ in type or shape: "
            f"{train.dtype} {train.shape} and {test.dtype} {test.shape}."
        )
    return np.concatenate([train, test])


def _column(array: NDArray[Any]) -> Any:
    if array.size > len(array):
        return array
    values = array.ravel().astype(np.float64) if array.dtype == np.longdouble else array.ravel()
    return pa.array(values.tolist() if values.dtype.kind in "US" else values)


def as_numbers(table: RawTable, name: str) -> NDArray[Any] | None:
    """A column whose type is numbers, or equally long lists of them, with the shape (n, ...)."""
    values, shape = table.columns[name], [len(table)]
    if not isinstance(values, np.ndarray):
        while hasattr(values.type, "value_field"):
            lengths = np.asarray(pc.list_value_length(values).fill_null(0))
            if (index := first((lengths != lengths[0]) | (lengths == 0))) is not None:
                problem = "this list is empty, or differs in length from the first."
                raise table.error(index * len(table) // len(lengths), name, problem)
            values, shape = values.flatten(), [*shape, int(lengths[0])]
        if pa.types.is_decimal(values.type):
            values = values.cast(pa.float64())
        elif pa.types.is_duration(values.type):
            values = pa.array(np.asarray(values) / np.timedelta64(1, "D"))
        if len(shape) == 1 and not (
            pa.types.is_integer(values.type) or pa.types.is_floating(values.type)
        ):
            return None
        values = np.asarray(values).reshape(shape if len(shape) > 1 else (-1, 1))
    if values.dtype.kind not in "biuf":
        raise ValueError(
            f"{table.name}: {quoted(name)} has several values a row, so they must be numbers."
        )
    return np.asarray(values)
