"""The strategies under test, and a federation whose replies are ready before the clock starts."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator
from itertools import cycle
from typing import Any

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp.strategy import DifferentialPrivacyServerSideFixedClipping, FedAvg, Strategy

from benchmarks.harness import timed
from fl_dpftrl import Plan, make_plan
from fl_dpftrl.plans.sizing import is_hopeless
from fl_dpftrl.simulations.network.grid import LocalGrid
from fl_dpftrl.strategies import DPFTRL

SEPARATION = 20

Model = dict[str, Array]

# Flower's DP logs a line for each reply, which would count against it.
logging.getLogger("flwr").setLevel(logging.ERROR)


def blt_plan(rounds: int = 100, separation: int = SEPARATION) -> Plan:
    return make_plan(
        rounds=rounds, min_separation=separation, epsilon=2.0, delta=1e-5, mechanism="blt"
    )


def ours(cohort: int, rounds: int = 100, **options: Any) -> DPFTRL:
    """With the safeguards and their cost, unless they could refuse so small a cohort."""
    plan = blt_plan(rounds)
    options["safeguards"] = not is_hopeless(plan, cohort, 10**9)
    return DPFTRL(plan, clipping_norm=1.0, num_sampled_clients=cohort, **options)


def fedavg(cohort: int) -> FedAvg:
    return FedAvg(fraction_train=1e-9, min_train_nodes=cohort, fraction_evaluate=0.0)


def flower_dp(cohort: int) -> Strategy:
    return DifferentialPrivacyServerSideFixedClipping(fedavg(cohort), 1.0, 1.0, cohort)


def models(count: int, size: int, arrays: int = 1) -> list[Model]:
    """Return different float32 models, far enough apart that every update is clipped."""
    random = np.random.default_rng(0)
    return [
        {f"layer{i}": Array(random.random(size // arrays, np.float32)) for i in range(arrays)}
        for _ in range(count)
    ]


def answer(messages: Iterable[Message], replies: Iterable[Model]) -> Iterator[Message]:
    for message, model in zip(messages, replies, strict=False):
        metrics = MetricRecord({"num-examples": 1})
        content = RecordDict({"arrays": ArrayRecord(model), "metrics": metrics})
        yield Message(content, reply_to=message)


class Server:
    """Runs a strategy round by round. The cohort answers with `replies`, again if they run out."""

    def __init__(self, strategy: Strategy, cohort: int, replies: list[Model]) -> None:
        self.grid = LocalGrid(
            range(2, 2 + SEPARATION * cohort), lambda messages: answer(messages, cycle(replies))
        )
        self.arrays = ArrayRecord(
            {k: Array(np.zeros_like(a.numpy())) for k, a in replies[0].items()}
        )
        self._strategy, self._cohort, self._round = strategy, cohort, 0

    def round(self, clock: Callable[[], float] = time.process_time, stream: bool = False) -> float:
        """Return the seconds spent in `configure_train` and `aggregate_train`.

        With `stream`, the replies come one at a time, as they do in `DPFTRL.start`.
        """
        self._round += 1
        messages: list[Message] = []
        configuring = timed(lambda: messages.extend(self._configure()), clock)
        replies = self.grid.send_and_receive(messages)
        assert len(replies) == self._cohort
        given = iter(replies) if stream else replies
        return configuring + timed(lambda: self._aggregate(given), clock)

    def _configure(self) -> Iterable[Message]:
        return self._strategy.configure_train(self._round, self.arrays, ConfigRecord(), self.grid)

    def _aggregate(self, replies: Iterable[Message]) -> None:
        arrays, _ = self._strategy.aggregate_train(self._round, replies)
        assert arrays is not None
        self.arrays = arrays
