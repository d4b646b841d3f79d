"""What a consortium of ten adds to a silo's round of 10 M parameters, in processor time."""

import logging
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Message

from benchmarks.consortium import found
from benchmarks.harness import Row, in_turn, one_core, ratio, seconds, timed
from fl_dpftrl import Plan, make_plan
from fl_dpftrl.aggregation import filtering
from fl_dpftrl.silos import answer
from fl_dpftrl.silos.consortium import masks
from fl_dpftrl.silos.consortium.shares import Sharing
from fl_dpftrl.silos.folder.membership import MOST_MEMBERS, Consortium
from fl_dpftrl.silos.folder.open_runs import OpenRun
from fl_dpftrl.simulations.network.grid import LocalGrid
from fl_dpftrl.strategies import SiloDPFTRL

SIZE, SILOS, BANDS = 10_000_000, 10, 8
_STEPS: dict[str, tuple[Any, str]] = {
    "reading the state": (OpenRun, "read"),
    "C": (filtering, "apply_c"),
    "noise": (Sharing, "encode"),
    "masks": (masks, "add_masks"),
    "the commit": (OpenRun, "commit"),
}


def run() -> Iterator[Row]:
    logging.disable()
    for mechanism, options in [("independent", {}), ("blt", {}), ("banded", {"bands": BANDS})]:
        sizes: dict[str, Any] = {"rounds": 100, "population": 8000, "cohort": 1000, **options}
        plan = make_plan(**sizes, unit="record", epsilon=2.0, delta=1e-5, mechanism=mechanism)
        with tempfile.TemporaryDirectory() as scratch, one_core():
            yield from _rows(plan, Path(scratch))
    with tempfile.TemporaryDirectory() as scratch:
        lines = (f's{n} = "{n:064x}"' for n in range(MOST_MEMBERS + 1))
        (file := Path(scratch, "consortium.toml")).write_text("\n".join(["[silos]", *lines]))
        began = time.process_time()
        with suppress(ValueError):
            Consortium.load(file)
            raise RuntimeError("Too many members were accepted.")
        took = time.process_time() - began
    yield Row("refusing 1,001 members", seconds([took]), target="< 1 s", met=took < 1)


def _rows(plan: Plan, path: Path) -> Iterator[Row]:
    names, steps = [f"s{n}" for n in range(SILOS)], defaultdict[str, list[float]](list)
    options: dict[str, Any] = {"clipping_norm": 1.0, "safeguards": False}
    model = ArrayRecord({"w": Array(np.zeros(SIZE, np.float32))})

    def reply(message: Message, folder: Path | None) -> Message:
        """A silo without people, so that no gradient is timed."""
        return answer(message, ids=[], gradients=lambda *_: None, folder=folder)

    def greet(messages: list[Message]) -> Iterator[Message]:
        return (reply(m, path / names[m.metadata.dst_node_id - 10]) for m in messages)

    def first(strategy: SiloDPFTRL) -> Message:
        messages = strategy.configure_train(1, model, ConfigRecord(), grid)
        return min(messages, key=lambda message: message.metadata.dst_node_id)

    grid = LocalGrid(range(10, 10 + SILOS), greet)
    trusting = first(SiloDPFTRL(plan, min_available_nodes=SILOS, **options))
    message = first(SiloDPFTRL(plan, consortium=found(path, names), **options))
    config: Any = message.content["config"]

    def watched(step: str, work: Callable[..., Any]) -> Callable[..., Any]:
        def timed_work(*arguments: Any) -> Any:
            began, result = time.process_time(), work(*arguments)
            steps[step][-1] += time.process_time() - began
            return result

        steps[step].append(0.0)
        return timed_work

    def next_round() -> float:
        with ExitStack() as stack:
            for step, (owner, name) in _STEPS.items():
                stack.enter_context(patch.object(owner, name, watched(step, getattr(owner, name))))
            took = timed(lambda: reply(message, path / names[0]))
        config["server-round"] += 1
        return took

    for _ in range(kept := filtering.rows_kept(plan.factorization)):  # This fills the state.
        next_round()
    ours, theirs = in_turn(next_round, lambda: timed(lambda: reply(trusting, None)), repeats=3)
    work, peer = f"`{plan.mechanism}`, which keeps {kept}", f"a trusted server: {seconds(theirs)}"
    shares = ", ".join(f"{s} {seconds(x[-3:])}" for s, x in steps.items() if x[-1])
    yield Row(f"{work}: {shares}", seconds(ours), peer, f"{ratio(ours, theirs)[1]} slower")
    if not kept:
        masking = statistics.median(took := steps["masks"][-3:])
        yield Row("the masks alone", seconds(took), target="< 1 s", met=masking < 1)
