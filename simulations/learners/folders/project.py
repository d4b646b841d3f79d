"""What an app's pyproject.toml says: its two components, and its run config."""

import hashlib
import os
import sys
import tomllib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp

from fl_dpftrl import checks
from fl_dpftrl import flower_private as flower
from fl_dpftrl.silos import generators
from fl_dpftrl.simulations.data import limits
from fl_dpftrl.simulations.learners.seeding import seed_generators
from fl_dpftrl.simulations.user_functions import load_function, without_flowers_log

_FILE = "pyproject.toml"


@dataclass(frozen=True)
class Project:
    server_app: ServerApp
    client_app: ClientApp
    run_config: dict[str, Any]
    nodes: int | None
    """The size of its simulation, which apps for earlier versions of Flower keep in this file."""
    digest: str
    """A hash of its run config and its Python files."""


def read_project(path: str, overrides: Sequence[str] = ()) -> Project:
    """`overrides` are written as for `flwr run --run-config`."""
    file = Path(path).expanduser().resolve()
    file = file if file.name == _FILE else file / _FILE
    if not file.is_file():
        raise ValueError(
            f"app must be a Flower app's folder, or have the form package.module:function. There "
            f"is no {file}."
        )
    try:
        document = tomllib.loads(file.read_text(encoding="utf-8-sig"))
        run_config = flower.flatten_dict(_table(document, "tool", "flwr", "app", "config"))
    except ValueError as error:
        raise ValueError(f"{file} cannot be read: {error}") from error
    run_config |= _changes(overrides, run_config)

    names = _table(document, "tool", "flwr", "app", "components")
    for key in ("serverapp", "clientapp"):
        if not isinstance(names.get(key), str):
            raise ValueError(f"{file} names no {key} under [tool.flwr.app.components].")
    _import_from(file.parent, {names[key] for key in ("serverapp", "clientapp")})
    server_app = _component(names, "serverapp", ServerApp)
    client_app = _component(names, "clientapp", ClientApp)

    digest = hashlib.sha256(repr((sorted(names.items()), sorted(run_config.items()))).encode())
    for source in _sources(file.parent):
        digest.update(source.read_bytes())
    return Project(server_app, client_app, run_config, _nodes(document), digest.hexdigest())


def _table(document: dict[str, Any], *keys: str) -> dict[str, Any]:
    for key in keys:
        document = inner if isinstance(inner := document.get(key), dict) else {}
    return document


def _changes(overrides: Sequence[str], run_config: dict[str, Any]) -> dict[str, Any]:
    changes: dict[str, Any] = {}
    for line in overrides:
        try:
            given = flower.parse_config_args([line])
        except click.ClickException:
            given = {}
        if not given:
            raise ValueError(f"run_config must read like 'a=1 b=\"text\"', and is {line!r}.")
        changes |= given
    for key in changes:
        if key not in run_config:
            known = ", ".join(run_config) or "none"
            raise ValueError(f"The app's run config has no key {key!r}. Its keys: {known}.")
    return changes


def _import_from(folder: Path, references: set[str]) -> None:
    """This process may hold another app of the same name, or this one before an edit."""
    sys.path[:] = dict.fromkeys([str(folder), os.getcwd(), *sys.path])
    packages = {name.partition(":")[0].partition(".")[0] for name in references}
    for name in list(sys.modules):
        if name.partition(".")[0] in packages:
            del sys.modules[name]


def _component(names: dict[str, Any], key: str, kind: type) -> Any:
    with generators.restored(), without_flowers_log():
        seed_generators(0)
        component = load_function(names[key], key)
    if not isinstance(component, kind):
        found = type(component).__name__
        raise ValueError(f"{key} {names[key]} must be a {kind.__name__}, and is a {found}.")
    return component


def _nodes(document: dict[str, Any]) -> int | None:
    federations = _table(document, "tool", "flwr", "federations")
    nodes = _table(federations, str(federations.get("default")), "options").get("num-supernodes")
    return None if nodes is None else checks.whole("num-supernodes", nodes, at_most=limits.NODES)


def _sources(folder: Path) -> Iterator[Path]:
    """Not the script that starts the study, which changes with every seed that is added to it."""
    script = Path(getattr(sys.modules["__main__"], "__file__", None) or "").resolve()
    for place, inner, files in os.walk(folder):
        inner[:] = sorted(name for name in inner if name.isidentifier())  # Not site-packages.
        paths = (Path(place, name) for name in sorted(files) if name.endswith(".py"))
        yield from (path for path in paths if path != script and path.is_file())
