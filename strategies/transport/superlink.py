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

from fl_dpftrl import flower_private as flower

_FIRST_PAUSE, _PAUSE = 0.05, 0.5
_NEEDED = {
    "ConfirmMessageReceivedRequest": "node run_id message_object_id",
    "ErrorCode": "REPLY_MESSAGE_UNAVAILABLE",
    "ObjectTree": "object_id children",
    "PullAppMessagesRequest": "message_ids",
    "PullAppMessagesResponse": "messages_list message_object_trees",
    "PullObjectRequest": "node run_id object_id",
    "PullObjectResponse": "object_available object_content object_found",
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
    """One grid's calls. It checks at once that Flower has every name that they need."""

    def __init__(self, grid: Any) -> None:
        self._client = flower.client_of(grid)
        self._caller = {"node": grid.node, "run_id": grid.run.run_id}
        flower.require(self._client, "PullMessages PullObject ConfirmMessageReceived")
        flower.require(flower, "inflate_object_from_contents make_message metadata_from_proto")
        flower.require(flower, "pull_objects")
        for kind, names in _NEEDED.items():
            owner = getattr(flower, kind)
            flower.require(owner if kind == "ErrorCode" else owner(), names)
        self.unanswered: set[str] = set()
        self.unread: list[_Announced] = []

    def replies(self, message_ids: Collection[str], deadline: float) -> Iterator[Message]:
        return _Inbox(self, message_ids, deadline).replies()

    def free_late_replies(self) -> None:
        """The SuperLink would keep each for good. One that is still going up waits its turn."""
        late, self.unread = [*self.unread, *self.announcements(self.unanswered)], []
        for reply in late:
            if (last := self.pull(reply.objects[0])).object_found and not last.object_available:
                self.unread.append(reply)
            else:
                self.confirm(reply)

    def announcements(self, awaited: set[str]) -> Iterator[_Announced]:
        if not awaited:
            return
        response = self._client.PullMessages(flower.PullAppMessagesRequest(message_ids=awaited))
        for head, tree in zip(response.messages_list, response.message_object_trees, strict=True):
            if head.metadata.reply_to_message_id in awaited:
                awaited.remove(head.metadata.reply_to_message_id)
                metadata = flower.metadata_from_proto(head.metadata)
                yield _Announced(metadata, _last_uploaded_first(tree))

    def pull(self, object_id: str) -> Any:
        request = flower.PullObjectRequest(object_id=object_id, **self._caller)
        return self._client.PullObject(request)

    def confirm(self, reply: _Announced) -> None:
        """The SuperLink then frees the objects."""
        receipt = {"message_object_id": reply.metadata.message_id, **self._caller}
        self._client.ConfirmMessageReceived(flower.ConfirmMessageReceivedRequest(**receipt))


class _Inbox:
    """The replies to `message_ids` until `deadline`, which is on the clock of `time.monotonic`."""

    def __init__(self, link: SuperLink, message_ids: Collection[str], deadline: float) -> None:
        self._link, self._awaited = link, set(message_ids)
        self._announced: list[_Announced] = []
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
                del message  # Before the next one is read.
                if not (unread := unread - 1):
                    return
            for reply in watcher.result():
                if not reply.read and (late := self._download(reply)) is not None:
                    yield self._decode(reply, late)
        finally:
            self._done.set()
            thread.shutdown(wait=False)
            self._link.unanswered |= self._awaited
            self._link.unread += [reply for reply in self._announced if not reply.read]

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
        pause, last = 0.0, False
        while not last:
            left = self._deadline - time.monotonic()
            if self._done.wait(max(0, min(pause, left))):
                return []
            pause, last = min(max(2 * pause, _FIRST_PAUSE), _PAUSE), left <= pause
            for reply in self._link.announcements(self._awaited):
                self._announced.append(reply)
                self._news.put(reply)
        return self._whole([reply for reply in self._announced if not reply.read])

    def _whole(self, replies: list[_Announced]) -> list[_Announced]:
        turns = deque((reply, iter(reply.objects)) for reply in replies)
        whole = []
        while turns and not self._done.is_set():
            reply, unchecked = turn = turns.popleft()
            if (object_id := next(unchecked, None)) is None:
                whole.append(reply)
            elif self._link.pull(object_id).object_available:
                turns.append(turn)
        return whole

    def _download(self, reply: _Announced) -> Any:
        """None while the upload goes on, and no objects if the SuperLink has given up on it."""
        try:
            if reply.missing:
                self._content(reply.missing)
            return flower.pull_objects(reply.objects, self._content)
        except _MissingObjectError as error:
            reply.missing = error.object_id
            return {} if error.lost else None

    def _decode(self, reply: _Announced, contents: dict[str, bytes]) -> Any:
        reply.read, message_id = True, reply.metadata.message_id
        if not contents:
            return _failed(reply.metadata, "the node did not finish its upload")
        self._link.confirm(reply)
        try:
            message = cast(Message, flower.inflate_object_from_contents(message_id, contents))
            contents.clear()  # The message has its own copy.
            if message.has_error():
                return flower.make_message(reply.metadata, error=message.error)
            return flower.make_message(reply.metadata, message.content)
        except Exception as error:  # Malformed bytes raise any kind, and nothing else runs here.
            return _failed(reply.metadata, f"Flower could not decode the reply: {error!r}")

    def _content(self, object_id: str) -> bytes:
        response = self._link.pull(object_id)
        if not response.object_available:
            raise _MissingObjectError(object_id, lost=not response.object_found)
        return cast(bytes, response.object_content)


def _last_uploaded_first(tree: Any) -> list[str]:
    """The arrays' chunks lie deepest in the tree, take the time, and go up in order."""
    nodes = [tree]
    for node in nodes:
        nodes += node.children
    return list(dict.fromkeys(node.object_id for node in reversed(nodes)))


def _failed(metadata: Metadata, reason: str) -> Any:
    return flower.make_message(
        metadata, error=Error(flower.ErrorCode.REPLY_MESSAGE_UNAVAILABLE, reason)
    )
