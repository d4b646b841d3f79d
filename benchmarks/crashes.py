"""A server that is killed with SIGKILL at random moments, and resumed from its state folder.

With a seed, every resumed run must end bit for bit as the unbroken one. Under a seed a round that
is run again repeats itself, though, so a model that left before its commit would go unnoticed.
Runs without a seed show that: there, each attempt at a round has noise of its own.
"""

import hashlib
import logging
import multiprocessing
import random
import signal
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
from flwr.app import ArrayRecord, Message, RecordDict

from benchmarks.harness import Row, timed
from fl_dpftrl import Plan, make_plan
from fl_dpftrl.simulations.network.grid import LocalGrid
from fl_dpftrl.strategies import DPFTRL
from fl_dpftrl.strategies.storage.checkpoints import Checkpoints
from fl_dpftrl.strategies.storage.reading import read_commit

KILLS = 500
ROUNDS, SEPARATION, COHORT, PARAMETERS = 12, 4, 3, 20_000
# A round changes all of the first one's buffers, and one of each other's.
MECHANISMS = ("blt", "tree", "banded")
# A server lives for up to about three rounds. Each notes its messages, its commit and its result.
_MOST_LINES = 3 * (COHORT + 3)


@dataclass
class Tally:
    kills: int = 0
    kills_in_commits: int = 0
    runs: int = 0
    other_ends: int = 0
    rounds_in_two_versions: int = 0
    rounds_lost: int = 0
    noise_files_left: int = 0


def run() -> Iterator[Row]:
    seeded, fresh = crash(KILLS, seed=0), crash(KILLS, seed=None)
    for name, tally in [("with a seed", seeded), ("without a seed", fresh)]:
        inside = tally.kills_in_commits
        yield Row(
            f"kills {name}, and those inside a commit",
            f"{tally.kills} in {tally.runs} runs, {inside} inside",
            target="some inside",
            met=inside > 0,
        )
        twice = tally.rounds_in_two_versions
        yield Row(f"rounds released in two versions, {name}", f"{twice}", target="0", met=not twice)
    lost = seeded.rounds_lost + fresh.rounds_lost
    yield Row("released rounds that a kill lost", f"{lost}", target="0", met=not lost)
    left = seeded.noise_files_left + fresh.noise_files_left
    yield Row("files of noise left in finished folders", f"{left}", target="0", met=not left)
    ends = seeded.other_ends
    yield Row("seeded runs that end unlike the unbroken one", f"{ends}", target="0", met=not ends)


def crash(kills: int, seed: int | None) -> Tally:
    """Finish run after run, killing each again and again, until `kills` kills have landed."""
    moments, tally = random.Random(0), Tally()
    with tempfile.TemporaryDirectory() as scratch:
        references = [_Reference(name, seed, Path(scratch, name)) for name in MECHANISMS]
        while tally.kills < kills:
            reference = references[tally.runs % len(references)]
            server = _Server(reference.plan, seed, Path(scratch, str(tally.runs)))
            while tally.kills < kills and server.was_killed(
                moments.randrange(_MOST_LINES), moments.uniform(0, reference.round_seconds)
            ):
                tally.kills += 1
                tally.kills_in_commits += server.lines()[-1] == "committing"
                tally.rounds_lost += server.rounds_lost()
            server.serve()
            tally.noise_files_left += len(list(server.state_dir.glob("noise*")))
            versions = server.versions()
            tally.runs += 1
            tally.other_ends += versions[ROUNDS] != reference.end
            tally.rounds_in_two_versions += sum(len(each) > 1 for each in versions.values())
    return tally


class _Reference:
    """An unbroken run. It also warms this process, so that a forked server starts at once."""

    def __init__(self, mechanism: str, seed: int | None, folder: Path) -> None:
        self.plan = make_plan(
            rounds=ROUNDS, min_separation=SEPARATION, epsilon=2.0, delta=1e-5, mechanism=mechanism
        )
        server = _Server(self.plan, seed, folder)
        self.round_seconds = timed(server.serve, time.perf_counter) / ROUNDS
        self.end = server.versions()[ROUNDS]


class _Server:
    """One run's state folder, and a diary of every model that left the strategy."""

    def __init__(self, plan: Plan, seed: int | None, folder: Path) -> None:
        folder.mkdir(parents=True)
        self._plan, self._seed = plan, seed
        self.state_dir, self._diary = folder / "state", folder / "diary"

    def was_killed(self, lines: int, seconds: float) -> bool:
        """Serve in a child process, and kill it `seconds` after it has noted `lines` lines.

        Going by its progress spreads the kills in the same way on a fast and on a busy machine.
        """
        self._note("starting")
        goal = len(self.lines()) + lines
        child = multiprocessing.get_context("fork").Process(target=self.serve)
        child.start()
        while child.is_alive() and len(self.lines()) < goal:
            child.join(0.002)
        child.join(seconds)
        child.kill()
        child.join()
        if child.exitcode not in (0, -signal.SIGKILL):
            raise RuntimeError(f"The resumed server failed, with exit code {child.exitcode}.")
        return child.exitcode != 0

    def serve(self) -> None:
        strategy = DPFTRL(
            self._plan,
            clipping_norm=1.0,
            num_sampled_clients=COHORT,
            server_momentum=0.9,
            state_dir=self.state_dir,
            seed=self._seed,
            safeguards=False,  # So few nodes would not be let train.
        )
        # There are spare nodes, so that a forgotten participation would change the cohorts.
        grid = LocalGrid(range(100, 100 + 2 * SEPARATION * COHORT), self._respond)
        initial = ArrayRecord([np.zeros(PARAMETERS, np.float32)])
        with (
            patch.object(Checkpoints, "commit", self._noted(Checkpoints.commit)),
            patch.object(logging.getLogger("flwr.dpftrl"), "disabled", True),
        ):
            result = strategy.start(grid, initial, evaluate_fn=self._saw)
        self._saw(ROUNDS, result.arrays)

    def lines(self) -> list[str]:
        return self._diary.read_text().splitlines()

    def versions(self) -> dict[int, set[str]]:
        """For each round, the digests of the models that were seen as its result."""
        versions = defaultdict(set)
        for words in map(str.split, self.lines()):
            if words[0] == "saw":
                versions[int(words[1])].add(words[2])
        return versions

    def rounds_lost(self) -> int:
        """How far the folder is behind the last model that was seen."""
        stored = read_commit(self.state_dir, lambda commit: int(commit.header["round"])) or 0
        return max(0, max(self.versions(), default=0) - stored)

    def _respond(self, messages: list[Message]) -> Iterator[Message]:
        for message in messages:
            arrays = message.content.array_records["arrays"]
            config: Any = message.content.config_records["config"]
            self._saw(config["server-round"] - 1, arrays)
            (weights,) = arrays.to_numpy_ndarrays()
            target = np.random.default_rng(message.metadata.dst_node_id).random(PARAMETERS, "f4")
            trained = ArrayRecord([weights + 0.01 * (target - weights)])
            yield Message(RecordDict({"arrays": trained}), reply_to=message)

    def _saw(self, server_round: int, arrays: ArrayRecord) -> None:
        self._note(f"saw {server_round} {hashlib.sha256(arrays['0'].data).hexdigest()}")

    def _noted(self, commit: Callable[..., None]) -> Callable[..., None]:
        def noted_commit(*arguments: Any) -> None:
            self._note("committing")
            commit(*arguments)
            self._note("committed")

        return noted_commit

    def _note(self, line: str) -> None:
        with open(self._diary, "a") as diary:
            diary.write(f"{line}\n")
