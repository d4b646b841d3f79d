"""Waiting for nodes before a round. It looks at who is connected, and never at a draw or reply."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from fl_dpftrl import checks
from fl_dpftrl.plans.plan import Plan
from fl_dpftrl.strategies.rounds.roster import Nodes, Pool

Connected: TypeAlias = Callable[[], Nodes]

_POLL_SECONDS = 0.25
_FIRST_REPORT_SECONDS, _REPORT_SECONDS = 2.0, 60.0


class TooFewNodesError(RuntimeError):
    """Too few nodes were connected in time. The round was not sent, and its budget is not spent."""


@dataclass(frozen=True)
class Quorum:
    """A round waits `timeout` for `fewest` eligible nodes, then `full_timeout` for `wanted`."""

    plan: Plan
    wanted: int
    fewest: int
    before_round_1: int
    timeout: float
    full_timeout: float
    silos: int = 0

    def wait(
        self,
        server_round: int,
        connected: Connected,
        pool_of: Callable[[int, Nodes], Pool],
        report: Callable[[str], None],
        objection: Callable[[Nodes], str | None] = lambda nodes: None,
    ) -> Pool:
        """The connected nodes, once there are enough and there is no `objection` to them.

        `report` hears what is awaited.
        """
        needed = self.before_round_1 if server_round == 1 else 0
        began = time.monotonic()
        enough_since, next_report = math.inf, began + _FIRST_REPORT_SECONDS
        while True:
            pool, now = pool_of(server_round, connected()), time.monotonic()
            nodes, places = pool.nodes, pool.eligible
            wrong = self._too_many_silos(len(nodes)) or objection(nodes)
            enough = len(nodes) >= needed and len(places) >= self.fewest and not wrong
            # With nobody connected, empty rounds would run through the budget at once.
            enough_since = min(enough_since, now) if enough and nodes else math.inf
            left = min(began + self.timeout, enough_since + self.full_timeout) - now
            if enough and (left <= 0 or (nodes and len(places) >= self.wanted)):
                return pool
            if left <= 0 or now >= next_report:
                next_report = now + _REPORT_SECONDS
                if wrong:
                    lack = wrong
                elif len(nodes) < needed:
                    lack = self._too_few_connected(len(nodes))
                else:
                    lack = self._too_few_eligible(server_round, len(nodes), len(places))
                if left <= 0:
                    raise (RuntimeError if wrong else TooFewNodesError)(
                        f"{lack} The wait ended after {self.timeout:g} s. No budget was spent."
                    )
                report(lack)
            time.sleep(min(left, _POLL_SECONDS))

    def _too_many_silos(self, connected: int) -> str | None:
        if self.plan.unit == "node" or connected <= self.silos:
            return None
        return (
            f"{connected:,} nodes are connected, and min_available_nodes says that there are "
            f"{self.silos:,} silos. A silo that runs twice would be summed twice, which breaks ε. "
            "Stop the extra SuperNode, or correct the number."
        )

    def _too_few_connected(self, connected: int) -> str:
        separation, cohort, needed = self.plan.min_separation, self.wanted, self.before_round_1
        demand = f"min_available_nodes asks for {needed:,}"
        remedies = ["Connect more nodes"]
        if needed == separation * cohort and not self.plan.rule.turns:
            demand = f"min_separation={separation} with {cohort:,} nodes a round needs {needed:,}"
            if connected >= cohort:
                remedies.append(f"use min_separation={connected // cohort}")
            if connected >= separation:
                remedies.append(f"use a cohort of {connected // separation:,}")
        return f"{demand} nodes, and {connected:,} are connected. {', or '.join(remedies)}."

    def _too_few_eligible(self, server_round: int, connected: int, eligible: int) -> str:
        plan, short = self.plan, eligible < self.fewest
        demand = f"needs min_cohort={self.fewest:,}" if short else f"would like {self.wanted:,}"
        if short and plan.rule.secret and plan.unit == "node":
            demand = f"is likely to draw min_cohort only among {self.fewest:,}"
        facts = f"Round {server_round} {demand} nodes, and {connected:,} are connected."
        if eligible == connected:
            return f"{facts} Connect more nodes, or lower min_cohort." if short else facts
        facts += (
            f" min_separation={plan.min_separation} with max_participations="
            f"{plan.max_participations} allows {eligible:,} of them."
        )
        if not short:
            return facts
        remedy = f"min_cohort={eligible:,}, or " if eligible else ""
        return (
            f"{facts} Waiting cannot help unless other nodes connect, since a node's rest is "
            f"counted in rounds and not in time. To go on with these nodes, start again with "
            f"{remedy}min_cohort=0 and min_usable_replies=0, which let an empty round pass."
        )


def make_quorum(
    plan: Plan,
    cohort: int,
    min_cohort: int | None,
    min_available_nodes: int | None,
    cohort_timeout: float | None,
    full_cohort_timeout: float | None,
) -> Quorum:
    """Check the strategy's arguments of these names, and fill in their defaults."""
    if min_available_nodes is not None:
        min_available_nodes = checks.whole("min_available_nodes", min_available_nodes, at_least=0)
    if plan.unit == "record":  # Both count silos, and every silo is wanted.
        if not min_available_nodes:
            raise ValueError(
                "SiloDPFTRL needs min_available_nodes, the number of silos. Without it, a silo "
                "that was started twice would be summed twice, which breaks ε."
            )
        wanted = first = min_available_nodes
        fewest = 1 if min_cohort is None else checks.whole("min_cohort", min_cohort)
    else:
        least = math.ceil(cohort / 2) if min_cohort is None else min_cohort
        fewest = checks.whole("min_cohort", least, at_least=0, at_most=cohort)
        wanted, first = cohort, cohort * min(plan.min_separation, plan.rounds)
        if plan.population:  # A sample has no size to wait for, but an expected one.
            fewest = -(-fewest * plan.population // cohort)
            if min_cohort is None and min_available_nodes is not None:
                fewest = min(fewest, min_available_nodes)
            wanted = first = fewest
    return Quorum(
        plan,
        wanted,
        fewest,
        first if min_available_nodes is None else min_available_nodes,
        _seconds("cohort_timeout", cohort_timeout),
        _seconds("full_cohort_timeout", full_cohort_timeout),
        first,
    )


def _seconds(name: str, value: float | None) -> float:
    return math.inf if value is None else checks.real(name, value, at_least=0)
