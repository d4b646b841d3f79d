"""Trains on Flower's simulation runtime, whose ClientApps run in the workers of a Ray cluster.

Flower's runtime scans every waiting message for every SuperNode, ten times a second, and a message
costs far more than a vectorised node does. So there is one SuperNode for each worker, and each
message asks it to train a share of the cohort.
"""

import functools
import pickle
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from threading import Event
from typing import Any, cast

import numpy as np
import ray
from flwr.app import (
    ConfigRecord,
    Context,
    Error,
    Message,
    RecordDict,
)
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.simulation import run_simulation

from fl_dpftrl import flower_private as flower
from fl_dpftrl.simulations.network.engines.ray_cluster import connected
from fl_dpftrl.simulations.network.nodes import Node, Train, train_message

_POLL_SECONDS = 0.02


@contextmanager
def running(train: Train) -> Iterator[Train]:
    # Flower reads the variable on import, and sends events from threads that outlive the run.
    flower.telemetry.FLWR_TELEMETRY_ENABLED = "0"

    # The ServerApp only lends out its grid. The study stays on this thread, for Ctrl-C's sake.
    server_app, finished = ServerApp(), Event()
    grids: list[Grid] = []

    @server_app.main()
    def lend(grid: Grid, context: Context) -> None:
        grids.append(grid)
        finished.wait()

    with connected() as workers, ThreadPoolExecutor(1) as thread:
        runtime = thread.submit(
            run_simulation,
            server_app,
            _client_app(ray.put(train)),
            num_supernodes=workers.count,
            backend_config={"client_resources": {**workers.resources}},
        )
        try:
            while not grids or len(list(grids[0].get_node_ids())) < workers.count:
                _pause(runtime)
            yield functools.partial(_train, grids[0], runtime)
        finally:
            finished.set()


def _client_app(train: "ray.ObjectRef[Train]") -> ClientApp:
    """The app travels with every message, so it holds only a reference to the nodes' data."""
    app = ClientApp()

    @app.train()
    def train_share(message: Message, context: Context) -> Message:
        request, nodes = _unpacked(message)
        replies = list(_fetched(train)(request, nodes))
        return Message(_packed((replies, [node.state for node in nodes])), reply_to=message)

    return app


@functools.lru_cache(maxsize=1)
def _fetched(train: "ray.ObjectRef[Train]") -> Train:
    """Once in each worker, so that what a user's app caches lasts."""
    return ray.get(train)


def _train(
    grid: Grid, runtime: Future[None], request: RecordDict, nodes: Sequence[Node]
) -> Iterator[RecordDict | Error]:
    workers = list(grid.get_node_ids())
    places = np.array_split(np.arange(len(nodes)), len(workers))
    shares = [[nodes[place] for place in share] for share in places if len(share)]
    messages = [
        train_message(_packed((request, share)), worker, grid.run.run_id)
        for worker, share in zip(workers, shares, strict=False)
    ]
    for message_id, share in zip(list(grid.push_messages(messages)), shares, strict=True):
        while not (arrived := list(grid.pull_messages([message_id]))):
            _pause(runtime)
        if arrived[0].has_error():
            raise RuntimeError(f"A Ray worker failed: {arrived[0].error.reason}")
        replies, states = _unpacked(arrived[0])
        for node, state in zip(share, states, strict=True):
            node.state = state
        yield from replies


def _packed(value: object) -> RecordDict:
    """Ray pickles every message anyway, and both ends are this program."""
    return RecordDict({"share": ConfigRecord({"pickle": pickle.dumps(value)})})


def _unpacked(message: Message) -> Any:
    return pickle.loads(cast(bytes, message.content["share"]["pickle"]))


def _pause(runtime: Future[None]) -> None:
    """Wait a moment, unless there is no runtime left to wait for."""
    if runtime.done():
        raise RuntimeError("Flower's simulation runtime stopped.") from runtime.exception()
    time.sleep(_POLL_SECONDS)
