"""Timing in turn, ratios with their spread, and the rows of the table."""

import importlib
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

_ROOT = Path(__file__).parent.parent
_PEERS = Path(__file__).parent / "peers"


@dataclass(frozen=True)
class Row:
    """One line of the table. Every cell is text, and `met` is None where there is no target."""

    work: str
    ours: str
    peer: str = ""
    ratio: str = ""
    target: str = ""
    met: bool | None = None


def report(name: str) -> bool:
    """Print one benchmark's table, and return whether it met all its targets."""
    module = importlib.import_module(f"benchmarks.{name}")
    print(f"### {str(module.__doc__).splitlines()[0].rstrip('.')}\n")
    print("| work | ours | against | ratio | target |\n|---|---|---|---|---|", flush=True)
    met = True
    for row in module.run():
        missed = row.met is not None and not row.met
        target = f"{row.target}, **missed**" if missed else row.target
        print(f"| {row.work} | {row.ours} | {row.peer} | {row.ratio} | {target} |", flush=True)
        met = met and not missed
    print(flush=True)
    return met


def timed(work: Callable[[], object], clock: Callable[[], float] = time.process_time) -> float:
    """Return the seconds that `work` takes: by default processor time, the kernel's included."""
    start = clock()
    work()
    return clock() - start


def in_turn(*measures: Callable[[], float], repeats: int = 5) -> list[list[float]]:
    """Take each measurement in turn, `repeats` times after one turn to warm up."""
    turns = [[measure() for measure in measures] for _ in range(1 + repeats)]
    return [list(values) for values in zip(*turns[1:], strict=True)]


def ratio(above: Sequence[float], below: Sequence[float]) -> tuple[float, str]:
    """Return the median of the turns' ratios, and the same as text with their range."""
    ratios = [a / b for a, b in zip(above, below, strict=True)]
    median = statistics.median(ratios)
    spread = f" ({figure(min(ratios))} to {figure(max(ratios))})" if len(ratios) > 1 else ""
    return median, f"{figure(median)}×{spread}"


def speedup(
    work: str, ours: Sequence[float], peer: str, theirs: Sequence[float], at_least: float | None
) -> Row:
    """Return the row that says how many times faster than the peer we were."""
    median, text = ratio(theirs, ours)
    row = Row(work, seconds(ours), f"{peer}: {seconds(theirs)}", text)
    if at_least is None:
        return row
    return replace(row, target=f"≥ {at_least:g}×", met=median >= at_least)


def figure(value: float) -> str:
    """Write three significant digits, with no exponent."""
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def seconds(times: Sequence[float]) -> str:
    median = statistics.median(times)
    return f"{figure(median)} s" if median >= 1 else f"{figure(1000 * median)} ms"


@contextmanager
def one_core() -> Iterator[None]:
    """Hold this thread, and the threads and processes that it starts, to one core (Linux)."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {max(cores)})
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)


def run_peer(script: str, *arguments: object) -> Any:
    """Run a script of `peers/` where jax_privacy is installed, and return what it prints."""
    command = [str(_peer_python()), str(_PEERS / script), *map(str, arguments)]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


@cache
def _peer_python() -> Path:
    """Install the peers into an environment of their own, so that they stay out of our lock."""
    uv, folder = _ROOT / ".tools/bin/uv", _ROOT / ".peers/jax"
    python = folder / "bin/python"
    if not python.exists():
        subprocess.run([uv, "venv", "-q", "--python", sys.executable, folder], check=True)
    wanted = ["--compile-bytecode", "-r", str(_PEERS / "requirements.txt")]
    subprocess.run([uv, "pip", "install", "-q", "--python", python, *wanted], check=True)
    return python
