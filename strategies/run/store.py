"""Where a run is kept between processes."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, Protocol

from flwr.app import Array

from fl_dpftrl.strategies.run.footprint import Footprint
from fl_dpftrl.strategies.run.state import Released, TrainingState
from fl_dpftrl.strategies.selection.history import Identity


class Store(Protocol):
    """Anyone may peek. A writer calls `lock_and_load`, then `begin`, then `commit`.

    As it stands, with the defaults below, it keeps nothing.
    """

    @property
    def path(self) -> Path | None:
        return None

    @property
    def locked(self) -> bool:
        return True

    def peek_released(self, rounds: int) -> Released | None:
        """How far the stored run has come, if that is at least so many rounds."""
        return None

    def peek_model(self, rounds: int) -> dict[str, Array] | None:
        return None

    def lock_and_load(self) -> TrainingState | None:
        return None

    def begin(self, state: TrainingState, statement: dict[str, Any]) -> None:
        """Get ready for the state's next round."""
        return None

    def check_room(self, server_round: int, needs: Footprint, whole_run: bool) -> None:
        """Refuse a round whose commit would not fit, and warn if the whole run would not."""
        return None

    def amend(self, state: TrainingState) -> None:
        """Store what the state remembers between rounds. It is on disk on return."""
        return None

    def commit(self, state: TrainingState, cohort: Iterable[Identity]) -> None:
        return None

    def waiting(self, text: str | None) -> None:
        """Tell `status` what the run waits for, or with None that it has stopped waiting."""
        return None

    def unlock(self, *, undo: bool = False) -> None:
        """With `undo`, a run that has never sent a round leaves nothing behind."""
        return None


class NoStore(Store):
    """A run that lives in this process alone."""
