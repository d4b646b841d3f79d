"""Writes that survive a loss of power, on Linux, macOS and Windows."""

import errno
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from io import BufferedRandom
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")

PARTIAL = ".partial"
_PATIENCE_SECONDS = 3


@contextmanager
def writing(path: Path, mode: int = 0o600) -> Iterator[BufferedRandom]:
    """A new file, whose contents are on the disk afterwards. Its name needs `sync_folder`."""
    with open(path, "w+b", opener=lambda name, flags: os.open(name, flags, mode)) as file:
        yield file
        flush(file)


@contextmanager
def replacing(path: Path, mode: int = 0o600) -> Iterator[BufferedRandom]:
    """Whenever this is cut off, `path` is either the old file or the whole new one."""
    # One fixed name, so that the next write overwrites the secrets of one that was killed.
    partial = path.with_name(path.name + PARTIAL)
    try:
        with writing(partial, mode) as file:
            yield file
        patiently(lambda: partial.replace(path))
    finally:
        partial.unlink(missing_ok=True)
    sync_folder(path.parent)


@contextmanager
def exclusively(folder: Path) -> Iterator[None]:
    """Lock the folder itself, which unlike a lock's file cannot be deleted by mistake.

    Windows deletes no file that is locked. A network share may refuse to lock a folder.
    """
    if sys.platform == "win32":
        yield
        return
    import fcntl

    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def patiently(action: Callable[[], T]) -> T:
    """Windows refuses to replace a file while it is read, and to read one while it is replaced."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while time.monotonic() < deadline:
        with suppress(PermissionError):
            return action()
        time.sleep(0.01)
    return action()


def flush(file: BufferedRandom) -> None:
    file.flush()
    _sync(file.fileno())


def sync_folder(path: Path) -> None:
    if os.name == "posix":  # Windows cannot open a folder.
        descriptor = os.open(path, os.O_RDONLY)
        try:
            _sync(descriptor)
        finally:
            os.close(descriptor)


def _sync(descriptor: int) -> None:
    os.fsync(descriptor)
    if sys.platform == "darwin":  # Its fsync leaves the data in the drive's cache.
        import fcntl

        try:
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
        except OSError as error:
            if error.errno not in (errno.ENOTSUP, errno.EINVAL, errno.ENOTTY):  # Network shares.
                raise
