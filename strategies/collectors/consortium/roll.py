"""Which node is which silo. A node is greeted before it is asked anything, and again if it fails.

Nothing here bears on ε. A wrong answer can only spoil a round.
"""

import math
import socket
import time
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from flwr.app import Message, RecordDict
from flwr.serverapp import Grid

from fl_dpftrl.silos import protocol
from fl_dpftrl.silos.consortium import masks
from fl_dpftrl.silos.consortium.calls import Call
from fl_dpftrl.silos.folder.membership import Consortium
from fl_dpftrl.strategies.collectors.consortium import requests
from fl_dpftrl.strategies.collectors.consortium.pace import Pace
from fl_dpftrl.strategies.run.operator_log import log, shortened
from fl_dpftrl.strategies.run.state import TrainingState
from fl_dpftrl.strategies.run.store import Store
from fl_dpftrl.strategies.selection.history import Nodes
from fl_dpftrl.strategies.selection.waiting import Patience
from fl_dpftrl.strategies.transport.exchange import exchange
from fl_dpftrl.strategies.transport.messages import Batch, Envelope

STRANGER = "it is no silo of this consortium"
_ASKS, _NAMES_SHOWN = 3, 10
_POLL_SECONDS, _LONGEST_PAUSE = 0.25, 600.0
_FAREWELL_SECONDS = 120.0


@dataclass(frozen=True)
class Member:
    name: str
    nonce: str


class Greeting:
    """A call that asks whether a silo would answer, and has it prove which silo it is."""

    def __init__(self, consortium: Consortium, call: Call) -> None:
        self._keys, self._key = consortium.keys, X25519PrivateKey.generate()
        challenge = self._key.public_key().public_bytes_raw()
        self.call = replace(call, asker=socket.gethostname(), challenge=challenge)

    def member(self, content: RecordDict | str) -> Member | None:
        word = _word(content, "greeting")
        name, nonce = str(word.get("name")), str(word.get("nonce"))
        public = self._keys.get(name)
        if public and word.get("proof") == masks.proof(self._key, public, public, nonce.encode()):
            return Member(name, nonce)
        return None


