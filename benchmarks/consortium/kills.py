"""A consortium whose silos and server are killed with SIGKILL at random moments.

As on a SuperNode, each message is answered in a process of its own. Nothing has a seed, so a round
that a silo works out twice gives two different answers.
"""

import hashlib
import logging
import multiprocessing
import random
import signal
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
from flwr.app import Array, ArrayRecord, Message, RecordDict

from benchmarks.consortium import found
from benchmarks.harness import Row
from fl_dpftrl import Plan, make_plan
from fl_dpftrl.mechanisms.banded_inverse import BandedInverse
from fl_dpftrl.mechanisms.blt import BufferedToeplitz
from fl_dpftrl.silos import answer
from fl_dpftrl.silos.folder.book import Book
from fl_dpftrl.silos.folder.open_runs import OpenRun
from fl_dpftrl.simulations.network.grid import LocalGrid
from fl_dpftrl.strategies import SiloDPFTRL, TooFewNodesError
from fl_dpftrl.strategies.storage.checkpoints import Checkpoints
from fl_dpftrl.strategies.storage.reading import read_commit

KILLS, ROUNDS, PARAMETERS = 500, 8, 10_000
SILOS = ("leeds", "york", "hull")
_SILO_KILLS = 0.25
# A server lives for up to about two rounds.
_MOST_LINES = 2 * (4 * len(SILOS) + 3)
_FORK = multiprocessing.get_context("fork")
FAULTS = {
    "two answers": "rounds to which a silo gave two different answers",
    "two versions": "rounds released in two versions",
    "lost": "released rounds that a kill lost",
    "wrong end": "runs that end away from the exact model, as after a void round",
    "wrong charge": "silos not charged exactly once for a run",
}


def run() -> Iterator[Row]:
    tally = crash(KILLS)
    for who in ("silo", "server"):
        inside = tally[f"{who} in a commit"]
        kills = f"{tally[who]} in {tally['runs']} runs, {inside} inside"
        work = f"kills of a {who}, and those inside its commit"
        yield Row(work, kills, target="some inside", met=inside > 0)
    for fault, work in FAULTS.items():
        yield Row(work, f"{tally[fault]}", target="0", met=not tally[fault])


def crash(kills: int, rounds: int = ROUNDS) -> Counter[str]:
    """Finish run after run, until at least `kills` kills have landed."""
    moments, tally = random.Random(0), Counter[str]()
    sizes: dict[str, Any] = {"population": 2 * len(SILOS), "cohort": 2 * len(SILOS)}
    sizes |= {"rounds": rounds, "unit": "record", "participation": "cyclic"}
    plain = make_plan(**sizes, noise_multiplier=1e-4, delta=1e-5, mechanism="independent")
    # With everyone in every round, the best C is nearly I. These two need their state.
    blt = BufferedToeplitz(rounds, np.array([0.9, 0.5]), np.array([0.3, 0.2]))
    inverse = BandedInverse(rounds, np.array([1, -0.5, -0.125]))
    plans = [
        replace(plain, mechanism="blt", factorization=blt),
        replace(plain, mechanism="banded-inverse", factorization=inverse),
    ]
    with tempfile.TemporaryDirectory() as scratch:
        while tally["silo"] + tally["server"] < kills:
            trial = _Trial(plans[tally["runs"] % 2], Path(scratch, str(tally["runs"])))
            while trial.was_killed(moments.randrange(_MOST_LINES), moments.uniform(0, 0.01)):
                tally.update(trial.after_a_kill())
            tally.update(trial.at_the_end())
    return tally


