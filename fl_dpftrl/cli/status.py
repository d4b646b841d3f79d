"""`fl-dpftrl status`: where a run with a state folder stands."""

from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Annotated, Any

import typer

from fl_dpftrl.cli.options import Json
from fl_dpftrl.cli.output import print_json, print_lines

Folder = Annotated[Path, typer.Argument(metavar="DIR", help="The strategy's state_dir.")]


def status(folder: Folder, json: Json = False) -> None:
    """Show a run's progress, its process and its privacy statement, even while it goes on."""
    from fl_dpftrl.plans.statement import format_statement
    from fl_dpftrl.strategies.storage.public import read_status

    report = read_status(folder)
    if json:
        print_json(report)
        return
    committed = datetime.fromisoformat(report["last_commit"])
    age = timedelta(seconds=max(0, int((datetime.now(UTC) - committed).total_seconds())))
    print_lines(
        f"Rounds done: {report['rounds_done']:,} of {report['rounds']:,}",
        spent(report),
        f"Last commit: {committed.astimezone():%Y-%m-%d %H:%M:%S %z} ({age} ago)",
        f"Held by: {_holder(report)}",
        *([f"Waiting: {report['waiting']}"] if report["waiting"] else []),
        f"\n{format_statement(report['statement'])}",
    )


def spent(report: Mapping[str, Any]) -> str:
    from fl_dpftrl.privacy.accounting import format_up

    return f"Spent so far: ε = {format_up(report['epsilon_spent'])} at δ = {report['delta']:g}"


def _holder(report: Mapping[str, Any]) -> str:
    if holder := report["holder"]:
        return f"process {holder['pid']} on {holder['host']}"
    if report["held"] is None:
        return "unknown, since an older version of fl-dpftrl wrote this folder"
    return "no process" if report["finished"] else "no process. Start the run again to go on."
