"""Who has taken part, and who is chosen next."""

import hashlib
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import islice, repeat
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from fl_dpftrl.aggregation.randomness import new_key
from fl_dpftrl.privacy.rules.contract import Rule

Identity: TypeAlias = bytes | int
"""A node's public key where Flower gives one, else its id."""

Nodes: TypeAlias = Mapping[Identity, int]
"""The id to send to, for each identity."""

_WITNESSES = 64


@dataclass(frozen=True)
class Pool:
    """The nodes connected before a round, and the places of those that count toward a quorum."""

    server_round: int
    nodes: Nodes = field(repr=False)
    eligible: NDArray[np.intp] = field(repr=False)


@dataclass(frozen=True)
class Cohort:
    """Whom a round is sent to, and whom the roster remembers for it."""

    node_ids: Collection[int] = field(repr=False)
    counted: Collection[Identity] = field(repr=False)
    most: int
    """A bound on the number of nodes, which does not depend on the draw."""
    present: list[bytes] = field(repr=False, default_factory=list)


class Roster:
    """Enforces a participation rule. It never sees a reply, so no choice can depend on one."""

    def __init__(self, rule: Rule) -> None:
        self._rule = rule
        self._rows: dict[Identity, int] = {}
        # A column each for the count and the last round. Row 0 stands for every new node.
        self._history = np.zeros((1, 2), np.int64)
        self.present: list[bytes] = []
        """Digests of a few remembered nodes that were connected in the last round."""

    def pool(self, server_round: int, nodes: Nodes) -> Pool:
        """No secret decides who is eligible. Under a rule with turns, everyone is."""
        if self._rule.turns:
            return Pool(server_round, nodes, np.arange(len(nodes)))
        return Pool(server_round, nodes, self._candidates(server_round, nodes, b""))

    def choose(self, pool: Pool, key: bytes, cohort: int, seed: int | None) -> Cohort:
        """Draw a round's nodes. `key` is the run's, and `cohort` the planned number of them."""
        rule, server_round, nodes = self._rule, pool.server_round, pool.nodes
        if rule.unit == "record":  # Every silo is asked, and draws among its own records.
            return Cohort(list(nodes.values()), (), len(nodes))
        places = self._candidates(server_round, nodes, key) if rule.turns else pool.eligible
        # In order of id, so that the draw does not depend on how the grid lists its nodes.
        places = places[np.fromiter(nodes.values(), np.uint64, len(nodes))[places].argsort()]
        if rule.secret:  # No stored key may throw the coins: a backup would throw them again.
            coins = new_key(seed, "coins", server_round)
        else:
            coins = hashlib.sha256(key + server_round.to_bytes(8)).digest()
        identities = list(nodes)
        chosen = [identities[i] for i in places[rule.draw(coins, len(places), cohort)].tolist()]
        node_ids = [nodes[identity] for identity in chosen]
        if not rule.secret:
            return Cohort(node_ids, chosen, cohort, self._witnesses(nodes, chosen))
        # Nothing of the sample is kept. Who was connected at first serves `known_share`.
        remember = not self._rows and rule.limits.min_separation > 1
        first = sorted(map(_digest, nodes)) if remember else ()
        return Cohort(node_ids, first, len(nodes), self._witnesses(nodes, ()))

    def record(self, server_round: int, cohort: Iterable[Identity]) -> None:
        """Count everyone that the round was sent to, whether or not they answered."""
        rows = [self._rows.setdefault(identity, len(self._rows) + 1) for identity in cohort]
        if len(self._rows) >= len(self._history):
            self._history = np.pad(self._history, [(0, len(self._rows)), (0, 0)])
        self._history[rows, 0] += 1
        self._history[rows, 1] = server_round

    def known_share(self, nodes: Nodes) -> float:
        """How many of the nodes that the run remembers are among `nodes`, as a share.

        Those that had left before the run stopped may stay away. If no node is new, none can be an
        old one in disguise.
        """
        if not self._rows or self.knows_all(nodes):
            return 1.0
        digests = set(map(_digest, nodes))
        names = digests if self._rule.secret else nodes.keys()
        shares = (self._rows.keys(), names), (set(self.present), digests)
        return max(len(known & here) / len(known) for known, here in shares if known)

    def knows_all(self, nodes: Nodes) -> bool:
        return all(
            map(self._rows.__contains__, map(_digest, nodes) if self._rule.secret else nodes)
        )

    def _witnesses(self, nodes: Nodes, chosen: Collection[Identity]) -> list[bytes]:
        """A few of the connected nodes that the run remembers. No draw that is secret shows."""
        latest = islice(reversed(self._rows), _WITNESSES**2)
        known = [*nodes] if self._rule.secret else [*filter(nodes.__contains__, latest), *chosen]
        return [_digest(node) for node in known[:: len(known) // _WITNESSES + 1]]

    def _candidates(self, server_round: int, nodes: Nodes, key: bytes) -> NDArray[np.intp]:
        rows = np.fromiter(map(self._rows.get, nodes, repeat(0)), np.intp, len(nodes))
        count, last = self._history.take(rows, axis=0).T
        return self._rule.candidates(server_round, nodes, key, count, server_round - last)


def _digest(identity: Identity) -> bytes:
    return hashlib.sha256(repr(identity).encode()).digest()[:8]
