"""Flower's messages: who is connected, which replies answer ours, and what they hold."""

import secrets
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache

from flwr.app import (
    ArrayRecord,
    ConfigRecord,
    Message,
    MessageType,
    Metadata,
    MetricRecord,
    RecordDict,
)
from flwr.serverapp import Grid

from fl_dpftrl import flower_private
from fl_dpftrl.strategies.model.layout import UnusableReplyError
from fl_dpftrl.strategies.run.collector import Config, Question, Reply
from fl_dpftrl.strategies.selection.history import Nodes

_HANDLERS = {
    "round": MessageType.TRAIN,
    "statistics": MessageType.QUERY,
    "scores": MessageType.EVALUATE,
}


def connected_nodes(grid: Grid) -> Nodes:
    if type(grid).get_nodes is Grid.get_nodes:  # It would only wrap the ids, slowly.
        return {node_id: node_id for node_id in grid.get_node_ids()}
    return {node.public_key or node.node_id: node.node_id for node in grid.get_nodes()}


class Batch:
    """One message for each node, marked so that replies to an earlier attempt do not match."""

    def __init__(
        self, server_round: int, content: RecordDict, node_ids: Collection[int], message_type: str
    ) -> None:
        self._group_id = (
            f"{server_round}-{secrets.token_hex(8)}"  # A SuperNode logs it as the round.
        )
        self._content, self._message_type, self.node_ids = content, message_type, node_ids
        self.messages: list[Message] = []
        self._awaited: dict[int, Message] = {}
        for node_id in node_ids:
            self.again(node_id)

    def again(self, node_id: int) -> Message:
        """One more message, whose reply takes the place of any that the node still owes."""
        message = Message(self._content, node_id, self._message_type, group_id=self._group_id)
        self.messages.append(message)
        self._awaited[node_id] = message
        return message

    def answers(self, reply: Message) -> bool:
        return reply.has_content() and reply.metadata.group_id == self._group_id

    def _claim(self, reply: Metadata) -> bool:
        """True for the first reply to each message, and for nothing else."""
        node_id = reply.src_node_id
        sent = self._awaited.get(node_id)
        if sent is None or reply.group_id != self._group_id:
            return False
        # The grid stamps the id when it pushes the message, unless it pushes a copy.
        if (message_id := sent.metadata.message_id) and reply.reply_to_message_id != message_id:
            return False
        del self._awaited[node_id]
        return True

    def first_replies(self, replies: Iterable[Message]) -> Iterator[Reply]:
        """The content of the first reply to each message, and for each other why it is none."""
        sender = senders(self.messages)
        for reply in replies:
            first, node = self._claim(reply.metadata), sender(reply.metadata)
            if reply.has_error():
                yield Reply(node, f"error {reply.error.code}: {reply.error.reason}")
            else:
                yield Reply(node, reply.content if first else "a repeat, or not asked for")
            del reply  # Before the next one arrives.


@dataclass(frozen=True, repr=False)
class Envelope:
    """All of a request but our entries in its config, which make it a round or a question."""

    records: Mapping[str, ArrayRecord]
    config: Config
    timeout: float | None
    question: Question | None = None
    config_name: str = "config"

    def batch(self, server_round: int, entries: Config, node_ids: Collection[int]) -> Batch:
        content = RecordDict(
            {**self.records, self.config_name: ConfigRecord({**self.config, **entries})}
        )
        kind = self.question.kind if self.question else "round"
        return Batch(server_round, content, node_ids, _HANDLERS[kind])


def senders(sent: Iterable[Message]) -> Callable[[Metadata], int]:
    """Gives the node that a reply speaks for. The SuperLink reports a dropout under its own id."""
    superlink: int = flower_private.SUPERLINK_NODE_ID
    asked = cache(lambda: {m.metadata.message_id: m.metadata.dst_node_id for m in sent})

    def sender(reply: Metadata) -> int:
        if reply.src_node_id != superlink:
            return reply.src_node_id
        return asked().get(reply.reply_to_message_id, superlink)

    return sender


def arrays_of(content: RecordDict) -> ArrayRecord:
    records = [record for record in content.values() if isinstance(record, ArrayRecord)]
    if len(records) != 1:
        raise UnusableReplyError(f"the reply must hold one ArrayRecord, and holds {len(records)}")
    return records[0]


def metrics_of(content: RecordDict) -> dict[str, object]:
    records = [record for record in content.values() if isinstance(record, MetricRecord)]
    return {name: value for record in records for name, value in record.items()}
