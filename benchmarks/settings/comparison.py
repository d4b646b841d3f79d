"""Settings that choose themselves, against a tuned run at the same ε.

This is the reported half of the suite. `python -m benchmarks.settings.comparison` prints the half
for development. Every figure is a mean over seeds that tuning did not see, in points of the task's
score. "Fixed" is one norm and step that suit MNIST digits, and "Opacus" is the norm and the rate in
Opacus's README, under our noise.
"""

import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from statistics import mean

import numpy as np

from benchmarks.harness import Row
from benchmarks.settings.runs import trained
from benchmarks.settings.suite import DEVELOPMENT, EPSILONS, REPORTED, Entry, Kind
from benchmarks.settings.tasks import Task
from benchmarks.settings.tuning import tuned

SEEDS = range(3)
# The most points that may be lost, on average and at worst.
TARGETS: dict[Kind, tuple[float, float]] = {
    "silos, linear": (0.7, 3),
    "silos, deeper": (2, 5),
    "nodes": (3, 6),
}
RISK_ERROR = 0.15
SCALES, COST_OF_A_SCALE = (0.01, 100), 1.0

Figures = dict[str, float]
"""One number for each way to set a run."""


def run() -> Iterator[Row]:
    return compare(REPORTED)


def compare(entries: Mapping[str, Entry]) -> Iterator[Row]:
    logging.disable(logging.WARNING)
    scores: dict[Kind, list[Figures]] = defaultdict(list)
    for name, entry in entries.items():
        task = entry.build()
        for epsilon in EPSILONS:
            plan, work = task.plan(epsilon), f"{name}, ε = {epsilon}"
            models = {
                way: [trained(task, plan, seed, **settings) for seed in SEEDS]
                for way, settings in _ways(task, tuned(name, epsilon)).items()
            }
            points = {way: mean(map(task.score, runs)) for way, runs in models.items()}
            scores[entry.kind].append(points)
            yield Row(work, *_cells(points, ".1f"), f"{points['ours'] - points['tuned']:+.1f}")
            if entry.rare:
                # Each run's own error, so that one too high does not make up for one too low.
                errors = {
                    way: mean(abs(task.risk_ratio(model) - 1) for model in runs)
                    for way, runs in models.items()
                }
                yield _judged(f"{work}: error of the mean risk", errors, ".0%", RISK_ERROR)
            for scale in SCALES if entry.kind == "silos, linear" else ():
                scaled = replace(task, rows=task.rows.mapped(partial(np.multiply, scale)))
                own = mean(scaled.score(trained(scaled, plan, seed)) for seed in SEEDS)
                cost = {"ours": points["ours"] - own}
                yield _judged(f"{work}: loss with features × {scale}", cost, ".1f", COST_OF_A_SCALE)
    for kind, cases in scores.items():
        ways = [way for way in cases[0] if way != "tuned"]
        lost = {way: [case["tuned"] - case[way] for case in cases] for way in ways}
        on_average, at_worst = TARGETS[kind]
        yield _judged(f"{kind}: mean loss", {w: mean(lost[w]) for w in ways}, ".1f", on_average)
        yield _judged(f"{kind}: worst loss", {w: max(lost[w]) for w in ways}, ".1f", at_worst)


def _ways(task: Task, best: dict[str, float]) -> dict[str, dict[str, float]]:
    norm, rate = (0.05, 2.0) if task.local else (1.0, 0.25)
    fixed = {"clipping_norm": norm, "server_learning_rate": rate, "server_momentum": 0.9}
    ways = {"ours": {}, "tuned": best, "fixed": fixed}
    if not task.local:  # Opacus clips records' gradients, and has no settings for nodes.
        ways["Opacus"] = {"clipping_norm": 1.0, "server_learning_rate": 0.05}
    return ways


def _cells(figures: Figures, form: str) -> tuple[str, str]:
    others = (f"{way}: {value:{form}}" for way, value in figures.items() if way != "ours")
    return f"{figures['ours']:{form}}", ", ".join(others)


def _judged(work: str, figures: Figures, form: str, most: float) -> Row:
    return Row(work, *_cells(figures, form), "", f"≤ {most:{form}}", figures["ours"] <= most)


if __name__ == "__main__":
    for row in compare(DEVELOPMENT):
        print(row.work, row.ours, row.peer, row.ratio, row.target, sep=" | ", flush=True)
