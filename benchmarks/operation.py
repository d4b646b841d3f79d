"""Choosing, committing and starting."""

import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.harness import Row, figure, in_turn, ratio, seconds, timed
from benchmarks.server import SEPARATION, Server, blt_plan, models, ours
from fl_dpftrl import make_plan
from fl_dpftrl.aggregation.randomness import new_key
from fl_dpftrl.privacy.accounting import epsilon_for
from fl_dpftrl.simulations.network.grid import LocalGrid
from fl_dpftrl.strategies import DPFTRL
from fl_dpftrl.strategies.selection.counted import CountedNodes
from fl_dpftrl.strategies.selection.history import History, Nodes
from fl_dpftrl.strategies.transport.messages import connected_nodes

Connected = Callable[[], Nodes]

NODES = 1_000_000
PUBLIC_KEY_BYTES = 215  # A P-384 key in PEM, as Flower keeps it.


def run() -> Iterator[Row]:
    yield from _choosing()
    yield _committing()
    yield from map(_writing, ["banded", "tree", "blt"])
    command = [Path(sys.executable).with_name("fl-dpftrl"), "--help"]
    ask = partial(subprocess.run, command, check=True, capture_output=True)
    yield _within("`fl-dpftrl --help`, by the clock", lambda: timed(ask, time.perf_counter), 0.5)


def _within(work: str, measure: Callable[[], float], limit: float) -> Row:
    (times,) = in_turn(measure, repeats=3)
    return Row(work, seconds(times), target=f"< {limit:g} s", met=statistics.median(times) < limit)


def _choosing() -> Iterator[Row]:
    random = np.random.default_rng(0)
    ids = random.integers(2, 2**64, NODES, np.uint64).tolist()
    grid = LocalGrid(ids, lambda _: [])
    keys = np.frombuffer(random.bytes(PUBLIC_KEY_BYTES * NODES), f"V{PUBLIC_KEY_BYTES}")

    def by_key() -> Connected:
        # New objects each time, as from a SuperLink, so that Python has not hashed them yet.
        return partial(dict, zip(keys.tolist(), ids, strict=True))

    work = "choosing 1,000 of 1,000,000 known nodes"
    yield _within(f"{work}, by id", _chooser(lambda: partial(connected_nodes, grid)), 1)
    yield _within(f"{work}, by public key", _chooser(by_key), 1)


def _chooser(listing: Callable[[], Connected]) -> Callable[[], float]:
    selection, history = CountedNodes(blt_plan().rule.limits, 100, None, None), History()
    history.record(1, listing()())

    def choose(connected: Connected) -> None:
        pool = selection.look(1 + SEPARATION, connected(), history, 1000)
        selection.choose(pool, history, 1000, new_key(None))

    return lambda: timed(partial(choose, listing()))


def _committing() -> Row:
    replies = models(10, 8000)
    with tempfile.TemporaryDirectory() as folder:
        old, young = (
            Server(ours(10, 2000, state_dir=Path(folder, name)), 10, replies) for name in "ab"
        )
        for _ in range(1800):
            old.round()
        # Otherwise the young run finds each round's ε already computed by the old one.
        epsilon_for.cache_clear()

        def twenty_rounds(server: Server) -> float:
            return statistics.median(server.round(time.perf_counter) for _ in range(20))

        late, early = in_turn(partial(twenty_rounds, old), partial(twenty_rounds, young))
    growth, text = ratio(late, early)
    work = "a committed round after 1,800 others, by the clock"
    return Row(work, seconds(late), f"after 20: {seconds(early)}", text, "≤ 1.5×", growth <= 1.5)


def _writing(mechanism: str) -> Row:
    rounds, size = 40, 250_000
    plan = make_plan(rounds=rounds, min_separation=17, epsilon=2.0, delta=1e-5, mechanism=mechanism)
    with tempfile.TemporaryDirectory() as folder:
        strategy = DPFTRL(
            plan,
            clipping_norm=1.0,
            num_sampled_clients=2,
            server_momentum=0.9,
            state_dir=folder,
            safeguards=False,
        )
        server, before = Server(strategy, 2, models(2, size)), _bytes_written()
        for _ in range(rounds):
            server.round()
        copies = (_bytes_written() - before) / rounds / (4 * size)
    kept = plan.factorization.stored
    work = f"model copies that an average round writes: `{mechanism}`, which keeps {kept}"
    if mechanism == "blt":  # Each of its buffers changes in every round.
        return Row(work, figure(copies))
    return Row(work, figure(copies), target="≤ 4", met=copies <= 4)


def _bytes_written() -> int:
    counters = dict(line.split(": ") for line in Path("/proc/self/io").read_text().splitlines())
    return int(counters["wchar"])
