"""The selection of a consortium: which of its silos a request names."""

from collections import Counter
from typing import ClassVar

from fl_dpftrl.strategies.collectors.consortium.roll import Roll
from fl_dpftrl.strategies.selection.contract import Cohort, Pool
from fl_dpftrl.strategies.selection.history import History, Nodes

_NAMES_SHOWN, _REFUSALS_SHOWN = 10, 3


class Roster:
    """A silo that leaves a round void rests for 4 rounds, and twice as long each further time."""

    secret: ClassVar[bool] = False
    warning: ClassVar[None] = None

    def __init__(self, roll: Roll, fewest: int) -> None:
        self._roll, self.fewest, self.silos = roll, fewest, len(roll.consortium.keys)
        self._voids = Counter[str]()
        self._rests_until: dict[str, int] = {}

    def voided(self, server_round: int, names: set[str]) -> None:
        self._voids.update(names)
        self._rests_until |= {name: server_round + 2 * 2 ** self._voids[name] for name in names}

    def look(self, server_round: int, nodes: Nodes, history: History, cohort: int) -> Pool:
        roll, first = self._roll, server_round == 1
        if doubled := roll.doubled:
            objection = f"The key of {doubled[0]} is on two nodes. Stop one of them."
            return Pool(server_round, nodes, objection=objection, final=first)
        resting = {name for name, last in self._rests_until.items() if server_round <= last}
        away = {name.encode() for name in resting}
        ready = {name: node for name, node in nodes.items() if name not in away}
        missing = [n for n in roll.consortium.keys if n.encode() not in nodes and n not in resting]
        names = ", ".join(missing[:_NAMES_SHOWN]) or "none"
        awaited = f"{len(nodes):,} are connected and willing. Missing: {names}."
        awaited = " ".join([awaited, *list(roll.refusals.values())[:_REFUSALS_SHOWN]])
        if first and missing:
            lack = f"A run begins only when every silo accepts it. {awaited}"
            return Pool(server_round, nodes, lack, final=len(roll.refusals) >= len(missing))
        if len(ready) < self.fewest:
            lack = f"Round {server_round} needs min_cohort={self.fewest:,} silos. {awaited}"
            if resting:
                self._rests_until.clear()  # Better an unreliable silo than none.
                return self.look(server_round, nodes, history, cohort)
            return Pool(server_round, nodes, lack)
        return Pool(server_round, ready, wish=awaited if missing else None)

    look_for_a_question = look

    def choose(self, pool: Pool, history: History, cohort: int, key: bytes) -> Cohort:
        return Cohort(list(pool.nodes.values()), len(pool.nodes))
