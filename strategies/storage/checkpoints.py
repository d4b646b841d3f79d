"""A run's state in a folder: one writer at a time, and only with the arguments it began with."""

import errno
import inspect
import json
import logging
import shutil
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeVar

from flwr.app import Array
from rich.filesize import decimal

from fl_dpftrl.files.lock import FolderLock
from fl_dpftrl.plans.plan import Plan
from fl_dpftrl.plans.planning import make_plan
from fl_dpftrl.strategies.run.footprint import Footprint
from fl_dpftrl.strategies.run.settings import Settings
from fl_dpftrl.strategies.run.state import Released, TrainingState
from fl_dpftrl.strategies.selection.history import Identity
from fl_dpftrl.strategies.storage.commit import Commit, Document
from fl_dpftrl.strategies.storage.encoding import decode, decode_model, decode_released, encode
from fl_dpftrl.strategies.storage.reading import read_commit
from fl_dpftrl.strategies.storage.writing import CommitWriter

T = TypeVar("T")
log = logging.getLogger("flwr.dpftrl")

_DEFAULTS = {name: p.default for name, p in inspect.signature(make_plan).parameters.items()}
# For the header, and for the blocks that small files leave partly empty.
_SPARE_BYTES = 1 << 20


class Checkpoints:
    def __init__(self, path: Path, plan: Plan, settings: Settings) -> None:
        self.path, self._settings = path, settings
        self._arguments = json.loads(json.dumps(settings.fixed(plan)))
        self._lock: FolderLock | None = None
        self._writer: CommitWriter | None = None
        self._untrained: dict[str, bytes] = {}
        self._model: object = None

    @property
    def locked(self) -> bool:
        return self._lock is not None

    def peek_released(self, rounds: int) -> Released | None:
        return self._peek(lambda c: decode_released(c) if c.header["round"] >= rounds else None)

    def peek_model(self, rounds: int) -> dict[str, Array] | None:
        return self._peek(lambda c: decode_model(c) if c.header["round"] >= rounds else None)

    def _peek(self, use: Callable[[Commit], T]) -> T | None:
        def checked(commit: Commit) -> T:
            self._check_arguments(commit.run["arguments"])
            return use(commit)

        return read_commit(self.path, checked)

    def lock_and_load(self) -> TrainingState | None:
        def load(commit: Commit) -> TrainingState:
            state = decode(commit, self._settings)
            writer.run, writer.header = commit.run, commit.header
            self._untrained, self._model = state.layout.untrained(state.model), state.model
            return state

        self._lock = FolderLock(self.path)
        writer = self._writer = CommitWriter(self.path)
        return self._peek(load)

    def unlock(self, *, undo: bool = False) -> None:
        lock, writer = self._lock, self._writer
        self._lock = self._writer = self._model = None
        if lock and writer:
            try:
                if undo:
                    writer.undo_creation()
            finally:
                lock.release(remove_folder=undo)

    def begin(self, state: TrainingState, statement: Document) -> None:
        """Make the folder ready for `state`'s next round: create it, migrate it or tidy it."""
        self.waiting(None)
        assert self._writer
        if not self._writer.run:
            self._writer.create({"arguments": self._arguments, "statement": statement}, state.plan)
            self._writer.header["time"] = int(time.time())
        self._writer.sweep()
        if state.round < state.plan.rounds:
            self._amend(state, {"statement": statement})

    def check_room(self, server_round: int, needs: Footprint, whole_run: bool) -> None:
        if not (usage := shutil.disk_usage(self.path)).total:  # Some mounted stores give no size.
            return
        if usage.free < (room := needs.commit + _SPARE_BYTES):
            raise OSError(
                errno.ENOSPC,
                f"Round {server_round} was not sent: its commit needs {decimal(room)} in "
                f"{self.path}, and the disk has {decimal(usage.free)} free. Make room, and start "
                "again.",
            )
        held = sum(file.stat().st_size for file in self.path.glob("*.arrays")) if whole_run else 0
        if whole_run and usage.free < needs.disk - held:
            log.warning(
                "The state folder will grow by about %s, and its disk has %s free. The run will "
                "stop when a round no longer fits, and can go on once there is room.",
                *(decimal(needs.disk - held), decimal(usage.free)),
            )

    def amend(self, state: TrainingState) -> None:
        self._amend(state, {})

    def waiting(self, text: str | None) -> None:
        if self._lock:
            self._lock.announce(text)

    def commit(self, state: TrainingState, cohort: Iterable[Identity]) -> None:
        record = {
            "round": state.round,
            "cohort": [node.hex() if isinstance(node, bytes) else node for node in cohort],
            "metrics": state.metrics.get(state.round),
        }
        try:
            self._write(state, {"time": int(time.time())}, record)
        except OSError as error:
            raise OSError(
                error.errno,
                f"Round {state.round} could not be committed to {self.path}, and was not "
                f"released: {error.strerror}. Start again to go on from the last commit.",
            ) from error

    def _amend(self, state: TrainingState, entries: Document) -> None:
        assert self._writer
        if self._writer.has_header and state.model is self._model:
            entries = entries | {"remarks": state.remarks, "notes": state.notes}
            self._writer.commit(entries, {}, kept=self._writer.header["files"])
        else:
            self._write(state, entries)

    def _write(self, state: TrainingState, more: Document, record: Document | None = None) -> None:
        assert self._writer
        stored, untrained = set(self._writer.header["files"]), state.layout.untrained(state.model)
        if untrained != self._untrained:  # The caller may change them between rounds.
            stored.discard("untrained")
        entries, new, kept = encode(state, stored)
        self._writer.commit(entries | more, new, kept, record)
        self._untrained, self._model = untrained, state.model

    def _check_arguments(self, stored: Document) -> None:
        # A run keeps the divisor that it began with, unless another is asked for.
        free = () if self._settings.cohort_is_given else ("num_sampled_clients",)
        differences = [
            f"{name} was {stored.get(name)!r:.200} and is now {self._arguments.get(name)!r:.200}"
            for name in stored | self._arguments
            if name not in free and not _agrees(name, stored, self._arguments.get(name))
        ]
        if differences:
            raise ValueError(
                f"The run in {self.path} began with other arguments: "
                f"{'; '.join(differences)}. Resume it with those, or use another state_dir."
            )


def _agrees(name: str, stored: Document, value: object) -> bool:
    if name not in stored:  # The run is older than the argument, and so had its default.
        return value in (None, _DEFAULTS.get(name))
    if name == "clipping_norm" and isinstance(value, dict) and isinstance(stored[name], dict):
        return all(given in (None, stored[name].get(field)) for field, given in value.items())
    return bool(value == stored[name])
