"""Finds a folder's last commit. This takes no lock, so a writer may be at work meanwhile."""

import json
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TypeVar

from fl_dpftrl.files import durable
from fl_dpftrl.files.checked import digest_of
from fl_dpftrl.strategies.storage.commit import (
    ARRAY_FILE,
    FORMAT,
    FORMAT_1_COMMIT,
    HEADER,
    ROUNDS,
    RUN,
    Commit,
    DamagedFolderError,
    damaged,
    is_state_file,
    unsealed,
)
from fl_dpftrl.strategies.storage.format_1 import open_format_1

T = TypeVar("T")


def read_commit(path: Path, use: Callable[[Commit], T]) -> T | None:
    """What `use` makes of the last commit, or None if no run has begun here.

    A writer deletes the files of one commit once it has made the next. `use` then gets that one.
    """
    while True:
        run, header = seen = standing(path)
        try:
            if run is None:
                _refuse_a_lost_run(path, header)
                return None
            with _open(path, run, header) as commit:
                commit.check(RUN, digest_of(run))
                durable.sync_folder(path)  # A writer may have died before it did this.
                return use(commit)
        except (DamagedFolderError, FileNotFoundError) as error:
            if seen != standing(path):
                continue
            if isinstance(error, FileNotFoundError):
                raise damaged(Path(error.filename), "is missing") from None
            raise


def standing(path: Path) -> tuple[bytes | None, bytes | None]:
    """What changes with every commit, and with nothing else."""
    return _contents(path / RUN), _contents(path / HEADER)


def _open(path: Path, run_text: bytes, header: bytes | None) -> AbstractContextManager[Commit]:
    try:
        run = json.loads(run_text)
        newer = run["format"] > FORMAT
    except (ValueError, KeyError, TypeError) as error:
        raise damaged(path / RUN) from error
    if newer:
        raise ValueError(
            f"{path / RUN} has format {run['format']}, which is newer than this version reads "
            f"({FORMAT}). Upgrade fl-dpftrl."
        )
    if run["format"] == 1:
        return open_format_1(path, run)
    if header is None:
        raise damaged(path / HEADER, "is missing")
    return nullcontext(Commit(path, run, unsealed(header, path / HEADER)))


def _refuse_a_lost_run(path: Path, header: bytes | None) -> None:
    """A new folder gets an empty rounds.jsonl first, then round 0, and run.json last.

    So without run.json, anything else shows that a run was here.
    """
    names = {file.name for file in path.glob("*") if is_state_file(file.name)}
    if not names:
        return
    rounds = [int(match["round"]) for match in map(ARRAY_FILE.fullmatch, names) if match]
    if header is not None:
        rounds.append(unsealed(header, path / HEADER)["round"])
    if FORMAT_1_COMMIT in names:
        with open_format_1(path, {}) as commit:
            rounds.append(commit.header["round"])
    if any(rounds) or ROUNDS not in names or (path / ROUNDS).stat().st_size:
        raise damaged(path / RUN, "is missing")


def _contents(file: Path) -> bytes | None:
    try:
        return durable.patiently(file.read_bytes)
    except (FileNotFoundError, NotADirectoryError):
        return None
