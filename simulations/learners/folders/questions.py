"""What a ServerApp asks its silos. A run of the study's own asks in place of the app's."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from unittest import mock

from flwr.app import ArrayRecord, ConfigRecord
from flwr.serverapp import Grid

from fl_dpftrl import Plan, make_plan
from fl_dpftrl.silos import generators
from fl_dpftrl.silos.protocol import STATISTICS
from fl_dpftrl.simulations.learners.contract import Scores
from fl_dpftrl.simulations.user_functions import BrokenAppError, harmless, without_flowers_log
from fl_dpftrl.strategies import SiloDPFTRL
from fl_dpftrl.strategies.message_api import MessageStrategy
from fl_dpftrl.strategies.run.order import RoundOrder
from fl_dpftrl.strategies.run.questions import Query

# As they are while no ServerApp runs.
_ASK, _ATTACH = MessageStrategy._ask, RoundOrder.attach
_NEARLY_EXACT = 1000.0


def statistics_of(
    plan: Plan, grid: Grid, query: Query[Any], config: Any
) -> tuple[Any, dict[str, str]]:
    """With the noise of the app's own plan, and the config that takes them to the silos."""
    with _asking(plan, grid, "describe") as strategy:
        found = _ASK(strategy, grid, query, 0, config)
    return found, {STATISTICS: json.dumps(query.keep(found))}


@dataclass(frozen=True)
class SiloScores:
    """`score` on the held-out people, with next to no noise."""

    plan: Plan
    grid: Grid
    task: str
    config: ConfigRecord

    @classmethod
    def plan_for(cls, people: int, holdout: float) -> Plan:
        size: dict[str, Any] = {"population": people, "cohort": 1, "holdout": holdout}
        noise: dict[str, Any] = {"epsilon": _NEARLY_EXACT, "delta": 0.1, "mechanism": "independent"}
        return make_plan(rounds=1, unit="record", participation="separated", **size, **noise)

    @property
    def note(self) -> str:
        return (
            f"The scores are those of strategy.score on the same {self.plan.holdout:.0%} of the "
            "people, who never train. They have next to no noise, so they are not private."
        )

    def __call__(self, server_round: int, arrays: ArrayRecord, roughly: bool) -> Scores:
        with _asking(self.plan, self.grid, "score") as strategy:
            found = strategy.score(self.grid, arrays, task=self.task, timeout=0, config=self.config)
        if found.people.value < 1:
            raise BrokenAppError(f"No silo could score anyone. {' '.join(found.notes)}")
        return {name: float(estimate.value) for name, estimate in found.items()}


@contextmanager
def _asking(plan: Plan, grid: Grid, method: str) -> Iterator[SiloDPFTRL]:
    silos = len(list(grid.get_node_ids()))
    strategy = SiloDPFTRL(plan, clipping_norm=1.0, min_available_nodes=silos, seed=0)
    try:
        with (
            mock.patch.object(RoundOrder, "attach", _ATTACH),
            generators.restored(),
            without_flowers_log(),
        ):
            yield strategy
    except RuntimeError as error:
        raise BrokenAppError(f"The silos did not answer {method}: {harmless(str(error))}") from None
