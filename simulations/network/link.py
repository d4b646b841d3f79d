"""Flower's own `HttpGrid` and SuperLink state in one process, with scripted nodes and no socket.

A SuperNode announces a reply and then uploads it, and only this grid shows the time between the
two. The module rests on Flower's private names, so import it on use and expect it to say
that one has changed.
"""

import math
import sched
import secrets
import threading
from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from types import SimpleNamespace
from typing import Any

from flwr.app import Error, Message, RecordDict

from fl_dpftrl import flower_private as flower

_HANDLERS: dict[str, Callable[..., Any]] = {
    "GetNodes": flower.get_nodes,
    "PushMessages": flower.push_messages,
    "PushObject": flower.push_object,
    "PullMessages": flower.pull_messages,
    "PullObject": flower.pull_object,
    "ConfirmMessageReceived": flower.confirm_message_received,
}
_HEARTBEAT_SECONDS = 3600


class Link:
    """A SuperLink with `nodes` nodes online. Give `grid` to a strategy.

    `on_push(link, messages)` runs after each push, and scripts the replies with `answer`. No thread
    plays the nodes: whatever is due happens just before the server's next call. So the server
    finds exactly what the script says for that moment, however busy the machine is. `on_call()`
    runs before each of its calls.
    """

    def __init__(
        self,
        nodes: int,
        on_push: Callable[["Link", list[Message]], None],
        on_call: Callable[[], None] = lambda: None,
    ) -> None:
        self.calls: Counter[str] = Counter()
        """How often the server has made each call of the Runtime API, such as "PullMessages"."""
        self.fetched: set[str] = set()
        """The ids of the messages whose replies the server has confirmed that it holds."""
        self._on_call = on_call
        self._answered: dict[str, str] = {}
        self._unscheduled: list[tuple[Message, float, float]] = []
        self._script = sched.scheduler()
        self._lock = threading.RLock()  # Flower fetches objects from several threads.
        self._state = state = flower.InMemoryLinkState(
            flower.NoOpFederationManager(), flower.InMemoryObjectStore()
        )
        self._run_id = state.create_run(
            "app",
            "1",
            "hash",
            {},
            flower.NOOP_FEDERATION_ID,
            None,
            flower.NOOP_FLWR_AID,
            flower.TaskType.SERVER_APP,
        )
        flower.act_as_server(self._run_id)
        self.node_ids = [self._connect() for _ in range(nodes)]

        self.grid = flower.HttpGrid(token="unused")
        self.grid.set_run(state.get_run_info(run_ids=[self._run_id])[0])
        push = self.grid.push_messages

        def push_and_tell(messages: Iterable[Message]) -> Iterable[str]:
            batch = list(messages)
            message_ids: Iterable[str] = push(batch)
            if batch:
                on_push(self, batch)
            return message_ids

        client = SimpleNamespace(**{name: partial(self._call, name) for name in _HANDLERS})
        flower.set_client(self.grid, client)
        self.grid.push_messages = push_and_tell

    def answer(
        self,
        message: Message,
        content: RecordDict | Error,
        after: float = 0.0,
        upload_seconds: float = 0.0,
    ) -> None:
        """Announce a reply `after` seconds on, and end its upload `upload_seconds` later.

        With `math.inf` for the upload, the node has died between the two. The seconds count from
        the server's next call, so that the time spent on making replies shifts nothing.
        """
        reply = Message(content, reply_to=message)
        flower.set_message_id(reply, reply.object_id)
        with self._lock:
            self._answered[reply.metadata.message_id] = message.metadata.message_id
            self._unscheduled.append((reply, after, upload_seconds))

    def _connect(self) -> int:
        key = secrets.token_bytes(32)
        node_id: int = self._state.create_node(
            flower.NOOP_FLWR_AID, flower.NOOP_ACCOUNT_NAME, key, _HEARTBEAT_SECONDS
        )
        self._state.activate_node(node_id, _HEARTBEAT_SECONDS)
        return node_id

    def _announce(self, reply: Message, uploaded_at: float) -> None:
        session = self._state.start_session(self._run_id)
        _, missing = self._state.store_message_and_object_tree(
            flower.remove_content_from_message(reply), flower.get_object_tree(reply), session
        )

        def upload() -> None:
            objects = flower.get_all_nested_objects(reply)
            for name in missing:
                self._state.store_object(self._run_id, session, name, objects[name].deflate())

        if uploaded_at < math.inf:
            self._script.enterabs(uploaded_at, 0, upload)

    def _call(self, name: str, request: Any) -> Any:
        with self._lock:
            self._on_call()
            self.calls[name] += 1
            if name == "ConfirmMessageReceived":
                self.fetched.add(self._answered.pop(request.message_object_id, ""))
            now = self._script.timefunc()
            for reply, after, upload in self._unscheduled:
                self._script.enterabs(now + after, 0, self._announce, (reply, now + after + upload))
            self._unscheduled.clear()
            self._script.run(blocking=False)
            return _HANDLERS[name](request, self._state, flower.Task(run_id=self._run_id))
