"""The stored samples, the run that they are of, and ways to look at a folder or stop its writer."""

import json
import os
import shutil
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import numpy as np

from fl_dpftrl.strategies import AdaptiveClipping
from tests.strategies.federation import Nodes, flat, learn, record, strategy_of, train

SAMPLES = Path(__file__).parent / "samples"
EVERYTHING = {
    "clipping_norm": AdaptiveClipping(initial=0.5),
    "server_optimizer": "adam",
    "server_learning_rate": lambda t: 0.1 / t,
    "private_metrics": {"loss": (0, 5)},
    "frozen_keys": ["frozen"],
}
MIXED = record(
    w=np.zeros((2, 2), np.float32),
    half=np.ones(2, np.float16),
    running_var=np.full(3, 0.01, np.float32),
    steps=np.int64(3),
    frozen=np.ones(1),
)


def sample(version, to):
    return shutil.copytree(SAMPLES / f"state-v{version}", to)


def sample_strategy(folder, **options):
    return strategy_of(state_dir=folder, seed=1, **(EVERYTHING | options))


def learn_but_no_variance(message):
    answer = learn(message)
    answer.content["arrays"]["running_var"] = message.content["arrays"]["running_var"]
    return answer


def assert_ends_as_under_format_1(folder):
    """The version that wrote format 1 finished its sample with these nodes, as state-v1.json says.

    It stepped variances with the optimiser. So they are left out, and move no other array here.
    """
    strategy, grid = sample_strategy(folder), Nodes(4, learn_but_no_variance)
    done = strategy.next_round - 1
    result = train(strategy, grid, MIXED)
    expected = json.loads((SAMPLES / "state-v1.json").read_text())
    del result.arrays["running_var"]
    np.testing.assert_allclose(flat(result.arrays), expected["final_model"], rtol=1e-3, atol=1e-6)
    assert [list(pair) for pair in grid.sent] == expected["later_cohorts"][2 * (done - 3) :]
    assert list(result.train_metrics_clientapp) == [1, 2, 3, 4, 5, 6]
    assert abs(strategy.privacy_spent().epsilon - 2) < 1e-6


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@contextmanager
def every_step_copied(folder):
    """Copy the folder before each sync, rename and deletion, as a kill there would leave it."""
    copies, seen = [], []

    def after_a_copy(action):
        def step(*arguments, **options):
            if folder.exists() and (now := contents(folder)) not in seen:
                seen.append(now)
                copies.append(shutil.copytree(folder, folder.with_name(f"killed-{len(seen)}")))
            return action(*arguments, **options)

        return step

    steps = {name: after_a_copy(getattr(os, name)) for name in ("fsync", "replace", "unlink")}
    with patch.multiple(os, **steps):
        yield copies


def bytes_moved(counter):
    """What this process has read ("rchar") or written ("wchar") so far, by Linux's own count."""
    counters = dict(line.split(": ") for line in Path("/proc/self/io").read_text().splitlines())
    return int(counters[counter])
