"""Who is online and who drops out. The draws follow the seed, so all strategies meet the same."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from flwr.app import Error, Message, RecordDict
from numpy.typing import NDArray

from fl_dpftrl import flower_private as flower
from fl_dpftrl.simulations.network.grid import LocalGrid
from fl_dpftrl.simulations.network.nodes import FIRST_NODE_ID, Node, Train

# These keep the random streams of one seed apart. The nodes' own begin at 2.
_ZONES, _DROPOUTS = 0, 1


@dataclass(frozen=True)
class World:
    """Each node is online for `online_share` of a day, in a time zone of its own.

    Where the nodes are silos, they hold `people` between them, and all are there for round 1.
    """

    population: int
    dropout: float = 0.0
    online_share: float = 1.0
    day_length: int = 24
    people: int = 0
    dropouts_are_away: bool = False
    """Whether a node that drops out is not connected in that round, or else only silent."""

    @property
    def online_count(self) -> int:
        """How many nodes are online in any one round."""
        return round(self.population * self.online_share)

    def online(self, seed: int, server_round: int) -> NDArray[np.int64]:
        if self.online_count == self.population or (self.people and server_round == 1):
            return np.arange(self.population)
        zones = np.random.default_rng([seed, _ZONES]).permutation(self.population)
        sunrise = server_round * self.population // self.day_length
        return np.flatnonzero((zones - sunrise) % self.population < self.online_count)

    def drops_out(self, seed: int, server_round: int) -> NDArray[np.bool_]:
        """For every node, whether it would fail to reply if it were chosen in this round."""
        random = np.random.default_rng([seed, _DROPOUTS, server_round])
        chance = 0.0 if self.people and server_round == 1 else self.dropout
        return random.random(self.population) < chance


class WorldGrid(LocalGrid):
    """The nodes of an engine, as a strategy sees them in one run.

    `on_reply` hears what each node sent, and so nothing of a dropout. `folders` are the silos'.
    """

    def __init__(
        self,
        world: World,
        seed: int,
        train: Train,
        on_reply: Callable[[int, RecordDict | Error], None] = lambda *_: None,
        folders: Sequence[Path] = (),
    ) -> None:
        super().__init__([], self._replies)
        self._world, self._seed, self._train, self._on_reply = world, seed, train, on_reply
        self._nodes = {n: Node(n, seed, folder=folder) for n, folder in enumerate(folders)}
        self.begin_round(1)

    def begin_round(self, server_round: int) -> None:
        online = self._world.online(self._seed, server_round)
        self._drops_out = self._world.drops_out(self._seed, server_round)
        if self._world.dropouts_are_away and not self._drops_out[online].all():
            online = online[~self._drops_out[online]]
        self.node_ids = (online + FIRST_NODE_ID).tolist()

    def wake(self) -> bool:
        """Have this round's dropouts answer after all, and return whether there were any."""
        silent, self._drops_out = self._drops_out, np.zeros_like(self._drops_out)
        return bool(silent.any())

    def _replies(self, messages: list[Message]) -> Iterator[Message]:
        # Nodes with the same request train in one call. Only an app's own strategy sends several.
        requests: dict[int, dict[int, Message]] = defaultdict(dict)
        for message in messages:
            partition = message.metadata.dst_node_id - FIRST_NODE_ID
            if self._drops_out[partition]:
                yield Message(
                    Error(flower.ErrorCode.NODE_UNAVAILABLE, "Dropped out."), reply_to=message
                )
            else:
                requests[id(message.content)][partition] = message
        for working in requests.values():
            nodes = [self._nodes.setdefault(each, Node(each, self._seed)) for each in working]
            replies = self._train(next(iter(working.values())).content, nodes)
            for message, reply in zip(working.values(), replies, strict=True):
                self._on_reply(message.metadata.dst_node_id, reply)
                yield Message(reply, reply_to=message)
