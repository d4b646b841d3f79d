"""Runs grouped into the rows of a table, with intervals over their seeds."""

import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from scipy.special import stdtrit

from fl_dpftrl.privacy.accounting import round_up
from fl_dpftrl.simulations.report.scale import Scale

RunRecord = Mapping[str, Any]

BASELINES = ("independent", "flower-dp", "silo-dp-sgd")


@dataclass(frozen=True)
class Estimate:
    """A mean, and the half-width of its 95% Student t interval. One value gives no interval."""

    mean: float
    margin: float | None


def estimate(values: Sequence[float]) -> Estimate | None:
    count = len(values)
    if count < 2:
        return Estimate(values[0], None) if values else None
    margin = float(stdtrit(count - 1, 0.975)) * statistics.stdev(values) / count**0.5
    return Estimate(statistics.fmean(values), margin)


@dataclass(frozen=True)
class Series:
    """All seeds of one strategy at one target ε, which is None without privacy."""

    strategy: str
    target: float | None
    runs: tuple[RunRecord, ...]
    scale: Scale

    @property
    def finished(self) -> list[RunRecord]:
        return [run for run in self.runs if not run["failure"]]

    @property
    def failed(self) -> list[RunRecord]:
        return [run for run in self.runs if run["failure"]]

    @property
    def unusable(self) -> tuple[int, int]:
        """The replies that could not be used, and all replies, over the seeds."""
        unusable = sum(run["unusable_replies"] or 0 for run in self.runs)
        return unusable, unusable + sum(run["usable_replies"] or 0 for run in self.runs)

    @property
    def scores(self) -> dict[int, float]:
        """The chosen metric of each seed that finished."""
        return {run["seed"]: run["metrics"][self.scale.name] for run in self.finished}

    @property
    def score(self) -> Estimate | None:
        return estimate(list(self.scores.values()))

    @property
    def worst(self) -> RunRecord:
        """The finished run with the largest ε, or any run if none finished."""
        return max(
            self.finished or self.runs,
            key=lambda run: float("inf") if run["epsilon"] is None else run["epsilon"],
        )

    def gain_over(self, baseline: str, rows: Iterable["Series"]) -> Estimate | None:
        """How much better the score is at this row's ε, over the seeds that both finished."""
        for row in rows:
            if (row.strategy, row.target) == (baseline, self.target) and row is not self:
                ours, theirs, sign = self.scores, row.scores, -1 if self.scale.minimize else 1
                return estimate([sign * (ours[s] - theirs[s]) for s in ours if s in theirs])
        return None


def summarise(runs: Iterable[RunRecord], scale: Scale) -> list[Series]:
    """Rows by rising ε, with the non-private ones first and strategies in the order given."""
    groups = defaultdict(list)
    for run in runs:
        groups[run["strategy"], run["target_epsilon"]].append(run)
    rows = [Series(name, target, tuple(group), scale) for (name, target), group in groups.items()]
    return sorted(rows, key=lambda row: row.target or 0)


def unusable_spells(run: RunRecord) -> list[dict[str, Any]]:
    """The run's rounds with unusable replies, joined where the next has the same reasons."""
    spells: list[dict[str, Any]] = []
    for each in run["unusable_by_round"]:
        number, reasons = each["round"], sorted(each["reasons"])
        if not spells or (spells[-1]["last"] + 1, spells[-1]["reasons"]) != (number, reasons):
            spells.append({"first": number, "unusable": 0, "replies": 0, "reasons": reasons})
        spells[-1]["last"] = number
        spells[-1]["unusable"] += each["unusable"]
        spells[-1]["replies"] += each["unusable"] + each["usable"]
    return spells


def format_epsilon(epsilon: float | None) -> str:
    """Four significant digits, rounded up so that ε is never understated."""
    return "∞" if epsilon is None else f"{round_up(float(epsilon), digits=4):g}"
