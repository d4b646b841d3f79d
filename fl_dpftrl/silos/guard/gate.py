"""Stands in a SuperNode's only line to the SuperLink, and believes nothing that comes down it.

A message of a run that is not approved never reaches the SuperNode, so no bundle is downloaded and
no process is started for it. The bundle that does run is the silo's own copy.
"""

import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from flwr.app import Error, Message

from fl_dpftrl import flower_private as flower
from fl_dpftrl.silos.folder.book import Book
from fl_dpftrl.silos.guard import approvals
from fl_dpftrl.silos.own_log import log

_SERVERS_OWN = "dpftrl."


class Line(NamedTuple):
    """What Flower's connection gives a SuperNode, in Flower's order."""

    node_id: int
    receive: Callable[[], Any]
    send: Callable[[Message, Any, float], tuple[set[str], str]]
    get_run: Callable[[int], Any]
    get_fab: Callable[[str, int], Any]
    pull_object: Callable[[int, str], bytes]
    push_object: Callable[[int, str, str, bytes], None]
    confirm_message_received: Callable[[int, str], None]


class Gate:
    def __init__(self, folder: Path, line: Line) -> None:
        self._folder, self._line, self._name = folder, line, Book(folder).name
        # Each run is asked about once, since a second answer could differ from the first.
        self._runs: dict[int, Any] = {}
        self._admitted: tuple[Any, bytes] = None, b""

    @property
    def line(self) -> Line:
        return self._line._replace(
            receive=self._receive, send=self._send, get_run=self._run, get_fab=self._fab
        )

    def _receive(self) -> Any:
        """The book is read for every message, so a withdrawal holds from the next one."""
        if (received := self._line.receive()) is None:
            return None
        message, run_id = received[0], received[0].metadata.run_id
        if run_id not in self._runs:
            self._runs[run_id] = replace(self._line.get_run(run_id), run_id=run_id)
        try:
            self._admitted = _admit(Book(self._folder), self._runs[run_id])
        except (ValueError, OSError) as error:
            self._refuse(message, error)
            return None
        return received

    def _run(self, run_id: int) -> Any:
        return self._admitted[0]

    def _fab(self, fab_hash: str, run_id: int) -> Any:
        run, data = self._admitted
        return flower.Fab(run.fab_hash, data, {})

    def _refuse(self, message: Message, error: Exception) -> None:
        log.warning(
            "Silo %r refuses Flower's run %d: %s", self._name, message.metadata.run_id, error
        )
        refusal = Error(flower.ErrorCode.INVALID_FAB, f"Silo {self._name!r} refuses: {error}")
        try:
            self._send_whole(Message(refusal, reply_to=message), 0.0)
        except Exception as failure:  # A reply that is lost does not end a SuperNode.
            log.warning("The refusal did not reach the SuperLink: %r", failure)

    def _send(self, reply: Message, tree: Any, seconds: float) -> tuple[set[str], str]:
        """Flower would send the text of the app's exception, which can quote a record."""
        ours = rf"<class '[\w.]+'>:<'Silo {re.escape(repr(self._name))} refuses: "
        if not reply.has_error() or re.match(ours, reply.error.reason or ""):
            return self._line.send(reply, tree, seconds)
        reason = f"The app failed in silo {self._name!r}. The silo's own log says why."
        log.warning("The app's error stays in the silo: %a", reply.error.reason)
        bare = flower.make_message(reply.metadata, error=Error(reply.error.code, reason))
        return set(), self._send_whole(bare, seconds)

    def _send_whole(self, error: Message, seconds: float) -> str:
        """An error is a single object."""
        flower.set_message_id(error, error.object_id)
        wanted, session = self._line.send(error, flower.get_object_tree(error), seconds)
        if wanted:
            self._line.push_object(error.metadata.run_id, session, error.object_id, error.deflate())
        return session


def _admit(book: Book, run: Any) -> tuple[Any, bytes]:
    """The run as the ClientApp will see it, and its bundle.

    The hash covers none of a run's other fields. Flower makes the path of the code from the app's
    id and version, and picks the program that runs it by the task's type.
    """
    bundle = approvals.approved(book, run.fab_hash)
    if run.primary_task_type != flower.TaskType.SERVER_APP:
        raise ValueError("it answers only a ServerApp.")
    for key, value in run.override_config.items():
        if not key.startswith(_SERVERS_OWN) and bundle.config.get(key) != value:
            raise ValueError(
                f"--run-config changes {key!a:.80}, and may change only the dpftrl table. Put "
                "the value into pyproject.toml, and have that bundle approved."
            )
    own = replace(run, fab_id=bundle.app_id, fab_version=bundle.version, override_config={})
    return own, bundle.data