class _Trial:
    """One run's folders, and a diary of all that left a silo or the server."""

    def __init__(self, plan: Plan, path: Path) -> None:
        self._plan, self._path, self._file = plan, path, found(path, SILOS)
        self._state_dir, self._diary = path / "state", path / "diary"
        self._seconds, self._spared = 0.02, set[int]()

    def was_killed(self, lines: int, seconds: float) -> bool:
        """Serve in a child process, and kill it `seconds` after `lines` more lines are noted."""
        self._note("server starts")
        goal, child = len(self._lines()) + lines, _FORK.Process(target=self._serve)
        child.start()
        while child.is_alive() and len(self._lines()) < goal:
            child.join(0.002)
        return _kill(child, seconds)

    def after_a_kill(self) -> dict[str, int]:
        stored = read_commit(self._state_dir, lambda commit: int(commit.header["round"])) or 0
        lost = max(0, max((int(t) for _, t in self._seen("model")), default=0) - stored)
        return {"server": 1, "server in a commit": self._commits("server"), "lost": lost}

    def at_the_end(self) -> dict[str, int]:
        killed = [words[1] for words in self._lines() if words[0] == "killed"]
        weights = [x.numpy() for x in (self._strategy().arrays or {}).values()]
        charges = [[x["epsilon"] for x in Book(self._path / n).runs.values()] for n in SILOS]
        return {
            "runs": 1,
            "silo": len(killed),
            "silo in a commit": killed.count("True"),
            "two answers": sum(len(each) > 1 for each in self._seen("share").values()),
            "two versions": sum(len(each) > 1 for each in self._seen("model").values()),
            # Every gradient is −1 / √(2 · PARAMETERS), and the rate is its inverse.
            "wrong end": not np.allclose(weights, self._plan.rounds, rtol=0, atol=0.2),
            "wrong charge": sum(own != [self._plan.epsilon] for own in charges),
        }

    def _strategy(self) -> SiloDPFTRL:
        return SiloDPFTRL(
            self._plan,
            consortium=self._file,
            clipping_norm=1.0,
            server_learning_rate=(2 * PARAMETERS) ** 0.5,
            state_dir=self._state_dir,
        )

    def _serve(self) -> None:
        grid = LocalGrid(range(10, 10 + len(SILOS)), self._respond)
        initial = ArrayRecord({key: Array(np.zeros(PARAMETERS, "f4")) for key in "wb"})
        logging.disable()
        with patch.object(Checkpoints, "commit", self._noted("server", Checkpoints.commit)):
            while True:
                try:
                    result = self._strategy().start(grid, initial, timeout=0, evaluate_fn=self._saw)
                    return self._saw(self._plan.rounds, result.arrays)
                except TooFewNodesError as error:  # Round 1 needs every silo's greeting.
                    if "refuses" in str(error) or "every silo accepts" not in str(error):
                        raise

    def _respond(self, messages: list[Message]) -> Iterator[Message]:
        """A silo is not killed again until it has sent a share, so no round should be void."""
        for message in messages:
            node, (ours, theirs) = message.metadata.dst_node_id, _FORK.Pipe(duplex=False)
            name, began = SILOS[node - 10], time.monotonic()
            self._note(f"{name} starts")
            child = _FORK.Process(target=self._answer, args=(name, message, theirs, ours))
            child.start()
            theirs.close()
            doomed = node not in self._spared and random.random() < _SILO_KILLS
            if doomed and not ours.poll(random.uniform(0, self._seconds)) and _kill(child, 0):
                self._note(f"killed {self._commits(name)}")
                self._spared.add(node)
                continue
            content = ours.recv()
            child.join()
            if "arrays" in content:
                if sum(words[0] == "share" for words in self._lines()) == 1:
                    continue  # Each run also loses one reply on its way.
                self._seconds = time.monotonic() - began
                self._spared.discard(node)
            yield Message(RecordDict(content), reply_to=message)

    def _answer(self, name: str, message: Message, pipe: Connection, other: Connection) -> None:
        def gradients(arrays: Any, rows: Any) -> dict[str, Any]:
            return {key: np.full((len(rows), PARAMETERS), -1.0) for key in arrays}

        other.close()
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Its server may be gone.
        with patch.object(OpenRun, "commit", self._noted(name, OpenRun.commit)):
            reply = answer(message, ids=["a", "b"], gradients=gradients, folder=self._path / name)
        if isinstance(arrays := reply.content.get("arrays"), ArrayRecord):
            config: Any = message.content["config"]
            self._note(f"share {name} {config['server-round']} {_digest(arrays)}")
        pipe.send(dict(reply.content))

    def _saw(self, server_round: int, arrays: ArrayRecord) -> None:
        self._note(f"model server {server_round} {_digest(arrays)}")

    def _seen(self, kind: str) -> dict[tuple[str, str], set[str]]:
        seen = defaultdict(set)
        for words in self._lines():
            if words[0] == kind:
                seen[words[1], words[2]].add(words[3])
        return seen

    def _noted(self, who: str, commit: Callable[..., None]) -> Callable[..., None]:
        def noted(*arguments: Any) -> None:
            self._note(f"{who} commits")
            commit(*arguments)
            self._note(f"{who} committed")

        return noted

    def _commits(self, who: str) -> bool:
        return [words[1] for words in self._lines() if words[0] == who][-1] == "commits"

    def _lines(self) -> list[list[str]]:
        return [line.split() for line in self._diary.read_text().split("\n")[:-1]]

    def _note(self, line: str) -> None:
        with open(self._diary, "a") as diary:
            diary.write(f"{line}\n")


def _kill(child: Any, seconds: float) -> bool:
    """Whether it was still running after so many seconds."""
    child.join(seconds)
    child.kill()
    child.join()
    if child.exitcode not in (0, -signal.SIGKILL):
        raise RuntimeError(f"A process failed by itself, with exit code {child.exitcode}.")
    return bool(child.exitcode)


def _digest(arrays: ArrayRecord) -> str:
    return hashlib.sha256(b"".join(array.data for array in arrays.values())).hexdigest()
