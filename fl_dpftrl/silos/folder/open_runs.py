"""What a silo keeps of a run between two messages. Replacing state.json is the commit.

It holds sums without noise, and says which rounds are answered. An older copy would let a round be
answered twice, so it must never be backed up.
"""

import secrets
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from numpy.typing import NDArray

from fl_dpftrl.files import checked, durable
from fl_dpftrl.silos.folder.book import Book

_FOLDER, _STATE, _PLAN = "open-runs", "state.json", "plan.json"
# Backup programs skip a folder that has this tag. See the Cache Directory Tagging Specification.
_TAG = "CACHEDIR.TAG", "Signature: 8a477f597d28d172789f06886806bc55\n"
_MOST_UNCHARGED = 8


class OpenRun:
    """Only for the holder of the folder's lock."""

    def __init__(self, path: Path, state: dict[str, Any]) -> None:
        self._path, self.state = path, state

    @classmethod
    def find(cls, book: Book, run: str) -> Self | None:
        path = book.path / _FOLDER / run
        if not (path / _STATE).is_file():
            return None
        if (state := checked.unsealed((path / _STATE).read_bytes())) is None:
            raise ValueError("its state of this run is damaged.")
        return cls(path, state)

    @classmethod
    def create(cls, book: Book, run: str, plan: bytes, facts: Mapping[str, Any]) -> Self:
        """The run gets a nonce. Offers that were never charged make way for it."""
        root = book.path / _FOLDER
        root.mkdir(0o700, exist_ok=True)
        (root / _TAG[0]).write_text(_TAG[1])
        offered = [each for each in root.iterdir() if each.is_dir() and each.name not in book.runs]
        for old in sorted(offered, key=lambda each: each.stat().st_mtime)[:-_MOST_UNCHARGED]:
            shutil.rmtree(old)
        (root / run).mkdir(0o700, exist_ok=True)
        with durable.replacing(root / run / _PLAN) as file:
            file.write(plan)
        for folder in (root, book.path):
            durable.sync_folder(folder)
        opened = cls(root / run, {"files": {}, "commits": 0})
        opened.commit({**facts, "nonce": secrets.token_hex(16)})
        return opened

    def plan(self) -> bytes:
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
        self._sweep()

    def _sweep(self) -> None:
        used = {file for file, _ in self.state["files"].values()}
        for file in self._path.glob("*.arrays"):
            if file.name not in used:
                file.unlink()


def close(book: Book, run: str, by: str) -> None:
    """The book first, so that a kill leaves a run that is closed and not one that is lost."""
    if run in book.runs:
        book.close(run, by)
    if (path := book.path / _FOLDER / run).exists():
        shutil.rmtree(path)
