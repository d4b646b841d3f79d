"""Gives a command one option for each setting of a study."""

import inspect
from dataclasses import Field, fields
from pathlib import Path
from typing import Annotated, Any

import click
import typer

from fl_dpftrl.cli.options import Command, with_options
from fl_dpftrl.simulations.studies.settings import Study

Out = Annotated[
    Path | None,
    typer.Option(help="A folder for the report. Runs that it already holds are not repeated."),
]

_OTHER_NAMES = {
    "strategy": ["--mechanism"],
    "text_columns": ["--text-column"],
    "ignore_columns": ["--ignore-column"],
}
_COMMA_LISTS = ("strategy", "epsilon", "column_names")


def with_study_options(command: Command) -> Command:
    return with_options(map(_parameter, fields(Study)), command)


def was_given(option: str) -> bool:
    """Its value cannot tell: an app's folder may have another default."""
    source = click.get_current_context().get_parameter_source(option)
    return source is not click.core.ParameterSource.DEFAULT


def settings_from(options: dict[str, Any]) -> dict[str, Any]:
    """The settings that were given, with comma-separated lists taken apart."""
    settings = {name: value for name, value in options.items() if was_given(name)}
    for name in settings.keys() & _COMMA_LISTS:
        settings[name] = [word.strip() for text in settings[name] for word in text.split(",")]
    if "epsilon" in settings:
        try:
            settings["epsilon"] = [float(word) for word in settings["epsilon"]]
        except ValueError:
            given = ",".join(settings["epsilon"])
            raise ValueError(f"epsilon must be numbers such as 1,2,4, and is {given!r}.") from None
    return settings


def _parameter(field: "Field[Any]") -> inspect.Parameter:
    kind, default, help = field.type, field.default, field.metadata["help"]
    if isinstance(default, tuple):
        help += " Several with commas." if field.name in _COMMA_LISTS else " May be repeated."
        help += f" By default {', '.join(map(str, default))}." if default else ""
        kind, default = list[str] | None, None
    names = ["--" + field.name.replace("_", "-"), *_OTHER_NAMES.get(field.name, [])]
    if field.name == "minimize":
        names = ["--minimize/--maximize"]
    annotation = Annotated[kind, typer.Option(*names, help=help)]  # type: ignore[valid-type]
    return inspect.Parameter(
        field.name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation
    )
