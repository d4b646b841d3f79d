"""A Flower `Grid` whose nodes live in this process, so that any strategy runs without Ray."""

import itertools
from collections.abc import Callable, Iterable
from typing import Any

from flwr.app import Message, RecordDict
from flwr.serverapp import Grid

from fl_dpftrl import flower_private as flower

_RUN_ID = 1

Respond = Callable[[list[Message]], Iterable[Message]]


class LocalGrid(Grid):
    """Hands each batch of messages to `respond`, which returns or yields the replies that arrive.

    `node_ids` are the connected nodes, and may be changed between rounds. A message that `respond`
    does not answer has timed out: call `start(timeout=0)` so as not to wait for it.
    """

    def __init__(self, node_ids: Iterable[int], respond: Respond) -> None:
        self.node_ids = list(node_ids)
        self._respond = respond
        self._pushed: list[Message] = []
        self._message_numbers = itertools.count()
        self._run = flower.Run.create_empty(_RUN_ID)
        flower.act_as_server(_RUN_ID)

    def set_run(self, run: Any) -> None:
        self._run = run

    @property
    def run(self) -> Any:
        return self._run

    def create_message(
        self,
        content: RecordDict,
        message_type: str,
        dst_node_id: int,
        group_id: str,
        ttl: float | None = None,
    ) -> Message:
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)

    def get_node_ids(self) -> list[int]:
        return list(self.node_ids)

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        batch = list(messages)
        for message in batch:
            flower.set_message_id(message, f"m{next(self._message_numbers)}")
        self._pushed += batch
        return [message.metadata.message_id for message in batch]

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        """Answer everything pushed so far in one batch, so that a cohort trains in one call."""
        batch, self._pushed = self._pushed, []
        return self._respond(batch) if batch else []

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        return list(self.pull_messages(self.push_messages(messages)))
