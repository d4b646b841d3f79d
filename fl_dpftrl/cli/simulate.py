"""fl-dpftrl simulate"""

from typing import Annotated, Any

import typer

from fl_dpftrl.cli.options import Epsilon, Json
from fl_dpftrl.cli.study_options import Out, settings_from, was_given, with_study_options
from fl_dpftrl.cli.study_output import run_and_print
from fl_dpftrl.simulations.studies.settings import is_folder

Strategy = Annotated[
    str | None,
    typer.Option(
        "--strategy",
        "--mechanism",
        help="A mechanism, or a row of compare. By default blt, or auto with silos or a folder.",
    ),
]


@with_study_options
def simulate(
    strategy: Strategy = None,
    epsilon: Epsilon = 2.0,
    out: Out = None,
    as_json: Json = False,
    **options: Any,
) -> None:
    """Train a model with one strategy, and show its privacy statement."""
    if strategy is None:  # A folder says only later whether it is of silos.
        strategy = "auto" if options["unit"] == "record" or is_folder(options["app"]) else "blt"
    settings = settings_from(options) | {"strategy": strategy}
    if was_given("epsilon"):
        settings["epsilon"] = epsilon
    run_and_print(settings, out, as_json, statement=True)
