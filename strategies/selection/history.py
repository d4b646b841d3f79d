"""Who has taken part."""

import hashlib
from collections.abc import Collection, Iterable, Mapping
from itertools import islice, repeat
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from fl_dpftrl.rules.turns import Holdout, Turns

Identity: TypeAlias = bytes | int
"""A node's public key where Flower gives one, else its id."""

Nodes: TypeAlias = Mapping[Identity, int]
"""The id to send to, for each identity."""

_WITNESSES = 64
_NOBODY = Holdout(0.0, b"")


class History:
    """It holds identities, or under a secret sample only digests of those first connected.

    `holdout` and `turns` are those that the run began with. A plan that is made again for a resume
    may have other turns, which would not fit the stored noise.
    """

    def __init__(self, holdout: Holdout = _NOBODY, turns: Turns | None = None) -> None:
        self.holdout, self.turns = holdout, turns
        self._rows: dict[Identity, int] = {}
        # A column each for the count and the last round. Row 0 stands for every new node.
        self._table = np.zeros((1, 2), np.int64)
        self.present: list[bytes] = []
        """Digests of a few remembered nodes that were there in the last round, or were scored."""

    def __len__(self) -> int:
        return len(self._rows)

    def record(self, server_round: int, cohort: Iterable[Identity]) -> None:
        """Count everyone that the round was sent to, whether or not they answered."""
        rows = [self._rows.setdefault(identity, len(self._rows) + 1) for identity in cohort]
        if len(self._rows) >= len(self._table):
            self._table = np.pad(self._table, [(0, len(self._rows)), (0, 0)])
        self._table[rows, 0] += 1
        self._table[rows, 1] = server_round

    def of(self, nodes: Nodes) -> NDArray[np.int64]:
        """How often each has taken part, and in a second row the round in which it last did."""
        rows = np.fromiter(map(self._rows.get, nodes, repeat(0)), np.intp, len(nodes))
        return self._table.take(rows, axis=0).T

    def latest_among(self, nodes: Nodes) -> list[Identity]:
        return list(filter(nodes.__contains__, islice(reversed(self._rows), _WITNESSES**2)))

    def knows_all(self, nodes: Nodes) -> bool:
        return all(node in self._rows or digest(node) in self._rows for node in nodes)

    def share_among(self, nodes: Nodes) -> float:
        """How many of those remembered are there. Any that had left before may stay away."""
        here = nodes.keys() | map(digest, nodes)
        known = [set(some) for some in (self._rows, self.present) if some]
        return max((len(some & here) / len(some) for some in known), default=1.0)


def witnesses(known: Collection[Identity]) -> list[bytes]:
    return [digest(node) for node in islice(known, 0, None, len(known) // _WITNESSES + 1)]


def digest(identity: Identity) -> bytes:
    return hashlib.sha256(repr(identity).encode()).digest()[:8]


def by_id(nodes: Nodes, places: NDArray[np.intp]) -> NDArray[np.intp]:
    """In order of id, so that a draw does not depend on how the grid lists its nodes."""
    return places[np.fromiter(nodes.values(), np.uint64, len(nodes))[places].argsort()]
