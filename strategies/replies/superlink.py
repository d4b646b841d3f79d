"""Replies from a SuperLink, each of which counts or not on its own timing.

A SuperNode announces a reply, and then uploads it as a tree of objects. Flower's `pull_messages`
waits for every announced upload, so that one slow node would decide which other replies are seen
before the deadline. This module makes the same calls itself, and never waits for an upload:

- A watcher thread collects the announcements, last of all at the deadline. It then checks which of
  the unread replies are whole, an object of each in turn, so that a large one holds up no other.
- The caller's thread reads whole replies one at a time, however long that takes.

So a reply that is whole at the deadline always counts, and one announced later never does. Only an
upload that ends during the watcher's check can go either way, which the statement names.
"""

import queue
import threading
import time
from collections import deque
from collections.abc import Collection, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, cast

from flwr.app import Error, Message, Metadata
from flwr.app.message import make_message
from flwr.common.constant import ErrorCode
from flwr.common.serde_utils import metadata_from_proto
from flwr.proto.message_pb2 import (
    ConfirmMessageReceivedRequest,
    ObjectTree,
    PullObjectRequest,
    PullObjectResponse,
)
from flwr.proto.runtime_pb2 import PullAppMessagesRequest, PullAppMessagesResponse
from flwr.supercore.inflatable.inflatable_utils import inflate_object_from_contents, pull_objects

_FIRST_PAUSE, _PAUSE = 0.05, 0.5
_FIELDS: dict[type, str] = {
    ConfirmMessageReceivedRequest: "node run_id message_object_id",
    ObjectTree: "object_id children",
    PullAppMessagesRequest: "message_ids",
    PullAppMessagesResponse: "messages_list message_object_trees",
    PullObjectRequest: "node run_id object_id",
    PullObjectResponse: "object_available object_content object_found",
}


@dataclass(eq=False)
class _Announced:
    """The SuperLink has checked `metadata`. The copy inside the upload is the node's own word."""

    metadata: Metadata
    objects: list[str]
    """Those that are uploaded last come first."""
    missing: str | None = None
    read: bool = False


class _MissingObjectError(Exception):
    def __init__(self, object_id: str, lost: bool) -> None:
        self.object_id, self.lost = object_id, lost


class SuperLink:
    """Raises an AttributeError at once if Flower has renamed anything that an inbox needs."""

    def __init__(self, grid: Any) -> None:
        self.client, self.caller = (
            grid._runtime_client,
            {"node": grid.node, "run_id": grid.run.run_id},
        )
        for name in ("PullMessages", "PullObject", "ConfirmMessageReceived"):
            getattr(self.client, name)
        for kind, names in _FIELDS.items():
            for name in names.split():
                getattr(kind(), name)

    def replies(self, message_ids: Collection[str], deadline: float) -> Iterator[Message]:
        return _Inbox(self, message_ids, deadline).replies()


