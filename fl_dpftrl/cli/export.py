"""`fl-dpftrl export`: the last released model of a run with a state folder."""

from pathlib import Path
from typing import Annotated

import typer

from fl_dpftrl.cli.options import Json
from fl_dpftrl.cli.output import print_json, print_lines
from fl_dpftrl.cli.status import Folder, spent


def export(
    folder: Folder,
    out: Annotated[Path, typer.Option(help="The file to write, such as model.npz.")],
    json: Json = False,
) -> None:
    """Write a run's last released model, with its statement, statistics and model card."""
    from fl_dpftrl.strategies.storage.public import export_model

    report, beside = export_model(folder, out)
    if json:
        print_json(report)
        return
    print_lines(
        f"Wrote the model after round {report['rounds_done']:,} of {report['rounds']:,} to {out}",
        spent(report),
        f"Wrote its privacy statement to {beside[0]}",
        f"Also wrote {', '.join(map(str, beside[1:]))}",
    )
