"""The order of rounds: each is opened, committed and only then released, and the budget ends."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from flwr.app import Array

from fl_dpftrl.plans.plan import Plan
from fl_dpftrl.strategies.run.release import Round
from fl_dpftrl.strategies.run.settings import Settings
from fl_dpftrl.strategies.run.state import (
    NO_REMARKS,
    Released,
    RemarkKind,
    TrainingState,
    first_notes,
)
from fl_dpftrl.strategies.run.store import Store


class RoundOrder:
    """One plan's rounds. `attach` makes this the store's only writer until `detach`."""

    def __init__(
        self,
        plan: Plan,
        settings: Settings,
        store: Store,
        statement: Callable[[Released], dict[str, Any]],
    ) -> None:
        self._settings, self._store, self._statement = settings, store, statement
        self._released = Released(plan, 0, NO_REMARKS, first_notes(plan, settings))
        self._model: dict[str, Array] | None = None
        self._state: TrainingState | None = None
        self._open: Round | None = None
        self._process: int | None = None
        # True while the store's model is newer than any that this object has handed out.
        self._caught_up = False
        # True from finding no run in the store until a round is opened or the store is left.
        self._may_undo = False

    @property
    def released(self) -> Released:
        """This reads no arrays."""
        known = self._released
        return (self._store.peek_released(known.rounds) if self._may_lag else None) or known

    @property
    def released_model(self) -> dict[str, Array] | None:
        newer = self._store.peek_model(self._released.rounds) if self._may_lag else None
        return newer or self._model or None

    @property
    def _may_lag(self) -> bool:
        """While the store is not ours, another process may be moving the run on."""
        known = self._released
        has_questions = known.plan.statistics or known.plan.holdout
        return not self._store.locked and bool(known.rounds < known.plan.rounds or has_questions)

    def attach(self, model: Mapping[str, Array] | None, *, initial: bool = False) -> TrainingState:
        """The state to go on from. An `initial` model stands until a round is released."""
        self._refuse_a_fork()
        state, to_lock = self._state, not self._store.locked
        if model is not None and not model:
            raise ValueError("The model has no floating-point array that is not frozen.")
        try:
            if to_lock:
                state = self._store.lock_and_load()  # Another process may have moved on meanwhile.
                self._may_undo = state is None
            asked = len(self._released.notes.get("calls", ()))
            reached = (state.round, len(state.notes.get("calls", ()))) if state else (0, 0)
            if reached[0] < self._released.rounds or reached[1] < asked:
                cause = "the folder no longer holds it" if to_lock else "it was interrupted"
                raise RuntimeError(
                    f"The run cannot go on from round {self._released.rounds}: {cause}. "
                    "Starting over would spend the budget again."
                )
            if state is None:
                state = TrainingState.initial(self._released.plan, self._settings, model or {})
                state.remarks = self._released.remarks
            if model and not state.model:
                state = state.with_model(self._settings, model)
            if model:
                state.check_layout(model)
            if to_lock:
                self._store.begin(state, self._statement(state.released))
            self._caught_up |= state.round > self._released.rounds
            self._publish(state)
            self._process = os.getpid()
            if model and initial and not state.round:
                state.adopt(model)
        except BaseException:
            self.detach(undo=self._may_undo)
            raise
        return state

    def detach(self, *, undo: bool = False) -> None:
        """A new run that is refused is undone, since its folder would bind it to its arguments."""
        self._open, self._may_undo = None, False
        self._store.unlock(undo=undo)

    def remember(self, kind: RemarkKind, sentence: str) -> None:
        """Add a sentence to the statement for good."""
        if sentence not in (remarks := self._attached().remarks)[kind]:
            self._amend(remarks={**remarks, kind: (*remarks[kind], sentence)})

    def note(self, **notes: Any) -> None:
        """Store these with the state's other notes. The run then stays, whatever happens."""
        self._amend(notes={**self._attached().notes, **notes})
        self._may_undo = False

    @contextmanager
    def between_rounds(self) -> Iterator[TrainingState]:
        """For questions. A round that is still open is dropped."""
        self._open, held = None, self._store.locked
        try:
            yield self.attach(None)
        finally:
            if not held:
                self.detach(undo=self._may_undo)

    def _attached(self) -> TrainingState:
        self._refuse_a_fork()
        if self._state is None or not self._store.locked:
            raise RuntimeError("Only a run that is attached can add to what it stores.")
        return self._state

    def _amend(self, **changes: Any) -> None:
        state = self._attached()
        self._store.amend(replace(state, **changes))
        vars(state).update(changes)
        self._released = state.released

    def open(
        self,
        server_round: int,
        model: Mapping[str, Array],
        prepare: Callable[[TrainingState], Round],
    ) -> Round:
        """Open the round that `prepare` makes. A round that is still open is dropped."""
        self._open = None
        if server_round > (last := self._released.plan.rounds):
            raise ValueError(
                f"The plan's budget ends with round {last:,}, so round {server_round:,} is "
                "refused. To train on, make a second plan, and start a new strategy with it from "
                "this run's last model, with another state_dir. fl_dpftrl.total_epsilon and "
                "`fl-dpftrl total` give what the two runs cost together."
            )
        state = self.attach(model)
        try:
            if server_round != state.round + 1:
                raise ValueError(
                    f"Round {server_round} cannot run: {state.round} of {last} rounds are "
                    "released, and rounds run once and in order. See next_round."
                )
            if not self._caught_up:  # Otherwise the caller may hold only the initial model.
                state.adopt(model)
            self._open = prepare(state)
        except BaseException:
            if self._may_undo:
                self.detach(undo=True)
            raise
        self._may_undo = False
        return self._open

    def take(self, server_round: int) -> Round:
        """Hand out the open round, once."""
        taken = self._open
        if taken is None or taken.number != server_round:
            raise RuntimeError(
                f"Round {server_round} is not open. Each round is configured, and then "
                "aggregated once."
            )
        self._open = None
        return taken

    @contextmanager
    def committing(self, taken: Round) -> Iterator[None]:
        """The block advances the state by a round from `take`. Only the commit shows that."""
        self._refuse_a_fork()
        state = self._state
        if state is not taken.state or state.round + 1 != taken.number or not self._store.locked:
            raise RuntimeError(f"Round {taken.number} is out of date, and is not released.")
        # The state changes in place. If this fails it is lost, and the last commit stands.
        self._state = None
        try:
            yield
            self._store.commit(state, taken.cohort.counted)
            self._publish(state)
            self._caught_up = False
        finally:
            if self._state is None or state.round == state.plan.rounds:
                self.detach()

    def _publish(self, state: TrainingState) -> None:
        self._released, self._model, self._state = state.released, state.model, state

    def _refuse_a_fork(self) -> None:
        if self._process not in (None, os.getpid()):
            raise RuntimeError(
                "This run belongs to the process that this one was forked from. Going on in both "
                "would release a round twice."
            )

    def refuse_a_copy(self) -> None:
        if self._process is not None:
            raise TypeError(
                "A strategy that has started cannot be copied or pickled: the copy would hold the "
                "secret noise, and could release a round again. Use state_dir to resume a run."
            )
