"""Send a round's messages, and hand on the replies that arrive in time."""

import math
import time
from collections.abc import Iterable, Iterator

from flwr.app import Message
from flwr.serverapp import Grid

from fl_dpftrl.strategies.transport.grids import superlink_behind

_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 0.5
# Flower drops a message, and its reply, when its time to live ends: by default after 12 hours.
_SPARE_TTL, _LONGEST_TTL = 3600.0, 1e9


class RefusedPushError(RuntimeError):
    """The grid took none of a round's messages."""


def exchange(
    grid: Grid, messages: Iterable[Message], timeout: float | None, *, secret_cohort: bool = False
) -> Iterator[Message]:
    """Push `messages` now, and return their replies, to be read one at a time."""
    link = superlink_behind(grid)
    if not (messages := list(messages)):
        return iter(())
    if link:
        link.free_late_replies()
    seconds = _keep_alive(messages, timeout)
    answers = list(grid.push_messages(messages))
    # A SuperLink gives an empty id for a node that has just left. Stopping for that would make a
    # sample more likely to stand if it holds a node that has stayed.
    if not (answers if secret_cohort else any(answers)):
        raise RefusedPushError(
            "The grid accepted none of the messages. No budget was spent on them. Flower's log "
            "gives the cause, such as a model that is too large for a proxy."
        )
    if not (awaited := dict.fromkeys(filter(None, answers))):
        return iter(())
    deadline = time.monotonic() + seconds
    return link.replies(awaited, deadline) if link else _pull(grid, awaited, deadline)


def gather(grid: Grid, messages: list[Message], timeout: float | None) -> list[Message]:
    """All replies at once, as from the grid's `send_and_receive`."""
    if superlink_behind(grid):
        return list(exchange(grid, messages, timeout))
    _keep_alive(messages, timeout)
    return list(grid.send_and_receive(messages, timeout=timeout))


def _keep_alive(messages: list[Message], timeout: float | None) -> float:
    seconds = math.inf if timeout is None else timeout
    for message in messages:
        message.metadata.ttl = max(message.metadata.ttl, min(seconds + _SPARE_TTL, _LONGEST_TTL))
    return seconds


def _pull(grid: Grid, awaited: dict[str, None], deadline: float) -> Iterator[Message]:
    """For a grid in this process, whose replies are whole as soon as they are there."""

    def pull(message_ids: list[str]) -> Iterator[Message]:
        for reply in grid.pull_messages(message_ids):
            awaited.pop(reply.metadata.reply_to_message_id, None)
            yield reply
            del reply  # Before the next one is made.

    # A grid that makes each reply when it is asked for it then holds only one.
    for message_id in list(awaited):
        if message_id in awaited and time.monotonic() < deadline:
            yield from pull([message_id])
        if message_id in awaited:
            break
    pause, last = _FIRST_PAUSE, False
    while awaited and not last:
        last = time.monotonic() >= deadline
        yield from pull(list(awaited))
        if awaited:
            time.sleep(max(0, min(pause, deadline - time.monotonic())))
            pause = min(2 * pause, _LONGEST_PAUSE)
