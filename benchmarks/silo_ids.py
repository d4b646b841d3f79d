"""A silo chooses among a million ids."""

import statistics
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from benchmarks.harness import Row, in_turn, seconds, timed
from fl_dpftrl.silos import choosing
from fl_dpftrl.silos.protocol import Request

KEY = bytes(32)


def choose(ids: Any, probability: float) -> None:
    request = Request(1, 1.0, 10, probability, KEY, 2.0, 1e-5, 1, ("w",), 1, KEY)
    choosing.check_ids(ids, request)
    table = choosing.Table.of(ids, request)
    list(choosing.rows_of(table, *choosing.draw(table, request, KEY), 64, KEY))


def run() -> Iterator[Row]:
    numbers = np.random.default_rng(0).permutation(10**6) + 10**9
    for kind, ids in [("integers", numbers), ("strings", [f"patient-{x}" for x in numbers])]:
        for plan, probability in [("a sampled", 0.05), ("an unsampled", 1.0)]:
            (times,) = in_turn(partial(timed, partial(choose, ids, probability)), repeats=3)
            met = statistics.median(times) < 1
            yield Row(
                f"{kind}, {plan} plan with 10 groups", seconds(times), target="< 1 s", met=met
            )
