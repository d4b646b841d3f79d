"""Runs a ServerApp until it would begin to train, to learn what it would train with.

The rest of its main function never runs, so it cannot save a model over the user's own. One of our
own strategies is stopped before it opens its state folder.
"""

import inspect
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, NoReturn
from unittest import mock

from flwr.app import Context, Message, MessageType, RecordDict
from flwr.server import History, Server
from flwr.server.workflow import DefaultWorkflow
from flwr.serverapp.strategy import Strategy

from fl_dpftrl import flower_private as flower
from fl_dpftrl.simulations.learners.apps.nodes import AppNodes
from fl_dpftrl.simulations.learners.folders.project import Project
from fl_dpftrl.simulations.learners.folders.questions import statistics_of
from fl_dpftrl.simulations.learners.seeding import as_user
from fl_dpftrl.simulations.network.grid import LocalGrid
from fl_dpftrl.simulations.network.nodes import FIRST_NODE_ID, Node
from fl_dpftrl.simulations.user_functions import UnfitAppError
from fl_dpftrl.strategies.message_api import MessageStrategy
from fl_dpftrl.strategies.run.order import RoundOrder
from fl_dpftrl.strategies.run.questions import Query

# Flower's strategies look twice for a round, and then once a second while they wait.
_MOST_LOOKS, _MOST_SECONDS = 4, 3.0


class _Stop(BaseException):
    """Leaves the ServerApp, past its `except Exception`."""


@dataclass
class Beginning:
    strategy: Any = None
    """Of either API, or None if the app has a loop of its own."""
    arguments: dict[str, Any] = field(default_factory=dict)
    """What the app gave the strategy, under the names that `Strategy.start` has for it."""
    messages: list[Message] = field(default_factory=list)
    """The first training messages of the app's own loop."""
    statistics: dict[str, str] = field(default_factory=dict)
    """What a call of `describe` adds to the config of later messages."""


def too_few(nodes: int) -> NoReturn:
    raise UnfitAppError(
        f"The ServerApp waits for more nodes than the {nodes:,} that are online. Give a larger "
        "population."
    )


@contextmanager
def as_server(name: str, seed: int) -> Iterator[None]:
    """For the ServerApp's code. A private run of its own may have a real state folder."""

    def attach(*_: Any, **__: Any) -> NoReturn:
        raise UnfitAppError(
            "The ServerApp opens a private run where a study cannot take its place, and a study "
            "must not spend that run's budget. Describe the app with an App."
        )

    with mock.patch.object(RoundOrder, "attach", attach), as_user(name, seed):
        yield


class StandIn(LocalGrid):
    """The app's nodes, which answer what a server asks them on the side, such as a query."""

    def __init__(self, nodes: AppNodes, node_ids: Iterable[int] | None = None) -> None:
        everyone = range(FIRST_NODE_ID, FIRST_NODE_ID + nodes.count)
        super().__init__(everyone if node_ids is None else node_ids, self._replies)
        self._nodes = nodes
        self._looks: list[float] = []

    def get_node_ids(self) -> list[int]:
        self._looks.append(time.monotonic())
        if len(self._looks) > _MOST_LOOKS and self._looks[-1] - self._looks[0] > _MOST_SECONDS:
            too_few(len(self.node_ids))
        return super().get_node_ids()

    def _replies(self, messages: list[Message]) -> Iterator[Message]:
        self._looks.clear()
        for message in messages:
            node = Node(message.metadata.dst_node_id - FIRST_NODE_ID, seed=0)
            reply = self._nodes.call(node, message.content, message.metadata.message_type)
            yield Message(reply, reply_to=message)


class _UntilTraining(StandIn):
    def __init__(self, nodes: AppNodes, found: Beginning) -> None:
        super().__init__(nodes)
        self._found = found

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        batch = list(messages)
        if batch and batch[0].metadata.message_type.partition(".")[0] == MessageType.TRAIN:
            self._found.messages = batch
            raise _Stop
        return super().push_messages(batch)


def run_to_training(project: Project, nodes: AppNodes, seed: int) -> Beginning:
    found = Beginning()
    context = Context(1, flower.SUPERLINK_NODE_ID, {}, RecordDict(), dict(project.run_config))
    with _watching(found, nodes), as_server("The ServerApp", seed), suppress(_Stop):
        project.server_app(_UntilTraining(nodes, found), context)
    if found.strategy is None and not found.messages:
        raise ValueError("The ServerApp ended, and had started no strategy and trained no node.")
    return found


@contextmanager
def _watching(found: Beginning, nodes: AppNodes) -> Iterator[None]:
    def watched(method: Callable[..., Any], stops: bool) -> Callable[..., Any]:
        def start(strategy: Any, *values: Any, **named: Any) -> Any:
            call = inspect.signature(method).bind(strategy, *values, **named)
            call.apply_defaults()
            found.strategy = strategy
            found.arguments |= call.arguments | named
            if stops:
                raise _Stop
            return method(strategy, *values, **named)  # A subclass may prepare something first.

        return start

    def first_round(strategy: Any, server_round: int, arrays: Any, config: Any, grid: Any) -> Any:
        found.strategy = strategy
        found.arguments |= {"initial_arrays": arrays, "train_config": config}
        raise _Stop

    def ask(strategy: Any, grid: Any, query: Query[Any], timeout: Any, config: Any) -> Any:
        plan = strategy._run.plan
        if query.kind != "statistics" or not nodes.silos:
            return query.unanswered(plan)
        result, found.statistics = statistics_of(plan, StandIn(nodes), query, config)
        return result

    def fit(server: Server, num_rounds: int, timeout: float | None) -> tuple[History, float]:
        found.strategy, found.arguments = server.strategy, {"num_rounds": num_rounds}
        return History(), 0.0  # Flower ends its thread only if this returns.

    def workflow(self: DefaultWorkflow, grid: Any, context: Any) -> None:
        found.strategy, found.arguments = (
            context.strategy,
            {"num_rounds": context.config.num_rounds},
        )
        raise _Stop

    changes: list[tuple[type, str, Callable[..., Any]]] = [
        (MessageStrategy, "configure_train", first_round),
        (MessageStrategy, "_ask", ask),
        (MessageStrategy, "rehearse", lambda *_, **__: SimpleNamespace(ok=True)),
        (DefaultWorkflow, "__call__", workflow),
        *((kind, "fit", fit) for kind in _family(Server)),
        *(
            (kind, "start", watched(vars(kind)["start"], kind in (Strategy, MessageStrategy)))
            for kind in _family(Strategy)
            if "start" in vars(kind)
        ),
    ]
    with ExitStack() as stack:
        for change in changes:
            stack.enter_context(mock.patch.object(*change))
        yield


def _family(kind: Any) -> Iterator[type]:
    yield kind
    for each in kind.__subclasses__():
        yield from _family(each)
