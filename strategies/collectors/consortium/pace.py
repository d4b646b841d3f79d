"""Sends a message again to a node that stays silent.

Flower hands a message out once. If the node restarts before the SuperLink misses it, or an upload
fails, nobody is told. A silo that is only slow loses nothing by a repeat: it finishes its work, and
gives the same reply again.
"""

import time
from collections.abc import Callable, Iterator

from flwr.app import Message
from flwr.serverapp import Grid

from fl_dpftrl.strategies.transport.exchange import exchange
from fl_dpftrl.strategies.transport.messages import Batch, senders

# A SuperLink reports a node that has died within 60 s.
FIRST_WAIT = 90.0


class Pace:
    def __init__(self) -> None:
        self.slowest = 0.0
        """The longest that an answer has taken."""

    def replies(
        self,
        grid: Grid,
        batch: Batch,
        messages: list[Message],
        timeout: float,
        late: Callable[[set[int], float], None],
    ) -> Iterator[Message]:
        """`late` hears which nodes are asked again, and after how many seconds."""
        waited, wait = 0.0, max(FIRST_WAIT, 3 * self.slowest)
        while True:
            silent, sender = {m.metadata.dst_node_id for m in messages}, senders(messages)
            sent, last = time.monotonic(), waited + 2 * wait > timeout
            for reply in exchange(grid, messages, timeout - waited if last else wait):
                silent.discard(sender(reply.metadata))
                if reply.has_content():
                    self.slowest = max(self.slowest, time.monotonic() - sent)
                yield reply
                del reply  # Before the next one arrives.
            if last or not (silent := silent.intersection(grid.get_node_ids())):
                return
            waited, wait = waited + wait, 2 * wait
            late(silent, waited)
            messages = [batch.again(node) for node in sorted(silent)]
