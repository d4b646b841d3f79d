"""One writer to a folder, and a note that tells `status` who it is."""

import json
import logging
import os
import socket
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from fl_dpftrl.files import durable

log = logging.getLogger("flwr.dpftrl")

# A ServerApp lives on for about 11 s after its SuperLink has gone.
WAIT_SECONDS = 20.0
# The holder also locks a second file. `status` tries only that, so it never stands in a run's way.
LOCK_FILES = _LOCK, _NOTE_LOCK, _NOTE = "lock", "holder.lock", "holder.json"


class FolderLock:
    """Makes the folder, and holds it until `release`, or until this object is deleted."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._made = [folder for folder in (path, *path.parents) if not folder.exists()]
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._lock, self._note_lock = _file_lock(path / _LOCK), _file_lock(path / _NOTE_LOCK)
        self._note: dict[str, Any] | None = None
        if _acquire(self._lock, 0):
            return
        holder = read_holder(path)
        who = f"process {holder['pid']} on {holder['host']}" if holder else "unknown"
        in_use = f"The state folder {path} is in use by another process or strategy ({who})."
        log.warning("%s Waiting up to %g s for it to end.", in_use, WAIT_SECONDS)
        if not _acquire(self._lock, WAIT_SECONDS):
            raise RuntimeError(f"{in_use} Stop that one first.")

    def announce(self, waiting: str | None = None) -> None:
        """Only `status` reads the note, so the run goes on without it."""
        note = {"pid": os.getpid(), "host": socket.gethostname(), "waiting": waiting}
        if note != self._note:
            self._note = note
            with suppress(OSError):
                with durable.replacing(self._path / _NOTE) as file:
                    file.write(json.dumps(note).encode())
                if not self._note_lock.is_locked:
                    _acquire(self._note_lock, 1)

    def release(self, *, remove_folder: bool = False) -> None:
        self._note_lock.release()
        with suppress(OSError):
            if self._note:
                (self._path / _NOTE).unlink()
                (self._path / _NOTE_LOCK).unlink()
        if remove_folder:
            with suppress(OSError):
                (self._path / _LOCK).unlink()  # Whoever waits for it notices, and makes another.
                for folder in self._made:
                    folder.rmdir()
        self._lock.release()


def read_holder(path: Path) -> dict[str, Any] | None:
    """The note of the process that holds the folder. One that was killed leaves its note behind."""
    if not (path / _NOTE).exists():
        return None
    probe = _file_lock(path / _NOTE_LOCK)
    try:
        if _acquire(probe, 0.1):  # Long enough for another `status` to let go.
            probe.release()
            return None
        return dict(json.loads(durable.patiently((path / _NOTE).read_bytes)))
    except OSError:  # The holder has just left, or this is a copy that cannot be written to.
        return None


def _file_lock(path: Path) -> FileLock:
    return FileLock(path, mode=0o600, thread_local=False)


def _acquire(lock: FileLock, seconds: float) -> bool:
    try:
        lock.acquire(timeout=seconds, poll_interval=0.02)
    except Timeout:
        return False
    return True
