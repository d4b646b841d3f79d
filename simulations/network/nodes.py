"""A simulated node, and the function that makes nodes answer."""

import functools
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

import numpy as np
from flwr.app import DEFAULT_TTL, Error, Message, MessageType, Metadata, MetricRecord, RecordDict

from fl_dpftrl import flower_private as flower

FIRST_NODE_ID = 2
"""The id of partition 0. Flower keeps the ids below it for itself."""

_OWN = 4  # Keeps this stream of a seed apart from the world's and from local training's.


@dataclass
class Node:
    """A node in the run with this seed. Its `state` lasts from one of its rounds to the next."""

    partition: int
    seed: int
    state: RecordDict | None = None
    folder: Path | None = None
    """A silo's, in a consortium."""

    @property
    def node_id(self) -> int:
        return FIRST_NODE_ID + self.partition

    @functools.cached_property
    def own_seed(self) -> int:
        """A seed that differs between nodes and between runs. No message holds it."""
        return int(np.random.SeedSequence([self.seed, _OWN, self.partition]).generate_state(1)[0])


Train: TypeAlias = Callable[[RecordDict, Sequence[Node]], Iterable[RecordDict | Error]]
"""`train(request, nodes)`: send one request to those nodes, and give their replies in order."""


def train_message(content: RecordDict, node_id: int, run_id: int = 1, name: str = "") -> Message:
    """Spell out the metadata, which Flower otherwise takes from the process's own runtime."""
    metadata = Metadata(
        run_id=run_id,
        message_id=name,
        src_node_id=flower.SUPERLINK_NODE_ID,
        dst_node_id=node_id,
        reply_to_message_id="",
        group_id="",
        created_at=time.time(),
        ttl=DEFAULT_TTL,
        message_type=MessageType.TRAIN,
    )
    message: Message = flower.make_message(metadata, content)
    return message


@functools.cache
def weighing(examples: float) -> MetricRecord:
    """FedAvg weighs by "num-examples". Flower's accountant needs equal weights: "nodes"."""
    return MetricRecord({"num-examples": examples, "nodes": 1})
