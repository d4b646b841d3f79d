"""Writes the API and command references from the docstrings: `python -m docsite.reference`."""

import inspect
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click
import griffe
import typer
from typer.utils import get_params_from_function

from fl_dpftrl.cli.app import app

FOLDER = Path(__file__).parent.parent / "docs" / "reference"
MODULES = (
    "fl_dpftrl",
    "fl_dpftrl.strategies",
    "fl_dpftrl.silos",
    "fl_dpftrl.frameworks.pytorch",
    "fl_dpftrl.frameworks.keras",
    "fl_dpftrl.simulations",
    "fl_dpftrl.simulations.data",
    "fl_dpftrl.simulations.report",
    "fl_dpftrl.simulations.audit",
    "fl_dpftrl.online",
)
_NOTICE = "<!-- Written by `make docs` from the docstrings. Change those, and not this file. -->"


def pages() -> dict[str, str]:
    parts = {"api.md": _api(), "options.md": _commands()}
    return {name: "\n\n".join([next(rest), _NOTICE, *rest]) + "\n" for name, rest in parts.items()}


def _api() -> Iterator[str]:
    """From the source and not from imports, so that no framework need be installed."""
    root = FOLDER.parent.parent
    package: Any = griffe.load("fl_dpftrl", search_paths=[root], resolve_aliases=True)
    yield "# Python API"
    described: set[str] = set()
    for path in MODULES:
        module = package.modules_collection[path]
        yield f"## `{path}`"
        for name in map(str, module.exports):
            yield f"### `{name}`"
            yield from _describe(module[name], described)


def _describe(value: Any, described: set[str]) -> Iterator[str]:
    # Users do not call a class that has private fields: a function makes it for them.
    if value.parameters and not any(p.name.startswith("_") for p in value.parameters):
        text = textwrap.fill(
            _signature(value), 90, subsequent_indent="    ", break_on_hyphens=False
        )
        yield f"```text\n{text}\n```"
    for section in value.docstring.parse("numpy", warnings=False) if value.docstring else ():
        kind = section.kind.value
        if kind == "text":
            yield section.value
        elif kind == "examples":
            yield from (
                f"```pycon\n{t}\n```" if t.startswith(">>>") else t for _, t in section.value
            )
        else:
            yield _table(kind.capitalize(), _entries(section.value))
    if (
        value.is_class
        and ".data." not in value.path
        and (members := dict(_members(value, described)))
    ):
        yield _table("Members", members)


def _entries(items: list[Any]) -> dict[str, str]:
    """The parser repeats a description for each of the names that share it."""
    names: dict[str, list[str]] = {}
    for item in items:
        names.setdefault(item.description, []).append(f"`{item.name}`")
    return {", ".join(shared): description for description, shared in names.items()}


def _members(kind: Any, described: set[str]) -> Iterator[tuple[str, str]]:
    """A member that several classes inherit is described with the first of them."""
    for name, member in kind.all_members.items():
        public = not name.startswith("_")
        if public and member.docstring and member.canonical_path not in described:
            described.add(member.canonical_path)
            shown = _signature(member) if member.is_function else name
            yield f"`{shown}`", member.docstring.value.partition("\n\nParameters")[0]


def _signature(value: Any) -> str:
    words: list[str] = []
    for parameter in value.parameters:
        kind = parameter.kind.name
        if kind == "keyword_only" and "*" not in words:
            words.append("*")
        if parameter.name == "unknown":  # It only refuses.
            continue
        if kind.startswith("var_"):
            words.append(("**" if kind == "var_keyword" else "*") + parameter.name)
        elif parameter.name not in ("self", "cls"):
            default = parameter.default
            if str(default).startswith("setting("):  # A field with its line of help.
                default = default.arguments[0]
            if str(default).isupper() and isinstance(default, griffe.ExprName):  # A constant.
                default = value.modules_collection[default.canonical_path].value
            words.append(parameter.name + (f"={default}" if default else ""))
    return f"{value.name}({', '.join(words)})"


def _commands() -> Iterator[str]:
    yield "# Command options"
    for name, command in _leaves(typer.main.get_command(app)):
        yield f"## `fl-dpftrl {name}`"
        yield inspect.cleandoc(command.help or "")
        if name == "simulate":
            yield "It takes the options of `compare`."
        else:
            yield _table("Options", dict(_option(each, command) for each in command.params))


def _leaves(group: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from _leaves(command, f"{prefix}{name} ")
        else:
            yield prefix + name, command


def _option(option: click.Parameter, command: Any) -> tuple[str, str]:
    names = [*option.opts, *option.secondary_opts]
    if option.param_type_name == "argument":
        # Click 8.5 resets the help that Typer gives an argument.
        declared = get_params_from_function(command.callback)[str(option.name)].default
        return f"`{option.human_readable_name}`", declared.help
    plain = isinstance(option.default, str | int | float) and option.default is not False
    default = f" Default: `{option.default}`." if plain else ""
    return ", ".join(f"`{name}`" for name in names), f"{getattr(option, 'help', '') or ''}{default}"


def _table(title: str, rows: dict[str, str]) -> str:
    cells = (" ".join(text.split()).replace("|", "\\|") for text in rows.values())
    lines = (f"| {name} | {cell} |" for name, cell in zip(rows, cells, strict=True))
    return "\n".join([f"| {title} | |", "|---|---|", *lines])


if __name__ == "__main__":
    for file, text in pages().items():
        (FOLDER / file).write_text(text, "utf-8")
