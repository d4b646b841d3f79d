"""Runs a study for a command, and prints what came of it."""

import contextlib
import sys
import textwrap
from pathlib import Path
from typing import Any

from fl_dpftrl.cli.output import print_json, print_lines, print_table, print_text, progress_bars
from fl_dpftrl.simulations import extras
from fl_dpftrl.simulations.studies.opening import open_study
from fl_dpftrl.simulations.user_functions import BrokenAppError


def run_and_print(
    settings: dict[str, Any], out: Path | None, as_json: bool, *, statement: bool = False
) -> None:
    """If every run failed, the command ends with status 1, after its report."""
    with contextlib.redirect_stdout(sys.stderr):  # What a user's app prints is not a result.
        checked, project = open_study(settings, extras.REPORTS)

        from fl_dpftrl.simulations.report import write_report
        from fl_dpftrl.simulations.studies import study

        results = study.run(checked, out, progress_bars(), project)
    if out is not None:
        write_report(results, out)
    if as_json:
        print_json(results)
    else:
        _print_results(results, out, statement)
    if all(run["failure"] for run in results["runs"]):
        raise BrokenAppError(
            f"Every run failed. The first: {results['runs'][0]['failure']['error']}"
        )


def _print_results(results: dict[str, Any], out: Path | None, statement: bool) -> None:
    print_text("\n" + _heading(results["settings"]))
    deployable = _print_runs(results)
    if statement:
        print_lines(results["runs"][0]["statement"], "")
    for note in results["notes"]:
        print_lines(textwrap.fill(f"- {note}", 80, subsequent_indent="  ", break_on_hyphens=False))
    if out is not None:
        print_text(f"\nThe plots, results.json and report.html are in {out}")
    if out is not None and deployable:
        print_text(f"Each useful plan, and its settings as a run config, are in {out / 'deploy'}")
    if results["settings"]["save_models"]:
        print_text(f"The models in {out}/models are NOT private: the study's seeds are known.")


def _heading(settings: dict[str, Any]) -> str:
    text = "{app}: " if settings["app"] else "{data}, {model} model: "
    text += "{population:,} " + ("people in {silos:,} silos" if "silos" in settings else "nodes")
    text += ", {cohort:,} a round, {rounds:,} rounds"
    if settings["seeds"] > 1:
        text += "\nMeans over those of {seeds:,} seeds that finish, ± a 95% interval"
    return text.format_map(settings)


def _print_runs(results: dict[str, Any]) -> bool:
    """Returns whether a row has settings to deploy."""
    from fl_dpftrl.simulations.report.scale import Scale
    from fl_dpftrl.simulations.report.summary import summarise
    from fl_dpftrl.simulations.report.tables import CHOSEN, settings_table, summary_table

    runs = results["runs"]
    rows = summarise(runs, Scale.of(results))
    header, *lines = summary_table(rows)
    # The report has more columns than a terminal has room for.
    wanted = ["Noise", "Unusable replies", *["Rounds lost"] * any(r["rounds_lost"] for r in runs)]
    shown = [i for i, title in enumerate(header) if i < 4 or title in wanted]
    print_table([header[i] for i in shown], [[line[i] for i in shown] for line in lines])
    for run in (run for run in runs if run["failure"]):
        budget = f" at ε = {run['target_epsilon']:g}" if run["target_epsilon"] else ""
        print_text(
            f"{run['strategy']}{budget} with seed {run['seed']} failed in round "
            f"{run['failure']['round']}. {run['failure']['error']}\n"
        )
    useful = [row for row in rows if not any(run["useless"] for run in row.runs)]
    tuned = results["settings"]["tune"]
    if listed := [row for row in (useful if tuned else rows) if row.worst["hyperparameters"]]:
        print_text("Tuning found these settings:" if tuned else "The rows ran with these settings:")
        header, *lines = settings_table(listed)
        print_table(header, lines)
        if any(row.worst["chosen_by_round"] for row in listed):
            print_lines(CHOSEN, "")
    return any(row.worst["plan"] for row in useful)
