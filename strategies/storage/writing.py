"""Makes a folder's commits, in an order that a kill at any moment leaves whole."""

import json
import logging
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from fl_dpftrl.files import durable
from fl_dpftrl.files.checked import digest_of, sealed, write_arrays
from fl_dpftrl.plans import plan_file
from fl_dpftrl.plans.plan import Plan
from fl_dpftrl.strategies.storage.commit import (
    FORMAT,
    FORMAT_1_COMMIT,
    FORMER_RUN,
    HEADER,
    PLAN,
    ROUNDS,
    RUN,
    Document,
    chained,
    is_state_file,
)
from fl_dpftrl.strategies.storage.reading import standing

log = logging.getLogger("flwr.dpftrl")


class CommitWriter:
    """Goes on from `header`, for the holder of the lock. After an error, read the folder again.

    Until run.json names a format above 1, no reader looks at commit.json. So a new folder and one
    of an older format take the same step: a whole commit, and then run.json.

    Someone may delete the lock's file, and start a second writer. So each change first checks that
    the folder still stands as it did when it was read.
    """

    def __init__(self, path: Path) -> None:
        self._path, self._standing = path, standing(path)
        self.run: Document = {}
        self.header: Document = {}

    def create(self, run: Document, plan: Plan) -> None:
        plan_text = plan_file.dumps(plan)
        durable.sync_folder(self._path.parent)
        with self._unmoved():
            _replace(self._path / ROUNDS, b"")
            _replace(self._path / PLAN, plan_text)
        digests = {PLAN: digest_of(plan_text), ROUNDS: ""}
        self.run, self.header = run, {"digests": digests, "rounds_bytes": 0, "files": {}}

    @property
    def has_header(self) -> bool:
        return bool(self.run.get("format", 0) > 1)

    def commit(
        self,
        entries: Document,
        new: Mapping[str, Iterable[NDArray[Any]]],
        kept: Collection[str],
        record: Document | None = None,
    ) -> None:
        """Update the header with `entries`, and add `record` to the list of rounds.

        The commit's files of arrays are the `new` ones, and those of the last that are `kept`.
        """
        header = self.header | entries
        header["digests"] = dict(header["digests"])
        header["files"] = {name: self.header["files"][name] for name in kept}
        run = self.run | {"format": FORMAT}
        run_text = (
            json.dumps(run, indent=2, ensure_ascii=False).encode() if run != self.run else b""
        )
        if run_text:
            former = self._standing[0]
            header["digests"] |= {
                RUN: digest_of(run_text),
                FORMER_RUN: former and digest_of(former),
            }
        with self._unmoved():
            try:
                for name, arrays in new.items():
                    file = f"{name}.{header['round']}.arrays"
                    if self.header["files"].get(name, [""])[0] == file:  # It is still in use.
                        file = f"{name}-again.{header['round']}.arrays"
                    header["files"][name] = file, write_arrays(self._path / file, arrays)
                if record is not None:
                    self._append(header, json.dumps(record).encode() + b"\n")
                durable.sync_folder(self._path)
            except BaseException:
                self._sweep()  # Gives a full disk its room back.
                raise
            _replace(self._path / HEADER, header_text := sealed(header))
            if run_text:
                _replace(self._path / RUN, run_text)
            self.run, self.header = run, header
            self._standing = run_text or self._standing[0], header_text
            self._sweep()

    def sweep(self) -> None:
        """Delete what the last commit does not use, since old noise is as secret as new."""
        with self._unmoved():
            self._sweep()
            self._standing = standing(self._path)  # A header without run.json goes too.

    def undo_creation(self) -> None:
        """In the reverse order of their making, so that a kill leaves a folder that can start."""
        with durable.exclusively(self._path):
            if (header := standing(self._path)[1]) and json.loads(header)["header"]["round"]:
                return  # A second writer has released a round.
            files = _state_files(self._path)
            for file in sorted(files, key=lambda f: (f.name != RUN, f.name == ROUNDS)):
                file.unlink()

    @contextmanager
    def _unmoved(self) -> Iterator[None]:
        with durable.exclusively(self._path):
            if standing(self._path) != self._standing:
                raise RuntimeError(
                    f"The state folder {self._path} has moved on: another process wrote to it, or "
                    "it was replaced. That can happen when its lock is deleted. This process has "
                    "changed nothing, and has not released its round. Let the other one finish."
                )
            yield

    def _sweep(self) -> None:
        used = {RUN, PLAN, ROUNDS, HEADER if self.has_header else FORMAT_1_COMMIT}
        used |= {file for file, _ in self.header["files"].values()}
        for file in _state_files(self._path):
            if file.name not in used:
                try:
                    file.unlink()
                except OSError as error:  # On Windows, an export may still be reading it.
                    log.warning("An old file stays until the next commit or start: %s", error)

    def _append(self, header: Document, line: bytes) -> None:
        with open(self._path / ROUNDS, "r+b") as file:
            file.truncate(header["rounds_bytes"])  # Drops the line of a round that was cut off.
            file.seek(header["rounds_bytes"])
            file.write(line)
            durable.flush(file)
        header["rounds_bytes"] += len(line)
        header["digests"][ROUNDS] = chained(header["digests"][ROUNDS], line)


def _state_files(path: Path) -> list[Path]:
    return [f for f in path.iterdir() if is_state_file(f.name.removesuffix(durable.PARTIAL))]


def _replace(path: Path, data: bytes) -> None:
    with durable.replacing(path) as file:
        file.write(data)
