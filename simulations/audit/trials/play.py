"""One run of a fresh strategy on scripted nodes."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, Message, MessageType
from flwr.serverapp.strategy import Result, Strategy

from fl_dpftrl.simulations.audit.trials.consortium import is_aside, seated
from fl_dpftrl.simulations.audit.trials.silos import silo_replies
from fl_dpftrl.simulations.audit.trials.stand_in import Values
from fl_dpftrl.simulations.audit.trials.subject import (
    FIRST_ID,
    MAX_COHORT,
    MAX_ROUNDS,
    Answer,
    Reply,
    Subject,
)
from fl_dpftrl.simulations.network.grid import LocalGrid, Respond

_PATIENCE_SECONDS = 0.4


class StoppedError(ValueError):
    """The strategy raised, or kept waiting for nodes or replies."""

    @property
    def quoted(self) -> str:
        """The start of the message, on one line."""
        return ascii(str(self)[:160])[1:-1]


class Stop(BaseException):
    """Ends a run from inside the grid. It passes a strategy's own `except Exception`."""


@contextmanager
def stopping() -> Iterator[None]:
    try:
        yield
    except Stop as stop:
        raise StoppedError(f"The strategy {stop}.") from None
    except Exception as error:  # The strategy is the user's code, and may raise anything.
        raise StoppedError(f"The strategy raised {type(error).__name__}: {error}") from error


@dataclass(frozen=True)
class Transcript:
    changes: Values
    """Each released model minus the one before: a row for each round."""
    asked: list[list[int]]
    looks: int
    strategy: Strategy
    result: Result


def play(
    subject: Subject,
    answer: Answer,
    *,
    rounds: int = 0,
    returning: Callable[[int, list[list[int]]], Sequence[int]] = lambda t, asked: (),
    evaluate: bool = False,
    impatient: bool = False,
) -> Transcript:
    """Run the strategy through its own `start`, and read each model from the messages it sends.

    `returning(t, asked)` names the earlier nodes that are connected in round t. New nodes fill up
    the crowd. `impatient` gives up at the first sign that the strategy is waiting.
    """
    model, rounds = subject.model, rounds or subject.rounds
    models: list[Values] = []
    asked: list[list[int]] = []
    connected = list(range(FIRST_ID, FIRST_ID + subject.population))
    silo_ids = list(range(FIRST_ID, FIRST_ID + subject.silos.count)) if subject.silos else []
    latest = model.zeros()

    def begin_round(sent: Values) -> None:
        if len(asked) >= (rounds or MAX_ROUNDS):
            raise Stop(f"sent more than {len(asked):,} rounds of training messages")
        models.append(sent)
        asked.append([])

    def ask(unit: int) -> Reply | None:
        asked[-1].append(unit)
        return answer(len(asked) - 1, len(asked[-1]) - 1, unit)

    def end_round() -> None:
        known = returning(len(asked), asked)
        first = FIRST_ID + len(asked) * subject.population
        connected[:] = [*known, *range(first, first + subject.crowd - len(known))]
        grid.node_ids = silo_ids or connected

    def respond(messages: list[Message]) -> Iterator[Message]:
        if not is_training(messages[0]):
            for message in messages if evaluate else ():
                yield Message(subject.evaluation(), reply_to=message)
            return
        if silos and is_aside(messages[0]):
            yield from silo_replies(silos, model, messages, connected, lambda _: None)
            return
        if len(messages) > MAX_COHORT and not subject.turns:
            raise Stop(f"asked {len(messages):,} nodes in a round, and the limit is {MAX_COHORT:,}")
        begin_round(model.sent_in(messages[0]))
        if silos:
            sums = silo_replies(silos, model, messages, connected, ask)
            end_round()
            yield from sums
            return
        replies = [ask(message.metadata.dst_node_id) for message in messages]
        end_round()
        content = subject.contents(models[-1])
        for message, reply in zip(messages, replies, strict=True):
            if reply is not None:
                yield from (Message(content(reply), reply_to=message) for _ in range(reply.copies))

    def released(done: int, arrays: ArrayRecord) -> None:
        """A round whose sample is empty sends no message."""
        nonlocal latest
        if len(asked) < done:
            begin_round(model.read(latest))
            end_round()
            grid.push_messages([])
        latest = arrays

    strategy = subject.build()
    grid = _WatchedGrid(respond, subject.looks or 2, 0.0 if impatient else _PATIENCE_SECONDS)
    grid.node_ids = silo_ids or connected
    arguments: dict[str, Any] = {"num_rounds": rounds} if rounds else {}
    if subject.turns:
        arguments["evaluate_fn"] = released
    with seated(subject.silos, strategy) as silos, stopping():
        result = strategy.start(grid=grid, initial_arrays=model.zeros(), timeout=0, **arguments)
        if not asked or (rounds and len(asked) < rounds):
            raise Stop(f"sent training messages in only {len(asked)} rounds")
        models.append(model.read(result.arrays) if result.arrays else models[-1])
    return Transcript(np.diff(models, axis=0), asked, grid.most_looks, strategy, result)


def is_training(message: Message) -> bool:
    return message.metadata.message_type.startswith(MessageType.TRAIN)


class _WatchedGrid(LocalGrid):
    """Ends the run when the strategy keeps asking for nodes or replies that will never come."""

    def __init__(self, respond: Respond, allowed_looks: int, patience: float) -> None:
        super().__init__((), respond)
        self._allowed_looks, self._patience = allowed_looks, patience
        self._looks = self.most_looks = 0
        self._first_look = 0.0
        self._pulled: set[str] = set()

    def get_node_ids(self) -> list[int]:
        self._look(f"kept waiting for nodes, with {len(self.node_ids):,} connected")
        return super().get_node_ids()

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        self._looks, self._pulled = 0, set()
        return super().push_messages(messages)

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        wanted = list(message_ids)
        if wanted and wanted[0] in self._pulled:
            self._look("kept waiting for replies after its timeout")
        self._pulled.update(wanted)
        return super().pull_messages(wanted)

    def _look(self, complaint: str) -> None:
        now = time.monotonic()
        if not self._looks:
            self._first_look = now
        self._looks += 1
        self.most_looks = max(self.most_looks, self._looks)
        if self._looks > self._allowed_looks and now - self._first_look >= self._patience:
            raise Stop(complaint)
