"""What every selection provides. None ever sees a reply, so no choice can depend on one."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from fl_dpftrl.strategies.selection.history import History, Identity, Nodes

RESTARTS = (
    "Participation is counted by each node's public key, or else by its id. Both change when a "
    "SuperNode restarts, unless SuperNode authentication is on. Without it, a restarted node "
    "escapes the participation limit, and ε does not hold for it."
)


@dataclass(frozen=True)
class Pool:
    """The nodes that are connected before a round, and whether they will do."""

    server_round: int
    nodes: Nodes = field(repr=False)
    lack: str | None = None
    """Why they are too few for the round."""
    wish: str | None = None
    """Why it is worth a short wait for more."""
    objection: str | None = None
    """Why ε would not hold among them."""
    final: bool = False
    """Waiting cannot help."""
    eligible: NDArray[np.intp] = field(repr=False, default_factory=lambda: np.arange(0))


@dataclass(frozen=True)
class Cohort:
    """Whom a round is sent to, and what the history keeps of it."""

    node_ids: Sequence[int] = field(repr=False)
    most: int
    """A bound on the number of nodes, which does not depend on the draw."""
    counted: Collection[Identity] = field(repr=False, default=())
    present: list[bytes] = field(repr=False, default_factory=list)


class Selection(Protocol):
    """`cohort` is the planned number of units in a round."""

    @property
    def secret(self) -> bool:
        """Whether ε rests on nobody learning which nodes were chosen, or how many."""

    @property
    def warning(self) -> str | None:
        """What the operator must see to."""

    def look(self, server_round: int, nodes: Nodes, history: History, cohort: int) -> Pool:
        """No secret decides whether to wait."""

    def look_for_a_question(
        self, server_round: int, nodes: Nodes, history: History, cohort: int
    ) -> Pool:
        """A question goes to all of the pool's nodes."""

    def choose(self, pool: Pool, history: History, cohort: int, key: bytes) -> Cohort:
        """`key` is the run's own, and is stored."""


def held_out_pool(next_round: Pool, history: History, planned: float) -> Pool:
    """A score must not spend its budget on the first few nodes that connect."""
    server_round, nodes = next_round.server_round, next_round.nodes
    held = dict(compress(nodes.items(), history.holdout.holds(nodes)))
    lack = None if held else f"None of the {len(nodes):,} connected nodes is held out."
    if server_round == 1:
        lack = next_round.lack or lack
    wish = f"The plan counts on {planned:,.0f} nodes, and {len(nodes):,} are connected."
    return Pool(server_round, held, lack, wish if len(nodes) < round(planned) else None)
