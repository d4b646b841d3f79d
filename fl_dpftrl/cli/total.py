"""`fl-dpftrl total`: the ε of several runs on the same data."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fl_dpftrl.cli.options import Json
from fl_dpftrl.cli.output import print_json, print_table, print_text

if TYPE_CHECKING:
    from fl_dpftrl import Plan


def total(
    paths: Annotated[
        list[Path],
        typer.Argument(metavar="RUN...", help="A plan file or a state folder, once for each run."),
    ],
    delta: Annotated[
        float | None, typer.Option(help="The total's delta. Default: the smallest of the plans'.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Add up the epsilon of several runs on the same data, from plan files and state folders."""
    from fl_dpftrl import total_epsilon
    from fl_dpftrl.plans.composition import histories_of
    from fl_dpftrl.privacy.accounting import format_up
    from fl_dpftrl.privacy.amplification import unamplified

    plans, done = zip(*map(_read, paths), strict=True)
    delta = min(plan.delta for plan in plans) if delta is None else delta
    epsilon = total_epsilon(plans, delta=delta)
    known = max(unamplified(runs, delta) for runs in histories_of(plans))
    runs = [_run(*each) for each in zip(paths, plans, done, strict=True)]
    if as_json:
        figures = {"epsilon": _finite(epsilon), "epsilon_if_sample_known": _finite(known)}
        print_json({**figures, "delta": delta, "unit": plans[0].unit, "runs": runs})
        return
    print_table(
        ["run", "rule", "rounds", "done", "ε", "δ"],
        [
            [
                *(run["path"], run["participation"], f"{run['rounds']:,}"),
                "" if run["rounds_done"] is None else f"{run['rounds_done']:,}",
                *(format_up(run["epsilon"]), f"{run['delta']:g}"),
            ]
            for run in runs
        ],
    )
    unit = "node" if plans[0].unit == "node" else "person"
    print_text(f"Total: ε = {format_up(epsilon)} at δ = {delta:g}, for each {unit}.")
    if any(plan.rule.secret for plan in plans):
        print_text(f"If the samples become known, only ε = {format_up(known)} still holds.")
    if any(run["rounds_done"] not in (None, run["rounds"]) for run in runs):
        print_text(
            "An unfinished run counts as its whole plan. It can still be resumed, and stopping "
            "because of what the models showed saves no ε."
        )
    print_text("What a run's own statement does not cover is not covered here either.")


def _read(path: Path) -> tuple["Plan", int | None]:
    """The plan, and for a state folder the rounds done."""
    from fl_dpftrl import Plan

    if not path.is_dir():
        return Plan.load(path), None
    from fl_dpftrl.strategies.storage.public import read_plan

    return read_plan(path)


def _run(path: Path, plan: "Plan", done: int | None) -> dict[str, Any]:
    return {
        "path": str(path),
        "participation": plan.participation,
        "rounds": plan.rounds,
        "rounds_done": done,
        "epsilon": _finite(plan.epsilon),
        "delta": plan.delta,
    }


def _finite(epsilon: float) -> float | None:
    return epsilon if math.isfinite(epsilon) else None
