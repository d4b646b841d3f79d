"""Runs a study for a command, and prints what came of it."""

import contextlib
import sys
import textwrap
from pathlib import Path
from typing import Any

from fl_dpftrl.cli.output import print_json, print_lines, print_table, print_text, progress_bars
from fl_dpftrl.simulations.studies.settings import make_study


def run_and_print(
    settings: dict[str, Any], out: Path | None, as_json: bool, *, statement: bool = False
) -> None:
    checked = make_study(settings)

    from fl_dpftrl.simulations.studies import study

    with contextlib.redirect_stdout(sys.stderr):  # What a user's app prints is not a result.
        results = study.run(checked, out, progress_bars())
    if out is not None:
        from fl_dpftrl.simulations.report import write_report

        write_report(results, out)
    if as_json:
        print_json(results)
        return
    print_text("\n" + _heading(results["settings"]))
    _print_runs(results)
    if statement:
        print_lines(results["runs"][0]["statement"], "")
    for note in results["notes"]:
        print_lines(textwrap.fill(f"- {note}", 80, subsequent_indent="  ", break_on_hyphens=False))
    if out is not None:
        print_text(f"\nThe plots, results.json and report.html are in {out}")
    if out is not None and any(run["plan"] for run in results["runs"]):
        print_text(f"Each plan, and its settings as a run config, are in {out / 'deploy'}")
    if checked.save_models:
        print_text(f"The models in {out}/models are NOT private: the study's seeds are known.")


def _heading(settings: dict[str, Any]) -> str:
    text = "{app}: " if settings["app"] else "{data}, {model} model: "
    text += "{population:,} " + ("people in {silos:,} silos" if "silos" in settings else "nodes")
    text += ", {cohort:,} a round, {rounds:,} rounds"
    if settings["seeds"] > 1:
        text += "\nMeans over those of {seeds:,} seeds that finish, ± a 95% interval"
    return text.format_map(settings)


def _print_runs(results: dict[str, Any]) -> None:
    from fl_dpftrl.simulations.report.scale import Scale
    from fl_dpftrl.simulations.report.summary import summarise
    from fl_dpftrl.simulations.report.tables import settings_table, summary_table

    runs = results["runs"]
    rows = summarise(runs, Scale.of(results))
    header, *lines = summary_table(rows)
    # The report has more columns than a terminal has room for.
    shown = [0, 1, 2, 3, -3, *([-2] if any(run["rounds_lost"] for run in runs) else [])]
    print_table([header[i] for i in shown], [[line[i] for i in shown] for line in lines])
    for run in (run for run in runs if run["failure"]):
        budget = f" at ε = {run['target_epsilon']:g}" if run["target_epsilon"] else ""
        print_text(
            f"{run['strategy']}{budget} with seed {run['seed']} failed in round "
            f"{run['failure']['round']}. {run['failure']['error']}\n"
        )
    if results["settings"]["tune"]:
        print_text("Tuning found these settings:")
        header, *lines = settings_table(rows)
        print_table(header, lines)
