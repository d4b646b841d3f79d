"""The commands of `fl-dpftrl silo` that decide which code runs beside a silo's data."""

import os
from pathlib import Path
from typing import Annotated

import typer

from fl_dpftrl.cli.output import print_lines, print_table
from fl_dpftrl.cli.silo import Folder

File = Annotated[Path, typer.Argument(help="The app's bundle, which `flwr build` writes.")]


def unpack(
    file: File, out: Annotated[Path, typer.Argument(help="A new folder for its files.")]
) -> None:
    """Write out exactly the code that a bundle's hash stands for, to be read. None of it runs."""
    from fl_dpftrl.silos.guard.bundle import Bundle

    bundle = Bundle.load(file)
    bundle.unpack(out)
    print_lines(f"{out} now holds {bundle.title}, with the hash {bundle.hash}")
    rows = [[name, f"{len(content.splitlines()):,}"] for name, content in bundle.files.items()]
    print_table(["file", "lines"], rows)
    print_lines(f"A silo runs {bundle.client_app!a}, and all that this imports.")


def approve(folder: Folder, file: File) -> None:
    """Let this bundle run on the silo's data. Read it first, with unpack."""
    from fl_dpftrl.silos.folder.book import Book
    from fl_dpftrl.silos.guard import approvals
    from fl_dpftrl.silos.guard.bundle import Bundle

    bundle = Bundle.load(file)
    with Book.held(folder) as book:
        approvals.approve(book, bundle)
    print_lines(f"{book.name} has approved {bundle.title}, with the hash {bundle.hash}")


def withdraw(
    folder: Folder,
    app: Annotated[str, typer.Argument(help="Its hash, or the first digits, as status shows.")],
) -> None:
    """Refuse an approved bundle from its next message on."""
    from fl_dpftrl.silos.folder.book import Book
    from fl_dpftrl.silos.guard import approvals

    with Book.held(folder) as book:
        print_lines(f"{book.name} no longer runs {approvals.withdraw(book, app)}")


def run(
    folder: Folder,
    arguments: Annotated[list[str], typer.Argument(help="After --, those of flower-supernode.")],
) -> None:
    """Start a SuperNode that runs only approved bundles, with dpftrl-folder in its node config."""
    # A silo talks to its SuperLink alone. Flower reads the first of these when it is imported.
    os.environ |= {"FLWR_TELEMETRY_ENABLED": "0", "FLWR_DISABLE_UPDATE_CHECK": "1"}
    from fl_dpftrl.silos.guard.supernode import run_supernode

    run_supernode(folder, arguments)
