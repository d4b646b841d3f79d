"""Sentences that help to read a study's results. Each appears only where the runs bear it out."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from fl_dpftrl.simulations.learners.contract import Metric, risk_error
from fl_dpftrl.simulations.studies.settings import Study

Runs = list[dict[str, Any]]
Merits = dict[tuple[str, float | None], float]
"""The mean merit of each strategy at each ε, over the seeds that finished."""


def notes_on(
    study: Study, metric: Metric, baseline: tuple[str, Mapping[str, float | None]], runs: Runs
) -> Iterator[str]:
    finished = defaultdict(list)
    for run in (run for run in runs if not run["failure"]):
        finished[run["strategy"], run["target_epsilon"]].append(metric.merit(run["metrics"]))
    merits = {row: statistics.fmean(values) for row, values in finished.items()}
    to_beat = metric.to_beat(baseline[1])
    if useless := [row for row, merit in merits.items() if merit <= to_beat]:
        yield f"No better than {baseline[0]}, by {metric.name}: {_listed(useless)}."
    if unstable := [row for row in merits if min(finished[row]) <= to_beat < merits[row]]:
        yield (
            f"With some seeds no better than {baseline[0]}, which the mean hides: "
            f"{_listed(unstable)}. Try a smaller step."
        )
    if errors := [run["client_errors"] for run in runs if run["client_errors"]["count"]]:
        yield (
            f"{sum(each['count'] for each in errors):,} calls of the ClientApp failed, and count "
            f"as missing replies. The first: {errors[0]['first']}"
        )
    yield from _on_unusable_replies(runs)
    yield from _on_stops(runs)
    yield from _on_the_settings(runs)
    if useless := [
        (r["strategy"], r["target_epsilon"]) for r in runs if r["useless"] and r["plan"]
    ]:
        yield (
            "No settings to deploy, since a run failed, could not use most of its replies, would "
            f"be stopped, or did no better than {baseline[0]}: {_listed(useless)}."
        )
    if any(run["rounds_lost"] and not run["plan"] for run in runs):
        yield "Flower throws a round away when a reply is missing, and spends no ε on it."
    if any(run["rounds_lost"] and run["plan"] for run in runs):
        yield (
            "A consortium loses a round, and its ε, if a silo that it asked stays silent. That "
            "silo then sits out the next rounds."
        )
    yield from _on_the_comparison(study, merits, runs)
    yield f"{_origin_of_settings(study)} Tuning is not covered by ε, and each ε is that of one run."


def _listed(rows: list[tuple[str, float | None]]) -> str:
    once = dict.fromkeys(rows)
    return "; ".join(name + (f" at ε = {target:g}" if target else "") for name, target in once)


def _on_unusable_replies(runs: Runs) -> Iterator[str]:
    """Runs with the same first reason share a note. Failed calls have their own."""
    alike = defaultdict(list)
    for run in runs:
        if (run["unusable_replies"] or 0) > run["client_errors"]["count"]:
            alike["; ".join(run["unusable_by_round"][0]["reasons"])].append(run)
    for reasons, some in alike.items():
        unusable = sum(run["unusable_replies"] for run in some)
        replies = unusable + sum(run["usable_replies"] for run in some)
        first = min(run["unusable_by_round"][0]["round"] for run in some)
        rows = _listed([(run["strategy"], run["target_epsilon"]) for run in some])
        yield (
            f"{unusable:,} of {replies:,} replies were unusable, from round {first:,} on, in "
            f"{rows}. Why: {reasons}"
        )


def _row(run: dict[str, Any]) -> tuple[str, float | None]:
    return run["strategy"], run["target_epsilon"]


def _on_stops(runs: Runs) -> Iterator[str]:
    """The earliest of each row. Rows that stop in one round share a note."""
    earliest: dict[tuple[str, float | None], dict[str, Any]] = {}
    for run in sorted((r for r in runs if r["stop"]), key=lambda run: run["stop"]["round"]):
        earliest.setdefault(_row(run), run["stop"])
    for number in dict.fromkeys(stop["round"] for stop in earliest.values()):
        rows = [row for row, stop in earliest.items() if stop["round"] == number]
        what = "refuse" if number == 1 else f"stop at round {number:,} of"
        whose = f" For {_listed(rows[:1])}" if rows[1:] else " It"
        yield (
            f"A deployment would {what} {_listed(rows)}. The study went on, to show the score."
            f"{whose}{' it' * bool(rows[1:])} would say: {earliest[rows[0]]['reason']}"
        )


def _on_the_settings(runs: Runs) -> Iterator[str]:
    finished = [run for run in runs if not run["failure"]]
    if rows := [_row(run) for run in finished if run["chosen_by_round"] == {}]:
        yield (
            f"The noise hid the size of the updates to the end, so {_listed(rows)} never began to "
            "train. Give clipping_norm, or use more rounds, a larger cohort or a larger ε."
        )
    if off := [run for run in finished if risk_error(run["metrics"])]:
        worst = max((run["metrics"] for run in off), key=risk_error)
        yield (
            f"The mean risk is far from the observed {worst['observed_risk']:.1%} in "
            f"{_listed(list(map(_row, off)))}, and at worst {worst['mean_risk']:.1%}. A clipping "
            "norm that is too small shortens only a rare outcome's gradients."
        )


def _on_the_comparison(study: Study, merits: Merits, runs: Runs) -> Iterator[str]:
    plain = merits.get(("non-private", None), math.inf)
    if study.app and (ahead := [row for row, merit in merits.items() if merit > plain]):
        yield (
            f"Ahead of non-private: {_listed(ahead)}. That does not make privacy free. These rows "
            "take other steps on the server, so the app could do better without privacy too."
        )
    if all(_accounting_explains_the_gap(epsilon, merits, runs) for epsilon in study.epsilon):
        yield (
            "Most of the gap to flower-dp comes from accounting: Flower charges every node for "
            "every round, and a plan only for the rounds that a node can take part in. Flower's "
            "accountant also allows no server momentum."
        )
    separated = {run["strategy"] for run in runs if "min_separation" in (run["plan"] or ())}
    if "independent" in separated and len(separated) > 1:
        yield (
            "independent is the fair baseline, with the same limit on participation: the gap to it "
            "is what correlated noise buys."
        )
    if study.unit == "record" and study.app and plain < math.inf:
        yield (
            "non-private takes one step a round, as silos do. If your app trained locally before, "
            "keep that score to see what privacy costs."
        )
    if any(run["strategy"] in ("consortium", "silo-dp-sgd") for run in runs):
        yield (
            "consortium needs no trusted server: each silo adds a share of the noise, and ε holds "
            f"against the server and {study.colluders:,} of the silos. In silo-dp-sgd, each adds "
            "all of it, and trusts nobody. In any other row the server sees the silos' sums before "
            "it adds the noise."
        )
    if sampled := list(dict.fromkeys(run["strategy"] for run in runs if run["sampled"])):
        yield f"The ε of {' and '.join(sampled)} holds only while the sample stays secret."
    whole = (r for r in runs if r["strategy"].endswith("-sampled") and not r["sampled"])
    if rows := [(run["strategy"], run["target_epsilon"]) for run in whole]:
        yield (
            f"Despite its name, there is no sample in {_listed(rows)}. Its plan takes every member "
            "of each round's group, so it gains nothing from secrecy."
        )


def _accounting_explains_the_gap(epsilon: float, merits: Merits, runs: Runs) -> bool:
    """Whether `independent`, with clearly less noise than Flower, closes most of a real gap."""
    here = {name: merit for (name, target), merit in merits.items() if target == epsilon}
    if not {"flower-dp", "independent"} <= here.keys():
        return False
    at_epsilon = [run for run in runs if run["target_epsilon"] == epsilon]
    noise = {run["strategy"]: run["noise_multiplier"] for run in at_epsilon}
    gap = max(here.values()) - here["flower-dp"]
    return (
        not any(run["rounds_lost"] for run in at_epsilon)
        and noise["independent"] < 0.8 * noise["flower-dp"]
        and gap > 0.02 * abs(here["flower-dp"])
        and here["independent"] - here["flower-dp"] > gap / 2
    )


def _origin_of_settings(study: Study) -> str:
    if study.tune:
        scored = "" if study.app else " on a validation split"
        return f"Each row had a budget of {study.tune:,} tuning runs{scored}."
    if study.clipping_norm or study.adaptive_clipping or study.rounds == 1:
        return "Step sizes not given are only a first guess: use --tune."
    flower = "flower-dp" in study.strategy
    return (
        "Our private rows chose their own clipping norms and steps, inside ε."
        + " flower-dp's norm follows from its noise and from exact norms of a few updates." * flower
        + " --tune may do better for any row."
    )
