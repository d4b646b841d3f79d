"""Options that mean the same in every command. Help is in ASCII, which every console has."""

import inspect
from collections.abc import Callable, Iterable
from typing import Annotated

import typer

Command = Callable[..., None]

Epsilon = Annotated[float, typer.Option(help="The privacy budget of the whole run.")]
Delta = Annotated[float, typer.Option(help="The delta that goes with epsilon.")]
Rounds = Annotated[int, typer.Option(help="The number of rounds.")]
Seed = Annotated[int, typer.Option(help="Makes the run repeatable.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON document and nothing else.")]


def with_options(shared: Iterable[inspect.Parameter], command: Command) -> Command:
    """Show Typer these options in place of the command's `**options`, unless it has its own."""
    *own, _ = inspect.signature(command).parameters.values()
    taken = {each.name for each in own}
    parameters = own + [each for each in shared if each.name not in taken]
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {each.name: each.annotation for each in parameters}
    return command
