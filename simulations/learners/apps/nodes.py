"""Calls a user's ClientApp for each node, as a SuperNode would."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from logging.handlers import BufferingHandler
from typing import Any, cast

from flwr.app import ArrayRecord, Context, Error, Message, RecordDict
from flwr.clientapp import ClientApp

from fl_dpftrl import flower_private as flower
from fl_dpftrl.silos import generators
from fl_dpftrl.silos.own_log import log as silo_log
from fl_dpftrl.simulations.learners.seeding import seed_generators
from fl_dpftrl.simulations.network.nodes import Node, train_message, weighing


@dataclass(frozen=True)
class AppNodes:
    """`silos` says that replies are the silo protocol's, and must pass as they are."""

    client_app: ClientApp
    run_config: Mapping[str, Any]
    count: int
    silos: bool = False

    def train(self, request: RecordDict, nodes: Sequence[Node]) -> Iterator[RecordDict | Error]:
        with generators.restored():
            for node in nodes:
                try:
                    reply = self._reply(request, node)
                except Exception as error:  # As on a SuperNode, this becomes an error reply.
                    reason = f"{type(error).__name__}: {error}"
                    reply = Error(flower.ErrorCode.CLIENT_APP_RAISED_EXCEPTION, reason)
                yield reply

    def _reply(self, request: RecordDict, node: Node) -> RecordDict | Error:
        context = Context(
            run_id=1,
            node_id=node.node_id,
            node_config={
                "partition-id": node.partition,
                "num-partitions": self.count,
                "study-seed": node.own_seed,
            },
            state=RecordDict() if node.state is None else node.state,
            run_config=dict(self.run_config),
        )
        # Each node gets records of its own, which it may empty or change.
        arrays, config = request["arrays"].copy(), request["config"].copy()
        older_api = self.client_app._call is not None  # Made from a `client_fn`.
        names = ("fitins.parameters", "fitins.config") if older_api else ("arrays", "config")
        content = RecordDict(dict(zip(names, (arrays, config), strict=True)))

        server_round = cast(int, config["server-round"])
        seed_generators((node.own_seed + server_round) % 2**32)
        with _raising_silo_errors() if self.silos and server_round == 1 else nullcontext():
            reply = self.client_app(train_message(content, node.node_id, name="simulated"), context)
        node.state = context.state
        if not isinstance(reply, Message):
            raise TypeError(f"the train function returned {type(reply).__name__}, not a Message")
        if reply.has_error():
            return reply.error
        if self.silos:
            return reply.content
        return _for_any_strategy(reply.content, list(request["arrays"]) if older_api else None)


@contextmanager
def _raising_silo_errors() -> Iterator[None]:
    """A silo whose every gradient fails sends zeros and logs why, and a study shows no such log."""
    errors, level = BufferingHandler(100), silo_log.level
    silo_log.addHandler(errors)
    silo_log.setLevel(logging.ERROR)
    silo_log.propagate = False
    try:
        yield
    finally:
        silo_log.propagate = True
        silo_log.setLevel(level)
        silo_log.removeHandler(errors)
    if errors.buffer:
        summary, *traceback = errors.buffer[0].getMessage().strip().splitlines()
        raise ValueError(" ".join([summary, *traceback[-1:]]))


def _for_any_strategy(reply: RecordDict, keys: list[str] | None) -> RecordDict:
    """The reply's arrays, with the weights that Flower's strategies ask for.

    The older API knows arrays by position, so they are given the model's `keys` again.
    """
    if len(reply.array_records) != 1:
        raise ValueError(f"a reply must hold one ArrayRecord, and holds {len(reply.array_records)}")
    (arrays,) = reply.array_records.values()
    if keys is not None:
        arrays = ArrayRecord(dict(zip(keys, arrays.values(), strict=True)))
    counts = (
        metrics[key]
        for metrics in reply.metric_records.values()
        for key in ("num-examples", "num_examples")
        if key in metrics
    )
    return RecordDict({"arrays": arrays.copy(), "metrics": weighing(cast(float, next(counts, 1)))})
