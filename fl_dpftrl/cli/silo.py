"""`fl-dpftrl silo`: what a silo's own staff do with its folder."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from fl_dpftrl.cli.options import Json
from fl_dpftrl.cli.output import print_json, print_lines, print_table

silo = typer.Typer(help="Keep a silo's own key, consortium and privacy budget.")

Folder = Annotated[Path, typer.Argument(help="The silo's own folder.")]
Run = Annotated[str, typer.Argument(help="A run's id, or its first digits, as status shows them.")]
_EPSILON = typer.Option(help="The most that all runs may cost a person together.")
_DELTA = typer.Option(help="The most that the runs' deltas may add up to.")


@silo.command()
def init(
    folder: Folder,
    name: Annotated[str, typer.Option(help="The silo's name in a consortium.")],
    epsilon: Annotated[float, _EPSILON],
    delta: Annotated[float, _DELTA],
    json: Json = False,
) -> None:
    """Make the folder, with a new key and a limit."""
    from fl_dpftrl.silos.folder.book import Book

    book = Book.create(folder, name, epsilon, delta)
    if json:
        print_json({"name": book.name, "key": book.entries["key"]})
        return
    print_lines(
        f"Made {folder}. This line is public, and goes under [silos] in the consortium's file:",
        book.line,
    )


@silo.command()
def join(
    folder: Folder, file: Annotated[Path, typer.Argument(help="The consortium's file.")]
) -> None:
    """Join a consortium, or change its members. From then on, no sum leaves without noise."""
    from fl_dpftrl.silos.consortium.wording import trust
    from fl_dpftrl.silos.folder.book import Book
    from fl_dpftrl.silos.folder.membership import Consortium

    consortium = Consortium.load(file)
    with Book.held(folder) as book:
        book.join(consortium)
    print_lines(
        f"{book.name} has joined: {', '.join(consortium.keys)}.",
        trust(consortium),
        f"Check with each silo, and not through the coordinator, that it sees {consortium.digest}",
    )


@silo.command()
def status(folder: Folder, json: Json = False) -> None:
    """Show who asked, when, what it cost and what is left."""
    from fl_dpftrl.silos.folder.report import report_of

    report = report_of(folder)
    if json:
        print_json(report)
    else:
        _print_status(report)


@silo.command()
def limit(
    folder: Folder,
    epsilon: Annotated[float | None, _EPSILON] = None,
    delta: Annotated[float | None, _DELTA] = None,
) -> None:
    """Change the limit. The folder keeps a record of that."""
    from fl_dpftrl.silos.folder.book import Book

    if epsilon is None and delta is None:
        raise ValueError("Give the new limit with --epsilon, --delta or both.")
    with Book.held(folder) as book:
        book.set_limit(epsilon, delta)
    print_lines(book.entries["acts"][-1]["act"])


@silo.command()
def close(folder: Folder, run: Run) -> None:
    """Refuse a run from now on, and delete its sums. Its charge stays."""
    from fl_dpftrl.silos.folder import open_runs
    from fl_dpftrl.silos.folder.book import Book

    if not run:
        raise ValueError("Give the run's id, as `fl-dpftrl silo status` shows it.")
    with Book.held(folder) as book:
        found = run if open_runs.exists(book, run) else book.find(run)  # It may be uncharged.
        open_runs.close(book, found, "the silo")
    print_lines(f"Run {found} is closed.")


@silo.command()
def statement(
    folder: Folder,
    run: Annotated[str, typer.Argument(help="A run's id. Default: the last run.")] = "",
    json: Json = False,
) -> None:
    """Print a consortium's privacy statement, as this silo worked it out."""
    from fl_dpftrl.plans.statement import format_statement
    from fl_dpftrl.silos.folder.book import Book

    book = Book(folder)
    found = book.statement(book.find(run))
    if json:
        print_json(found)
    else:
        print_lines(format_statement(found))


def _print_status(report: Mapping[str, Any]) -> None:
    from fl_dpftrl.privacy.accounting import format_up

    joined = report["consortium"]
    print_lines(
        f"Silo: {report['name']}, with the key {report['key']}",
        f"Consortium: {', '.join(joined['silos'])}, with colluders = {joined['colluders']} and the "
        f"digest {joined['digest']}"
        if joined
        else "Consortium: none, so the server is trusted with this silo's sums",
        f"Approved apps: {', '.join(report['approved']) or 'none'}",
        *(
            f"{word.capitalize()}: ε = {report[f'epsilon_{word}']:.6g} at δ = "
            f"{report[f'delta_{word}']:g}"
            for word in ("limit", "spent", "left")
        ),
    )
    rows = [
        [
            *(run["run"][:8], run["time"], ascii(run["asker"])[1:-1], str(run["flower_run"])),
            *(format_up(run["epsilon"]), f"{run['delta']:g}", run["state"]),
        ]
        for run in report["runs"]
    ]
    if rows:
        print_table(["run", "charged", "asked by", "Flower's run", "ε", "δ", "state"], rows)
    print_lines(*(f"{act['time']}  {act['act']}" for act in report["acts"]))
