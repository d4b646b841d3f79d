"""Files that show it when they have been damaged."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fl_dpftrl.files import durable


def digest_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def sealed(header: dict[str, Any]) -> bytes:
    """JSON that holds its own digest."""
    return json.dumps({"sha256": digest_of(json.dumps(header).encode()), "header": header}).encode()


def unsealed(data: bytes) -> dict[str, Any] | None:
    """None if the data is not as `sealed` made it."""
    try:
        header: dict[str, Any] = json.loads(data)["header"]
    except (ValueError, KeyError, TypeError):
        return None
    return header if sealed(header) == data else None


def write_arrays(path: Path, arrays: Iterable[NDArray[Any]]) -> str:
    """One after another, in NumPy's format. Returns the file's digest."""
    digest = hashlib.sha256()
    with durable.writing(path) as file:

        def write(data: bytes) -> None:
            digest.update(data)
            file.write(data)

        for array in arrays:
            # Given a real file, NumPy writes around Python, and can miss that the disk is full.
            np.save(SimpleNamespace(write=write), array, allow_pickle=False)
    return digest.hexdigest()


def read_arrays(path: Path, digest: str) -> list[NDArray[Any]] | None:
    """None if the file has another digest."""
    with open(path, "rb") as file:
        if hashlib.file_digest(file, "sha256").hexdigest() != digest:
            return None
        file.seek(0)
        arrays = []
        while file.peek(1):
            arrays.append(np.lib.format.read_array(file, allow_pickle=False))
        return arrays
