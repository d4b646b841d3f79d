"""A run's state in a folder: one writer at a time, and only with the arguments it began with."""

import inspect
import json
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeVar

from fl_dpftrl.plans.plan import Plan
from fl_dpftrl.plans.planning import make_plan
from fl_dpftrl.strategies.config.settings import Settings
from fl_dpftrl.strategies.rounds.roster import Identity
from fl_dpftrl.strategies.rounds.training_state import Remarks, TrainingState
from fl_dpftrl.strategies.storage.commit import Commit, Document
from fl_dpftrl.strategies.storage.encoding import decode, encode, untrained_arrays
from fl_dpftrl.strategies.storage.lock import FolderLock
from fl_dpftrl.strategies.storage.reading import read_commit
from fl_dpftrl.strategies.storage.writing import CommitWriter

T = TypeVar("T")

_DEFAULTS = {name: p.default for name, p in inspect.signature(make_plan).parameters.items()}


class Checkpoints:
    """Anyone may `peek`. A writer calls `lock_and_load`, then `begin`, then `commit`."""

    def __init__(self, path: Path, plan: Plan, settings: Settings) -> None:
        self.path, self._settings = path, settings
        self._arguments = json.loads(json.dumps(settings.fixed(plan)))
        self._lock: FolderLock | None = None
        self._writer: CommitWriter | None = None
        self._untrained: dict[str, bytes] = {}

    @property
    def locked(self) -> bool:
        return self._lock is not None

    def peek(self, use: Callable[[Commit], T]) -> T | None:
        def checked(commit: Commit) -> T:
            self._check_arguments(commit.run["arguments"])
            return use(commit)

        return read_commit(self.path, checked)

    def lock_and_load(self) -> TrainingState | None:
        def load(commit: Commit) -> TrainingState:
            state = decode(commit, self._settings)
            writer.run, writer.header = commit.run, commit.header
            self._untrained = untrained_arrays(state)
            return state

        self._lock = FolderLock(self.path)
        writer = self._writer = CommitWriter(self.path)
        return self.peek(load)

    def unlock(self) -> None:
        lock, self._lock, self._writer = self._lock, None, None
        if lock:
            lock.release()

    def undo_creation(self) -> None:
        """Only for a run that has never sent a round. The folder itself goes with `unlock`."""
        assert self._lock
        assert self._writer
        self._writer.undo_creation()
        self._lock.removes_folder = True

    def begin(self, state: TrainingState) -> None:
        """Make the folder ready for `state`'s next round: create it, migrate it or tidy it."""
        self.waiting(None)
        statement = self._settings.statement(state.plan)
        assert self._writer
        if not self._writer.run:
            self._writer.create({"arguments": self._arguments, "statement": statement}, state.plan)
            self._writer.header["time"] = int(time.time())
        self._writer.sweep()
        if state.round < state.plan.rounds:
            self._amend(state, {"statement": statement, "remarks": state.remarks})

    def remember(self, state: TrainingState, remarks: Remarks) -> None:
        self._amend(state, {"remarks": remarks})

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
        if self._writer.has_header:
            self._writer.commit(entries, {}, kept=self._writer.header["files"])
        else:
            self._write(state, entries)

    def _write(self, state: TrainingState, more: Document, record: Document | None = None) -> None:
        assert self._writer
        stored, untrained = set(self._writer.header["files"]), untrained_arrays(state)
        if untrained != self._untrained:  # The caller may change them between rounds.
            stored.discard("untrained")
        entries, new, kept = encode(state, stored)
        self._writer.commit(entries | more, new, kept, record)
        self._untrained = untrained

    def _check_arguments(self, stored: Document) -> None:
        differences = [
            f"{name} was {stored.get(name)!r:.200} and is now {self._arguments.get(name)!r:.200}"
            for name in stored | self._arguments
            if not _agrees(name, stored, self._arguments.get(name))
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
