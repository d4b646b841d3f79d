"""Every connected silo is asked, and draws among its own records."""

from dataclasses import dataclass
from typing import ClassVar

from fl_dpftrl.strategies.selection.contract import Cohort, Pool
from fl_dpftrl.strategies.selection.history import History, Nodes
from fl_dpftrl.strategies.selection.waiting import shortfall


@dataclass(frozen=True)
class EverySilo:
    silos: int
    fewest: int
    """For a round after the first."""
    secret: ClassVar[bool] = False
    warning: ClassVar[None] = None

    def look(self, server_round: int, nodes: Nodes, history: History, cohort: int) -> Pool:
        if len(nodes) > self.silos:
            objection = (
                f"{len(nodes):,} nodes are connected, and min_available_nodes says that there are "
                f"{self.silos:,} silos. A silo that runs twice would be summed twice, which breaks "
                "ε. Stop the extra SuperNode, or correct the number."
            )
            return Pool(server_round, nodes, objection=objection)
        missing = shortfall(f"min_available_nodes asks for {self.silos:,}", len(nodes))
        if len(nodes) < self.silos and server_round == 1:
            return Pool(server_round, nodes, f"{missing} Connect more nodes.")
        if len(nodes) < self.fewest:
            lack = shortfall(f"Round {server_round} needs min_cohort={self.fewest:,}", len(nodes))
            return Pool(server_round, nodes, f"{lack} Connect more nodes, or lower min_cohort.")
        return Pool(server_round, nodes, wish=missing if len(nodes) < self.silos else None)

    look_for_a_question = look

    def choose(self, pool: Pool, history: History, cohort: int, key: bytes) -> Cohort:
        return Cohort(list(pool.nodes.values()), len(pool.nodes))
