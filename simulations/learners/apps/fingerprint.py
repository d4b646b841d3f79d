"""Tells whether an app is still the one that made a saved run. Its data files cannot be seen."""

import contextlib
import functools
import hashlib
import inspect
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

import numpy as np
from flwr.app import ArrayRecord

from fl_dpftrl.simulations.learners.apps.app import App


def fingerprint(app: App) -> str:
    """A hash of the app's arguments, its functions, the values that they use and their source."""
    client = app.client_app
    parts = [app.nodes, sorted(app.run_config.items()), sorted(app.train_config.items())]
    digest = hashlib.sha256(repr(parts).encode())
    seen: set[int] = set()
    functions = (client._call, *client._registered_funcs.values(), app.evaluate_fn)
    for value in (*functions, app.initial_arrays):
        for piece in _pieces(value, seen):
            digest.update(piece)
    return digest.hexdigest()


def _pieces(value: Any, seen: set[int]) -> Iterator[bytes]:
    """Lists, dicts and other objects are passed over: apps use them as caches and counters."""
    if isinstance(value, bool | int | float | str | Path):
        yield repr(value).encode()
    elif isinstance(value, np.ndarray):
        yield b"" if value.dtype.hasobject else value.tobytes()
    elif isinstance(value, ArrayRecord):
        yield from (key.encode() + array.data for key, array in value.items())
    elif isinstance(value, tuple):
        for each in value:
            yield from _pieces(each, seen)
    elif isinstance(value, functools.partial):
        yield from _pieces((value.func, value.args, *value.keywords.items()), seen)
    elif id(value) not in seen and (callable(value) or isinstance(value, ModuleType)):
        seen.add(id(value))
        yield from _code_pieces(inspect.unwrap(getattr(value, "__func__", value)), seen)


def _code_pieces(value: Any, seen: set[int]) -> Iterator[bytes]:
    module = inspect.getmodule(value)
    name, file = getattr(module, "__name__", "__main__"), getattr(module, "__file__", None)
    installed = name.partition(".")[0] in {*sys.stdlib_module_names, "fl_dpftrl"}
    installed = installed or "site-packages" in Path(file or "").parts
    # The script that starts a study changes with every seed that is added to it.
    if file and not installed and name != "__main__":
        yield Path(file).read_bytes()
    if inspect.isclass(value) and not installed:
        yield from _pieces(tuple(filter(inspect.isfunction, vars(value).values())), seen)
    if inspect.isfunction(value):
        # An installed function may be a mod or a wrapper, with the user's own in its closure.
        for cell in value.__closure__ or ():
            with contextlib.suppress(ValueError):  # The cell is empty.
                held = cell.cell_contents
                if not installed or inspect.isfunction(held):
                    yield from _pieces(held, seen)
        if not installed:
            used = tuple(value.__globals__.get(name) for name in _names(value.__code__))
            yield from _pieces((value.__defaults__, used), seen)
            try:
                yield inspect.getsource(value).encode()
            except OSError:  # Its module generated it, or it was typed in and may have changed.
                yield b"" if file else os.urandom(16)


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names(inner)
