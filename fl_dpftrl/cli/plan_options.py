"""The options that describe a plan, for every command that makes one."""

import inspect
from dataclasses import dataclass
from typing import Annotated, Any

from typer import Option

from fl_dpftrl.cli.options import Command, with_options


@dataclass(kw_only=True)
class _Shared:
    """Each is an argument of `make_plan`."""

    noise_multiplier: Annotated[
        float | None,
        Option(help="The noise in clipping norms, instead of --epsilon. Needs --mechanism."),
    ] = None
    min_separation: Annotated[
        int | None, Option(help="The least difference between two rounds of one node.")
    ] = None
    max_participations: Annotated[
        int | None,
        Option(help="The most rounds that one node takes part in. Default: all that fit."),
    ] = None
    unit: Annotated[
        str, Option(help="What is hidden: a node, or the record of one person in a silo.")
    ] = "node"
    participation: Annotated[
        str | None,
        Option(
            help="separated, cyclic or sampled. Default: separated for nodes, and the rule of "
            "least error for records."
        ),
    ] = None
    mechanism: Annotated[
        str,
        Option(
            help="auto, independent, prefix, tree-plain, tree, blt, banded, banded-inverse, "
            "dense, or a .npy file that holds your own matrix C."
        ),
    ] = "auto"
    max_buffers: Annotated[
        str,
        Option(
            metavar="INTEGER|none",
            help="The most model-sized arrays that the choice of auto keeps or regenerates in a "
            "round.",
        ),
    ] = "16"
    bands: Annotated[int | None, Option(help="The bands of banded and banded-inverse.")] = None
    restart_every: Annotated[
        int | None, Option(help="The rounds after which a tree starts anew.")
    ] = None
    objective: Annotated[str, Option(help="The error to minimise: mean, max or windowed.")] = "mean"
    window: Annotated[
        int | None, Option(help="The rounds in a window of the windowed objective.")
    ] = None
    momentum: Annotated[float, Option(help="The server momentum to optimise for.")] = 0.0
    learning_rates: Annotated[
        str | None,
        Option(metavar="X,Y,...", help="The server learning rate of each round, to optimise for."),
    ] = None


def with_plan_options(command: Command) -> Command:
    return with_options(inspect.signature(_Shared).parameters.values(), command)


def plan_arguments(options: dict[str, Any]) -> dict[str, Any]:
    """The shared options as `make_plan` takes them."""
    return options | {
        "mechanism": _mechanism(options["mechanism"]),
        "max_buffers": _max_buffers(options["max_buffers"]),
        "learning_rates": _learning_rates(options["learning_rates"]),
    }


def _mechanism(text: str) -> Any:
    """A mechanism's name as it is, or the matrix in a .npy file."""
    from numpy.lib.format import open_memmap

    if not text.lower().endswith(".npy"):
        return text
    try:
        # Mapping refuses pickles, and lets a matrix of the wrong size be refused unread.
        return open_memmap(text, mode="r")
    except ValueError as error:
        raise ValueError(f"{text} is not an array written by numpy.save: {error}") from None


def _max_buffers(text: str) -> int | None:
    if text.lower() == "none":
        return None
    if not text.isdecimal():
        raise ValueError(f"--max-buffers must be a whole number or none, and is {text!r}.")
    return int(text)


def _learning_rates(text: str | None) -> list[float] | None:
    try:
        return None if text is None else [float(rate) for rate in text.split(",")]
    except ValueError as error:
        raise ValueError(f"--learning-rates must be numbers between commas: {error}.") from None
