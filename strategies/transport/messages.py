"""Flower's messages: who is connected, which replies answer ours, and what they hold."""

import secrets
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import cache

from flwr.app import ArrayRecord, Message, Metadata, MetricRecord, RecordDict
from flwr.serverapp import Grid

from fl_dpftrl import flower_private
from fl_dpftrl.strategies.model.layout import UnusableReplyError
from fl_dpftrl.strategies.run.collector import Reply
from fl_dpftrl.strategies.selection.history import Nodes


def connected_nodes(grid: Grid) -> Nodes:
    if type(grid).get_nodes is Grid.get_nodes:  # It would only wrap the ids, slowly.
        return {node_id: node_id for node_id in grid.get_node_ids()}
    return {node.public_key or node.node_id: node.node_id for node in grid.get_nodes()}


class Batch:
    """One message for each node, marked so that replies to an earlier attempt do not match."""

    def __init__(
        self, server_round: int, content: RecordDict, node_ids: Collection[int], message_type: str
    ) -> None:
        group_id = f"{server_round}-{secrets.token_hex(8)}"  # A SuperNode logs it as the round.
        self.messages = [
            Message(content, node_id, message_type, group_id=group_id) for node_id in node_ids
        ]
        self._group_id = group_id
        self._awaited = dict(zip(node_ids, self.messages, strict=True))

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
