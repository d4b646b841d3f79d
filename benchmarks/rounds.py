"""A server round: choose, clip, sum, add `blt` noise, step."""

import sys
import time
from collections.abc import Iterator
from unittest.mock import patch

import numpy as np

from benchmarks.harness import Row, in_turn, one_core, ratio, seconds, speedup, timed
from benchmarks.server import Model, Server, fedavg, flower_dp, models, ours
from fl_dpftrl.aggregation import randomness
from fl_dpftrl.aggregation.kernels import numba_noise

SIZE, COHORT = 4_000_000, 50
LARGE = "50 replies of 4 M parameters"


def run() -> Iterator[Row]:
    replies = models(COHORT, SIZE)
    with one_core():
        yield from _large(replies)
        yield _against_flower("200 replies of 4 M parameters", 200, replies, None)
        yield _against_flower("5,000 replies of 8,000 parameters", 5000, models(5000, 8000), 10)
        many_arrays = models(50, 500 * 256, 500)
        yield _against_flower("50 replies of 500 arrays of 256 parameters", 50, many_arrays, 10)
    yield _all_cores(replies)


def _large(replies: list[Model]) -> Iterator[Row]:
    compiled, plain, private, averaging = (
        Server(make(COHORT), COHORT, replies) for make in (ours, ours, flower_dp, fedavg)
    )

    def without_numba() -> float:
        with patch.dict(sys.modules, numba=None):
            return plain.round()

    fast, streamed, slow, flower, average, floor = in_turn(
        compiled.round,
        lambda: compiled.round(stream=True),
        without_numba,
        private.round,
        averaging.round,
        lambda: timed(lambda: _floor(replies)),
    )
    yield speedup(LARGE, fast, "Flower's DP", flower, 6)
    yield speedup(LARGE, fast, "FedAvg, no privacy", average, 1)
    yield speedup(f"{LARGE}, streamed", streamed, "Flower's DP", flower, 6)
    yield speedup(f"{LARGE}, streamed", streamed, "FedAvg, no privacy", average, 1)
    yield speedup(f"{LARGE}, without Numba", slow, "Flower's DP", flower, 3)
    yield Row(
        LARGE, seconds(fast), f"the floor: {seconds(floor)}", f"{ratio(fast, floor)[1]} slower"
    )


def _floor(replies: list[Model]) -> None:
    """Read each reply once, and draw one normal value for each parameter."""
    for model in replies:
        for array in model.values():
            np.frombuffer(array.data, np.uint32).max()
    key, tile = randomness.new_key(None), 50_000
    for start in range(0, SIZE, tile):
        randomness.normal(key, tile, start=start, loops=numba_noise)


def _against_flower(work: str, cohort: int, replies: list[Model], at_least: float | None) -> Row:
    us, peer = (Server(make(cohort), cohort, replies) for make in (ours, flower_dp))
    fast, flower = in_turn(us.round, peer.round)
    return speedup(work, fast, "Flower's DP", flower, at_least)


def _all_cores(replies: list[Model]) -> Row:
    server = Server(ours(COHORT), COHORT, replies)

    def on_one_core() -> float:
        with one_core():
            return server.round(time.perf_counter)

    many, one = in_turn(lambda: server.round(time.perf_counter), on_one_core)
    work = f"{LARGE}, all cores, by the clock"
    return Row(work, seconds(many), f"ours on one core: {seconds(one)}", ratio(one, many)[1])
