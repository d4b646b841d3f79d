"""Simulated clients a second: the linear model on MNIST digits, on all cores, by the clock."""

import itertools
import statistics
import time
from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.simulation import run_simulation

from benchmarks.harness import Row, figure, in_turn, ratio, timed
from benchmarks.server import fedavg
from fl_dpftrl.simulations.data import DataSource, Federation, load_federation
from fl_dpftrl.simulations.learners.built_in.architectures import build
from fl_dpftrl.simulations.learners.built_in.backend import keras
from fl_dpftrl.simulations.learners.built_in.clients import Clients
from fl_dpftrl.simulations.learners.built_in.learner import KerasLearner
from fl_dpftrl.simulations.network.engines.ray_cluster import connected
from fl_dpftrl.simulations.network.loopback import environment
from fl_dpftrl.simulations.studies.contenders import make_contenders
from fl_dpftrl.simulations.studies.settings import Study
from fl_dpftrl.simulations.studies.training import Trainer, world_of

COHORT = 100
TURNS = 3


def run() -> Iterator[Row]:
    federation = load_federation(DataSource())
    # One after the other: Ray's idle processes would take time from ours.
    ours, theirs = _ours(federation), _flower(federation)
    median, text = ratio(ours, theirs)
    peer = f"Flower's runtime, FedAvg, `keras.fit`: {figure(statistics.median(theirs))}"
    work = f"`blt`, {COHORT} clients a round"
    yield Row(work, figure(statistics.median(ours)), peer, text, "≥ 30×", median >= 30)


def _ours(federation: Federation) -> list[float]:
    study = Study(strategy=("blt",), cohort=COHORT)
    learner = KerasLearner(Clients(federation, study.model))
    (blt,) = make_contenders(study, world_of(study, learner))

    def whole_run() -> None:
        record = Trainer(study, learner, learner.train).run(blt, blt.default, seed=0).record
        assert record["failure"] is None, record["failure"]

    (times,) = in_turn(lambda: timed(whole_run, time.perf_counter), repeats=TURNS)
    return [study.rounds * COHORT / each for each in times]


def _flower(federation: Federation) -> list[float]:
    """Its best case: no idle SuperNode, no start-up, and one compiled model for each worker."""
    server_app, client_app = ServerApp(), ClientApp()
    shape, classes = federation.train.features.shape[1:], len(federation.classes)
    data = federation.train.take(np.arange(federation.offsets[COHORT]))
    offsets = federation.offsets[: COHORT + 1]
    ends: list[float] = []
    means: list[Any] = []

    @server_app.main()
    def main(grid: Grid, context: Context) -> None:
        arrays = ArrayRecord(_model(shape, classes).get_weights())
        result = fedavg(COHORT).start(
            grid, arrays, 1 + TURNS, evaluate_fn=lambda *_: ends.append(time.perf_counter())
        )
        means.extend(each["node"] for each in result.train_metrics_clientapp.values())

    @client_app.train()
    def train(message: Message, context: Context) -> Message:
        node = int(context.node_config["partition-id"])
        own = slice(offsets[node], offsets[node + 1])
        model = _model(shape, classes)
        model.set_weights(message.content.array_records["arrays"].to_numpy_ndarrays())
        model.fit(data.features[own], data.labels[own], verbose=0)
        metrics = MetricRecord({"num-examples": len(data.labels[own]), "node": node})
        content = RecordDict({"arrays": ArrayRecord(model.get_weights()), "metrics": metrics})
        return Message(content, reply_to=message)

    # Ray would run its workers at a lower priority than ours.
    with environment({"RAY_worker_niceness": "0"}), connected() as workers:
        resources: Any = {"client_resources": {**workers.resources}}
        run_simulation(server_app, client_app, COHORT, backend_config=resources)
    assert np.allclose(means, [(COHORT - 1) / 2] * (1 + TURNS)), "A client failed."
    return [COHORT / (end - start) for start, end in itertools.pairwise(ends[1:])]


@cache
def _model(shape: tuple[int, ...], classes: int) -> Any:
    model = build("linear", shape, classes, seed=0)
    model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model
