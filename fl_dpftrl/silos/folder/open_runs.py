"""What a silo keeps of a run between two messages. Replacing state.json is the commit.

It holds sums without noise, and says which rounds are answered. An older copy would let a round be
answered twice, so it must never be backed up. A mark outside it shows such a copy, unless the whole
folder was replaced.
"""

import secrets
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from numpy.typing import NDArray

from fl_dpftrl.files import checked, durable
from fl_dpftrl.silos.folder.book import Book

_FOLDER, _STATE, _PLAN, _MARKS = "open-runs", "state.json", "plan.json", "marks"
# Backup programs skip a folder that has this tag. See the Cache Directory Tagging Specification.
_TAG = "CACHEDIR.TAG", "Signature: 8a477f597d28d172789f06886806bc55\n"
_MOST_UNCHARGED = 8


class OpenRun:
    """Only for the holder of the folder's lock."""

    def __init__(self, book: Book, run: str, state: dict[str, Any]) -> None:
        self._book, self._run, self._path, self.state = book, run, book.path / _FOLDER / run, state

    @classmethod
    def find(cls, book: Book, run: str) -> Self | None:
        path = book.path / _FOLDER / run
        marked = max(_marks(book, run), default=0)  # Read first, since `status` holds no lock.
        if not (path / _STATE).is_file():
            return None
        if (state := checked.unsealed((path / _STATE).read_bytes())) is None:
            raise ValueError("its state of this run is damaged.")
        charge = book.runs.get(run)
        if state["commits"] < marked or (charge and charge.get("nonce") != state["nonce"]):
            raise ValueError("its state of this run is an older copy.")
        if not charge and (state["round"] or state["question"]):
            raise ValueError("its book is older than its state of this run.")
        return cls(book, run, state)

    @classmethod
    def create(cls, book: Book, run: str, plan: bytes, facts: Mapping[str, Any]) -> Self:
        """The run gets a nonce. Offers that were never charged make way for it."""
        root = book.path / _FOLDER
        root.mkdir(0o700, exist_ok=True)
        with durable.replacing(root / _TAG[0]) as file:
            file.write(_TAG[1].encode())
        offered = [each for each in root.iterdir() if each.is_dir() and each.name not in book.runs]
        for old in sorted(offered, key=lambda each: each.stat().st_mtime)[:-_MOST_UNCHARGED]:
            shutil.rmtree(old)
        (root / run).mkdir(0o700, exist_ok=True)
        with durable.replacing(root / run / _PLAN) as file:
            file.write(plan)
        for folder in (root, book.path):
            durable.sync_folder(folder)
        opened = cls(book, run, {"files": {}, "commits": 0})
        opened.commit({**facts, "nonce": secrets.token_hex(16)})
        return opened

    def plan(self) -> bytes:
        if not (self._path / _PLAN).is_file():
            raise ValueError("its state of this run is damaged.")
        return (self._path / _PLAN).read_bytes()

    def read(self, name: str) -> NDArray[Any] | None:
        if name not in self.state["files"]:
            return None
        file, digest = self.state["files"][name]
        arrays = (
            checked.read_arrays(self._path / file, digest) if (self._path / file).exists() else None
        )
        if arrays is None:
            raise ValueError("its state of this run is damaged.")
        return arrays[0]

    def commit(
        self, entries: Mapping[str, Any], arrays: Mapping[str, NDArray[Any] | None] | None = None
    ) -> None:
        """Each array takes the place of the one of its name, and None deletes that."""
        state = {**self.state, **entries, "commits": self.state["commits"] + 1}
        files = state["files"] = dict(state["files"])
        try:
            for name, values in (arrays or {}).items():
                files.pop(name, None)
                if values is not None:
                    file = f"{name}.{state['commits']}.arrays"
                    files[name] = [file, checked.write_arrays(self._path / file, [values])]
            durable.sync_folder(self._path)
        except BaseException:
            self._sweep()  # Gives a full disk its room back.
            raise
        with durable.replacing(self._path / _STATE) as written:
            written.write(checked.sealed(state))
        self.state = state
        self.confirm()

    def confirm(self) -> None:
        """Finish a commit. A kill may have come before it was on the disk, or had its mark."""
        durable.sync_folder(self._path)
        self._sweep()
        if self._run in self._book.runs:
            (folder := self._book.path / _MARKS).mkdir(0o700, exist_ok=True)
            (folder / f"{self._run}.{self.state['commits']}").touch(0o600)
            for number, mark in _marks(self._book, self._run).items():
                if number < self.state["commits"]:
                    mark.unlink()

    def _sweep(self) -> None:
        used = {file for file, _ in self.state["files"].values()}
        for file in self._path.glob("*.arrays"):
            if file.name not in used:
                file.unlink()


def exists(book: Book, run: str) -> bool:
    return any(state.parent.name == run for state in (book.path / _FOLDER).glob(f"*/{_STATE}"))


def _marks(book: Book, run: str) -> dict[int, Path]:
    """A mark's number is in its name, so that restoring a backup over it leaves it standing."""
    found = (book.path / _MARKS).glob(f"{run}.*")
    return {int(mark.suffix[1:]): mark for mark in found if mark.suffix[1:].isdecimal()}


def close(book: Book, run: str, by: str) -> None:
    """The book first, so that a kill leaves a run that is closed and not one that is lost."""
    if run in book.runs:
        book.close(run, by)
    if (path := book.path / _FOLDER / run).exists():
        shutil.rmtree(path)
