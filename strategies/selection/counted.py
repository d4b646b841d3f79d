"""The server counts each node's rounds, and takes a cohort of those within the plan's limits."""

import hashlib
import math
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from fl_dpftrl.aggregation.randomness import sample
from fl_dpftrl.privacy.participation import Participation
from fl_dpftrl.strategies.selection.contract import RESTARTS, Cohort, Pool, held_out_pool
from fl_dpftrl.strategies.selection.history import History, Nodes, by_id, witnesses
from fl_dpftrl.strategies.selection.waiting import shortfall


@dataclass(frozen=True)
class CountedNodes:
    limits: Participation
    rounds: int
    min_cohort: int | None
    min_available_nodes: int | None
    secret: ClassVar[bool] = False
    warning: ClassVar[str] = RESTARTS

    def look(self, server_round: int, nodes: Nodes, history: History, cohort: int) -> Pool:
        count, last = history.of(nodes)
        allowed = self.limits.allows(count, server_round - last) & ~history.holdout.holds(nodes)
        eligible = np.flatnonzero(allowed)
        pool = Pool(server_round, nodes, eligible=eligible)
        if server_round == 1 and (lack := self._before_round_1(len(nodes), cohort)):
            return replace(pool, lack=lack)
        fewest = math.ceil(cohort / 2) if self.min_cohort is None else self.min_cohort
        if len(eligible) < fewest:
            lack = self._facts(pool, f"needs min_cohort={fewest:,}")
            return replace(pool, lack=f"{lack} {_remedy(len(nodes), len(eligible))}")
        # The hash may hold a few too many out. With everyone there, waiting would bring nobody.
        planned = self._planned(history, cohort)
        short = len(eligible) < cohort and not (history.holdout.share and len(nodes) >= planned)
        return replace(pool, wish=self._facts(pool, f"would like {cohort:,}")) if short else pool

    def look_for_a_question(
        self, server_round: int, nodes: Nodes, history: History, cohort: int
    ) -> Pool:
        pool = self.look(server_round, nodes, history, cohort)
        return held_out_pool(pool, history, self._planned(history, cohort))

    def choose(self, pool: Pool, history: History, cohort: int, key: bytes) -> Cohort:
        places, identities = by_id(pool.nodes, pool.eligible), list(pool.nodes)
        coins = hashlib.sha256(key + pool.server_round.to_bytes(8)).digest()
        drawn = places[sample(coins, len(places), min(cohort, len(places)))]
        chosen = [identities[place] for place in drawn.tolist()]
        present = witnesses(history.latest_among(pool.nodes) + chosen)
        return Cohort([pool.nodes[node] for node in chosen], cohort, chosen, present)

    def _planned(self, history: History, cohort: int) -> float:
        return cohort * self.limits.min_separation / (1 - history.holdout.share)

    def _before_round_1(self, connected: int, cohort: int) -> str | None:
        separation, needed = self.limits.min_separation, self.min_available_nodes
        if needed is None:
            needed = cohort * min(separation, self.rounds)
        if connected >= needed:
            return None
        demand, remedies = f"min_available_nodes asks for {needed:,}", ["Connect more nodes"]
        if needed == separation * cohort:
            demand = f"min_separation={separation} with {cohort:,} nodes a round needs {needed:,}"
            if connected >= cohort:
                remedies.append(f"use min_separation={connected // cohort}")
            if connected >= separation:
                remedies.append(f"use a cohort of {connected // separation:,}")
        return f"{shortfall(demand, connected)} {', or '.join(remedies)}."

    def _facts(self, pool: Pool, demand: str) -> str:
        facts = shortfall(f"Round {pool.server_round} {demand}", len(pool.nodes))
        if len(pool.eligible) == len(pool.nodes):
            return facts
        return (
            f"{facts} min_separation={self.limits.min_separation} with max_participations="
            f"{self.limits.max_participations} allows {len(pool.eligible):,} of them."
        )


def _remedy(connected: int, eligible: int) -> str:
    if eligible == connected:
        return "Connect more nodes, or lower min_cohort."
    lower = f"min_cohort={eligible:,}, or " if eligible else ""
    return (
        "Waiting cannot help unless other nodes connect, since a node's rest is counted in rounds "
        f"and not in time. To go on with these nodes, start again with {lower}min_cohort=0 and "
        "min_usable_replies=0, which let an empty round pass."
    )
