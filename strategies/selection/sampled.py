"""Each connected node of the round's group is drawn on a secret coin of its own."""

import math
from dataclasses import dataclass, field
from typing import ClassVar

from fl_dpftrl.aggregation.randomness import new_key
from fl_dpftrl.strategies.selection.contract import RESTARTS, Cohort, Pool, held_out_pool
from fl_dpftrl.strategies.selection.history import History, Nodes, by_id, digest, witnesses
from fl_dpftrl.strategies.selection.waiting import shortfall


@dataclass(frozen=True)
class SampledNodes:
    population: int
    min_cohort: int | None
    min_available_nodes: int | None
    seed: int | None = field(repr=False)
    secret: ClassVar[bool] = True
    warning: ClassVar[str] = RESTARTS

    def look(self, server_round: int, nodes: Nodes, history: History, cohort: int) -> Pool:
        """A sample has no size to wait for, but an expected one."""
        least = math.ceil(cohort / 2) if self.min_cohort is None else self.min_cohort
        needed, asked = -(-least * self.population // cohort), self.min_available_nodes
        if self.min_cohort is None and asked is not None:
            needed = min(needed, asked)
        demand = f"Round {server_round} is likely to draw min_cohort only among {needed:,}"
        if server_round == 1 and asked is not None and asked > needed:
            needed, demand = asked, f"min_available_nodes asks for {asked:,}"
        lack = f"{shortfall(demand, len(nodes))} Connect more nodes, or lower that argument."
        return Pool(server_round, nodes, lack if len(nodes) < needed else None)

    def look_for_a_question(
        self, server_round: int, nodes: Nodes, history: History, cohort: int
    ) -> Pool:
        return held_out_pool(
            self.look(server_round, nodes, history, cohort), history, self.population
        )

    def choose(self, pool: Pool, history: History, cohort: int, key: bytes) -> Cohort:
        nodes, node_ids, turns = pool.nodes, list(pool.nodes.values()), history.turns
        assert turns
        places = turns.members(pool.server_round, nodes, key)
        places = by_id(nodes, places[~history.holdout.holds(nodes)[places]])
        # No stored key may throw the coins: a backup would throw them again.
        drawn = turns.draw(new_key(self.seed, "coins", pool.server_round), len(places))
        matters = turns.groups > 1 or history.holdout.share
        # Nothing of the sample is kept. Who was connected at first shows strangers on a resume.
        first = sorted(map(digest, nodes)) if matters and not history else ()
        chosen = [node_ids[place] for place in places[drawn].tolist()]
        return Cohort(chosen, len(nodes), first, witnesses(nodes) if first or history else [])