class Roll:
    """The courier of a consortium. A request waits `patience.timeout` for a silo to come back."""

    def __init__(self, consortium: Consortium, patience: Patience, store: Store) -> None:
        self.consortium, self._patience, self._store = consortium, patience, store
        self.members: dict[int, Member] = {}
        self.refusals: dict[int, str] = {}
        self._greet_after: dict[int, float] = {}
        self._pace, self._silent = Pace(), set[int]()
        self._greeting: tuple[Call, Envelope] | None = None

    def connected(self, grid: Grid, state: TrainingState, envelope: Envelope) -> Nodes:
        call = requests.greeting(self.consortium, state, envelope.question)
        # What a silo would refuse depends on what is asked, and not on the round.
        if not self._greeting or _subject(self._greeting[0]) != _subject(call):
            self.members, self.refusals, self._greet_after = {}, {}, {}
        self._greeting = call, envelope
        self._call(grid)
        return {member.name.encode(): node for node, member in self.members.items()}

    @property
    def doubled(self) -> list[str]:
        counts = Counter(member.name for member in self.members.values())
        return [name for name, count in counts.items() if count > 1]

    def deliver(
        self, grid: Grid, messages: Iterable[Message], batch: Batch | None, timeout: float | None
    ) -> Iterator[Message]:
        """The same request gets the same bytes again, so asking again is free."""
        if batch is None:
            raise RuntimeError("A consortium's silos answer only a round that is configured.")
        # A stored request can name a silo that has not come back since the server stopped.
        owing = set(Call.of(batch.messages[0]).roster if batch.messages else ())
        messages, seconds = list(messages), math.inf if timeout is None else timeout
        for attempt in range(1, _ASKS + 1):
            asked = {
                m.metadata.dst_node_id: self.members.get(m.metadata.dst_node_id) for m in messages
            }
            errors: list[Message] = []
            self._awaiting(owing)
            for reply in self._replies(grid, batch, messages, seconds, owing):
                if reply.has_error():
                    errors.append(reply)
                    continue
                if batch.answers(reply) and (member := asked.pop(reply.metadata.src_node_id, None)):
                    owing.discard(member.name)
                    self._awaiting(owing)
                yield reply
                del reply  # Before the next one arrives.
            for node in asked:
                self.members.pop(node, None)
            if not owing or attempt == _ASKS:
                break
            log.warning(
                "Waiting to ask %s again, for up to %g s. %s",
                *(_listed(owing), self._patience.timeout),
                shortened(errors[0].error.reason or "") if errors else "No reply came.",
            )
            if not (messages := [batch.again(node) for node in self._returned(grid, owing)]):
                break
        self._awaiting(())
        if owing:  # An error that a repeat has made good is no problem of the round.
            yield from errors

    def farewell(self, grid: Grid, state: TrainingState, envelope: Envelope) -> str | None:
        """A silo that is away now can close the run itself."""
        if (call := requests.farewell(state)) is None:
            return None
        batch = envelope.batch(call.server_round, call.entries(), list(grid.get_node_ids()))
        seconds = min(
            _FAREWELL_SECONDS if envelope.timeout is None else envelope.timeout, _FAREWELL_SECONDS
        )
        replies = batch.first_replies(exchange(grid, batch.messages, seconds))
        told = {_word(content, "ended").get("name") for _, content in replies}
        if untold := [name for name in self.consortium.keys if name not in told]:
            log.warning(
                "%s could not be told that the run is over, and may still hold its sums. There, "
                "`fl-dpftrl silo close FOLDER %s` deletes them.",
                *(", ".join(untold), call.run),
            )
        return call.kind

    def _returned(self, grid: Grid, owing: set[str]) -> list[int]:
        """The nodes of those silos, once all are back or the wait is over."""
        deadline = time.monotonic() + self._patience.timeout
        while True:
            self._call(grid)
            back = {m.name: node for node, m in self.members.items() if m.name in owing}
            if back.keys() == owing or time.monotonic() >= deadline:
                return list(back.values())
            self._awaiting(owing - back.keys())
            time.sleep(_POLL_SECONDS)

    def _call(self, grid: Grid) -> None:
        online = self._online(grid)
        now, before = time.monotonic(), set(self.members)
        self._greet(grid, [n for n in online - before if self._greet_after.get(n, 0) <= now])
        # A silo that has restarted leaves its old id behind for a while. Only a twin answers.
        doubled = self.doubled
        if before != set(self.members):
            self._greet(grid, [n for n in before if self.members[n].name in doubled])
        self._online(grid)  # A node that died before its greeting has refused nothing.

    def _online(self, grid: Grid) -> set[int]:
        """All that is known of the other nodes is forgotten, since they come back as new."""
        online = set(grid.get_node_ids())
        self.members = {node: m for node, m in self.members.items() if node in online}
        self.refusals = {node: why for node, why in self.refusals.items() if node in online}
        self._greet_after = {node: t for node, t in self._greet_after.items() if node in online}
        self._silent &= online
        return online

    def _greet(self, grid: Grid, nodes: list[int]) -> None:
        if not (nodes and self._greeting):
            return
        greeting, envelope = Greeting(self.consortium, self._greeting[0]), self._greeting[1]
        batch = envelope.batch(greeting.call.server_round, greeting.call.entries(), sorted(nodes))
        unmet = self.consortium.keys.keys() - {m.name for m in self.members.values()}
        timeout = math.inf if envelope.timeout is None else envelope.timeout
        if self._silent >= {*nodes}:  # Or a node that hangs would hold up every round.
            timeout = min(timeout, self._patience.full_timeout + 3 * self._pace.slowest)
        began, answers = time.monotonic(), dict[int | str, Member | str]()
        self._awaiting(unmet)
        replies = self._replies(grid, batch, list(batch.messages), timeout, unmet)
        for sender, content in batch.first_replies(replies):
            reason = content if isinstance(content, str) else STRANGER
            answers[sender] = answer = greeting.member(content) or reason
            if isinstance(answer, Member):
                unmet.discard(answer.name)
                self._awaiting(unmet)
        self._awaiting(())
        pause = min(10 * (time.monotonic() - began), _LONGEST_PAUSE)
        for node in nodes:
            answer = answers.get(node, "it did not answer in time")
            known = self.refusals.pop(node, None)
            if isinstance(answer, Member):
                self.members[node] = answer
                continue
            self.members.pop(node, None)
            self.refusals[node] = f"Node {node}: {shortened(answer, 600)}"
            self._greet_after[node] = time.monotonic() + pause * bool(known)
            if self.refusals[node] != known:
                log.warning("%s", self.refusals[node])

    def _replies(
        self, grid: Grid, batch: Batch, messages: list[Message], timeout: float, awaited: set[str]
    ) -> Iterator[Message]:
        """The caller takes silos out of `awaited` as they answer."""

        def late(nodes: set[int], seconds: float) -> None:
            who = _listed(awaited) or f"node {min(nodes)}"
            log.warning("No answer from %s in %.0f s. Asking again.", who, seconds)

        self._silent |= {message.metadata.dst_node_id for message in messages}
        for reply in self._pace.replies(grid, batch, messages, timeout, late):
            self._silent.discard(reply.metadata.src_node_id)
            yield reply
            del reply

    def _awaiting(self, names: Collection[str]) -> None:
        self._store.waiting(f"for {_listed(names)} to answer" if names else None)


def _listed(names: Collection[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN:,} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(sorted(names)[:_NAMES_SHOWN]) + more


def _subject(call: Call) -> tuple[Any, ...]:
    return call.run, call.kind, call.keys, call.vector * (call.kind != "round")


def _word(content: RecordDict | str, kind: str) -> dict[str, Any]:
    try:
        return {} if isinstance(content, str) else dict(protocol.marked(content, kind))
    except protocol.UnusableSumError:
        return {}
