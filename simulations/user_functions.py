"""Finds and calls a user's code, which may raise anything, say anything, or end the process."""

import importlib
import logging
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

_LONGEST_TEXT = 500


class BrokenAppError(ValueError):
    """No run of the study can finish. A command ends with status 1, as when every run failed."""


class UnfitAppError(ValueError):
    """A study refuses what the user's code asks of it, in words that need no others."""


def load_function(reference: str, option_name: str) -> Callable[..., Any]:
    """Import the callable that `reference` names. The working directory is importable."""
    module_name, _, function_name = reference.partition(":")
    if not all(part.isidentifier() for part in [*module_name.split("."), function_name]):
        raise ValueError(
            f"{option_name} must have the form package.module:function, and is {reference!r}."
        )
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    importlib.invalidate_caches()
    with blamed_on(f"{option_name}: importing {module_name}"):
        module = importlib.import_module(module_name)
    function: Callable[..., Any] | None = getattr(module, function_name, None)
    if not callable(function):
        raise ValueError(f"{option_name}: {module_name} has no function {function_name}.")
    return function


@contextmanager
def blamed_on(name: str) -> Iterator[None]:
    """Turn whatever the block raises into an error that names it."""
    try:
        yield
    except UnfitAppError:
        raise
    except SystemExit as error:
        raise BrokenAppError(f"{name} raised {described(error)}") from error
    except Exception as error:
        raise ValueError(f"{name} raised {described(error)}") from error


def described(error: BaseException) -> str:
    return harmless(f"{type(error).__name__}: {error}")


def harmless(text: str) -> str:
    """One short line with no control character, so that it cannot drive a terminal."""
    if len(text) > _LONGEST_TEXT:  # A traceback's cause is at its end.
        text = f"{text[: _LONGEST_TEXT // 2]} ... {text[-_LONGEST_TEXT // 2 :]}"
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in " ".join(text.split()))


@contextmanager
def without_flowers_log() -> Iterator[None]:
    logger = logging.getLogger("flwr")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        logger.setLevel(level)