class _Inbox:
    """The replies to `message_ids` until `deadline`, which is on the clock of `time.monotonic`."""

    def __init__(self, link: SuperLink, message_ids: Collection[str], deadline: float) -> None:
        self._client, self._caller = link.client, link.caller
        self._message_ids, self._deadline = message_ids, deadline
        self._news: queue.SimpleQueue[_Announced] = queue.SimpleQueue()
        self._done = threading.Event()

    def replies(self) -> Iterator[Message]:
        thread = ThreadPoolExecutor(1, "fl-dpftrl watcher")
        try:
            watcher = thread.submit(self._watch)
            unread = len(self._message_ids)
            for message in self._read_until_deadline(watcher):
                yield message
                if not (unread := unread - 1):
                    return
            for reply in watcher.result():
                if not reply.read and (late := self._download(reply)) is not None:
                    yield self._decode(reply, late)
        finally:
            self._done.set()
            thread.shutdown(wait=False)

    def _read_until_deadline(self, watcher: Future[list[_Announced]]) -> Iterator[Message]:
        uploading: deque[_Announced] = deque()
        pause = _PAUSE
        while time.monotonic() < self._deadline and not watcher.done():
            try:
                reply = self._news.get(timeout=pause)
            except queue.Empty:
                pause = _PAUSE
                if not uploading:
                    continue
                reply = uploading.popleft()
            contents = self._download(reply)
            if contents is None:
                uploading.append(reply)
            elif time.monotonic() < self._deadline:  # Otherwise the watcher decides.
                pause = 0.0
                yield self._decode(reply, contents)

    def _watch(self) -> list[_Announced]:
        """The unread replies that are whole at the deadline."""
        awaited, announced = set(self._message_ids), list[_Announced]()
        pause, last = 0.0, False
        while not last:
            left = self._deadline - time.monotonic()
            if self._done.wait(max(0, min(pause, left))):
                return []
            pause, last = min(max(2 * pause, _FIRST_PAUSE), _PAUSE), left <= pause
            if awaited:
                for reply in self._announcements(awaited):
                    announced.append(reply)
                    self._news.put(reply)
        return self._whole([reply for reply in announced if not reply.read])

    def _announcements(self, awaited: set[str]) -> Iterator[_Announced]:
        response = self._client.PullMessages(PullAppMessagesRequest(message_ids=awaited))
        for head, tree in zip(response.messages_list, response.message_object_trees, strict=True):
            if head.metadata.reply_to_message_id in awaited:
                awaited.remove(head.metadata.reply_to_message_id)
                yield _Announced(metadata_from_proto(head.metadata), _last_uploaded_first(tree))

    def _whole(self, replies: list[_Announced]) -> list[_Announced]:
        turns = deque((reply, iter(reply.objects)) for reply in replies)
        whole = []
        while turns and not self._done.is_set():
            reply, unchecked = turn = turns.popleft()
            if (object_id := next(unchecked, None)) is None:
                whole.append(reply)
            elif self._pull(object_id).object_available:
                turns.append(turn)
        return whole

    def _download(self, reply: _Announced) -> dict[str, bytes] | None:
        """None while the upload goes on, and no objects if the SuperLink has given up on it."""
        try:
            if reply.missing:
                self._content(reply.missing)
            return pull_objects(reply.objects, self._content)
        except _MissingObjectError as error:
            reply.missing = error.object_id
            return {} if error.lost else None

    def _decode(self, reply: _Announced, contents: dict[str, bytes]) -> Message:
        reply.read, message_id = True, reply.metadata.message_id
        if not contents:
            return _failed(reply.metadata, "the node did not finish its upload")
        receipt = ConfirmMessageReceivedRequest(message_object_id=message_id, **self._caller)
        self._client.ConfirmMessageReceived(receipt)  # The SuperLink then frees the objects.
        try:
            message = cast(Message, inflate_object_from_contents(message_id, contents))
            if message.has_error():
                return make_message(reply.metadata, error=message.error)
            return make_message(reply.metadata, message.content)
        except Exception as error:  # Malformed bytes raise any kind, and nothing else runs here.
            return _failed(reply.metadata, f"Flower could not decode the reply: {error!r}")

    def _content(self, object_id: str) -> bytes:
        response = self._pull(object_id)
        if not response.object_available:
            raise _MissingObjectError(object_id, lost=not response.object_found)
        return cast(bytes, response.object_content)

    def _pull(self, object_id: str) -> Any:
        return self._client.PullObject(PullObjectRequest(object_id=object_id, **self._caller))


def _last_uploaded_first(tree: ObjectTree) -> list[str]:
    """The arrays' chunks lie deepest in the tree, take the time, and go up in order."""
    nodes = [tree]
    for node in nodes:
        nodes += node.children
    return list(dict.fromkeys(node.object_id for node in reversed(nodes)))


def _failed(metadata: Metadata, reason: str) -> Message:
    return make_message(metadata, error=Error(ErrorCode.REPLY_MESSAGE_UNAVAILABLE, reason))
