"""Runs one of our strategies as its operator, who goes on where a deployment would stop."""

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

from flwr.serverapp.strategy import Result

from fl_dpftrl.parts.vote import NORM_METRIC
from fl_dpftrl.simulations.network.world import WorldGrid
from fl_dpftrl.simulations.user_functions import harmless
from fl_dpftrl.strategies.collectors.consortium.roll import Roll
from fl_dpftrl.strategies.collectors.consortium.roster import Roster
from fl_dpftrl.strategies.message_api import MessageStrategy
from fl_dpftrl.strategies.run.collector import Tally
from fl_dpftrl.strategies.run.stepping import RATE_METRIC
from fl_dpftrl.strategies.selection.silos import EverySilo
from fl_dpftrl.strategies.selection.waiting import TooFewNodesError

_METRICS = {"clipping_norm": NORM_METRIC, "server_learning_rate": RATE_METRIC}


class Operator:
    """The strategy begins as it would be deployed, so its first stop is a deployment's own."""

    def __init__(self, strategy: MessageStrategy, grid: WorldGrid) -> None:
        self._strategy, self._grid, self._run = strategy, grid, strategy._run
        self._tallies: list[Tally] = []
        self._result = Result()
        self.stop: dict[str, Any] | None = None
        """The round that a deployment would not have released, and the strategy's own reason."""
        self.void_rounds = 0
        strategy._on_tally = self._tallies.append
        if isinstance(roster := self._run.selection, Roster):
            voided = roster.voided

            def count(server_round: int, names: set[str]) -> None:
                self.void_rounds += 1
                voided(server_round, names)

            roster.voided = count  # type: ignore[method-assign]

    def run(self, start: Callable[[], Result]) -> None:
        """An error was a stop if the run gets past it without the safeguards and the minimums."""
        try:
            self._result = start()
            return
        except RuntimeError as error:
            first, number = error, self._strategy.next_round
        self._lift_the_stops()
        try:
            self._result = self._resume(start)
        except RuntimeError as error:
            raise (error if self._strategy.next_round > number else first) from None
        finally:
            if self._strategy.next_round > number:
                self.stop = {"round": number, "reason": harmless(str(first))}

    def end_round(self) -> Tally | None:
        """What the strategy made of the round's replies."""
        if isinstance(roll := self._strategy._courier, Roll):
            roll._greet_after.clear()  # It goes by the clock, and a simulated round takes no time.
        tally = self._tallies[-1] if self._tallies else None
        self._tallies.clear()
        return tally

    @property
    def update_norm(self) -> float | None:
        """The typical one, if the run has measured it."""
        return self._run.order.released.notes.get("choices", {}).get("typical") or None

    def chosen(self, rounds: Collection[int]) -> dict[str, list[list[float]]] | None:
        """What the run chose for those rounds, or None if it was given a norm."""
        if self._run.settings.clipping_norm is not None:
            return None
        metrics: Any = sorted(self._result.train_metrics_clientapp.items())
        curves = {
            name: [[t, own[key]] for t, own in metrics if t in rounds and key in own]
            for name, key in _METRICS.items()
        }
        return {name: curve for name, curve in curves.items() if curve}

    @property
    def momentum(self) -> float:
        return self._run.settings.optimizer.momentum

    def _lift_the_stops(self) -> None:
        run = self._run
        run.settings = replace(run.settings, safeguards=False, min_usable_replies=0)
        if isinstance(run.selection, EverySilo):
            run.selection = replace(run.selection, fewest=1)
        elif isinstance(run.selection, Roster):
            run.selection.fewest = 1

    def _resume(self, start: Callable[[], Result]) -> Result:
        """A consortium's request stands until a silo answers it."""
        while True:
            try:
                return start()
            except TooFewNodesError:
                if not (self._run.settings.consortium and self._grid.wake()):
                    raise
