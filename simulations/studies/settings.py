"""The settings of a study. Command options, TOML keys and Python arguments all come from here.

`fl-dpftrl --help` imports this module, so it imports nothing heavy.
"""

import difflib
import json
import os
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path
from typing import Any

from fl_dpftrl.checks import flag, real, whole
from fl_dpftrl.simulations.data.source import DataSource, one_of, setting, text

MAX_RUNS = 10_000
_MAX_FILE_BYTES = 100_000
_NODE_ROWS = (
    *("non-private", "flower-dp", "independent", "independent-sampled", "banded-sampled"),
    *("tree", "auto", "blt"),
)
_RECORD_ROWS = ("non-private", "silo-dp-sgd", "consortium", "auto")
_count = partial(whole, at_most=1_000_000)
_size = partial(real, above=0)
_budget = partial(real, at_least=1e-3, at_most=1e3)
_fraction = partial(real, at_least=0, below=1)


def _several(name: str, value: object, each: Any) -> tuple[Any, ...]:
    if not (values := value if isinstance(value, list | tuple) else [value]):
        raise ValueError(f"{name} must have at least one value.")
    return tuple(dict.fromkeys(each(name, one) for one in values))


def _overrides(name: str, value: object) -> tuple[str, ...]:
    if isinstance(value, Mapping):
        return tuple(pair for key, each in value.items() for pair in _written(key, each))
    return tuple(
        text(name, each) for each in (value if isinstance(value, list | tuple) else [value])
    )


def _written(key: str, value: object) -> list[str]:
    """As on Flower's command line, where a table's keys have dots."""
    if isinstance(value, Mapping):
        return [pair for inner, each in value.items() for pair in _written(f"{key}.{inner}", each)]
    return [f"{key}={json.dumps(value, ensure_ascii=False, default=str)}"]


def is_folder(app: object) -> bool:
    """Whether the setting `app` is a path, and not the name of a function."""
    return isinstance(app, os.PathLike) or (
        isinstance(app, str) and (":" not in app or os.path.exists(app))
    )


@dataclass(frozen=True)
class Study(DataSource):
    """Trains every strategy at every ε with every seed. The defaults are the default comparison."""

    strategy: tuple[str, ...] = setting(
        _NODE_ROWS,
        "non-private, flower-dp (with silos, silo-dp-sgd and consortium), independent-sampled, "
        "banded-sampled, auto or a mechanism.",
        _several,
        each=text,
    )
    epsilon: tuple[float, ...] = setting(
        (2.0,), "The privacy budget of a whole run.", _several, each=_budget
    )
    delta: float = setting(1e-5, "The delta that goes with epsilon.", real, above=0, below=1)
    rounds: int = setting(100, "The number of rounds.", whole, at_most=100_000)
    unit: str = setting(
        "node", "Protect each node, or each record or person in silos.", one_of("node", "record")
    )
    cohort: int = setting(100, "Nodes a round, or with silos people a round.", _count)
    min_separation: int | None = setting(
        None, "Least rounds between two turns of a node. By default nodes online / cohort.", whole
    )
    colluders: int = setting(
        1, "How many of a consortium's silos may side with the server.", whole, at_least=0
    )
    statistics: float = setting(0.0, "With silos, the plans' share for describe.", _fraction)
    holdout: float = setting(0.0, "With silos, the share of people who never train.", _fraction)
    seed: int = setting(0, "The first seed.", whole, at_least=0, at_most=2**31)
    seeds: int = setting(1, "How many seeds to run.", whole, at_most=1000)
    tune: int = setting(0, "Tuning runs for each row.", whole, at_least=0, at_most=1000)

    app: str | None = setting(
        None,
        "A Flower app's folder, or package.module:function that returns an App. It brings the data "
        "and the model, and a folder also its rounds, its cohort and any plan that it has.",
        text,
    )
    run_config: tuple[str, ...] = setting(
        (), "Changes to the run config of an app's folder, as for flwr run.", _overrides
    )
    score: str | None = setting(
        None,
        "For an app's folder that has no evaluate_fn, the task that it gives strategy.score: "
        "binary, classes or regression.",
        one_of("binary", "classes", "regression"),
    )
    metric: str | None = setting(
        None, "The score to tune and compare by. By default accuracy, rmse or loss.", text
    )
    minimize: bool | None = setting(
        None, "Whether a lower score is better. By default the metric's name decides.", flag
    )
    save_models: bool = setting(False, "Keep the trained models, which are not private.", flag)

    model: str = setting(
        "linear", "linear, linear-centred, scattering, mlp, cnn or package.module:function.", text
    )
    local_epochs: int = setting(1, "A node's passes over its data a round.", whole, at_most=1000)
    batch_size: int = setting(32, "Examples in one local step.", _count)
    learning_rate: float | None = setting(None, "The nodes' step. By default 0.1.", _size)
    clipping_norm: float | None = setting(
        None, "The bound on an update. By default each of our rows finds its own.", _size
    )
    server_learning_rate: float | None = setting(
        None, "The server's step. By default found with the norm.", _size
    )
    server_momentum: float | None = setting(
        None, "Its momentum. By default found with the norm.", _fraction
    )
    adaptive_clipping: float | None = setting(
        None, "Start DP-FTRL's clipping norm here, and let it track the median update.", _size
    )

    dropout: float = setting(0.0, "The chance that a chosen node fails to reply.", _fraction)
    online_share: float = setting(
        1.0, "The share of each day for which a node is online.", real, above=0, at_most=1
    )
    day_length: int = setting(24, "Rounds in a day.", _count)
    engine: str = setting(
        "local", "local (this process) or ray (Flower's runtime).", one_of("local", "ray")
    )

    def __post_init__(self) -> None:
        if self.unit == "record" and self.strategy is _NODE_ROWS:
            object.__setattr__(self, "strategy", _RECORD_ROWS)
        if isinstance(self.app, os.PathLike):
            object.__setattr__(self, "app", os.fspath(self.app))
        super().__post_init__()
        for each in fields(self):
            if each.name in self.unused and getattr(self, each.name) != each.default:
                raise ValueError(f"{each.name} does not apply to {self.unused[each.name]}.")
        if self.unit == "record" and self.app and not self.population:
            raise ValueError(
                "unit record needs population: roughly how many people the silos hold."
            )
        if self.unit == "record" and not (self.silos or self.silo_column or "silos" in self.unused):
            raise ValueError("unit record needs silos or silo_column, to say what the silos are.")
        if self.runs > MAX_RUNS:
            raise ValueError(
                f"This study would make {self.runs:,} runs, and the limit is {MAX_RUNS:,}. Use "
                "fewer strategies, budgets, seeds or tuning runs."
            )

    @property
    def rows(self) -> list[tuple[str, float | None]]:
        """Each strategy at each ε. Without privacy there is one row, and it comes first."""
        names = [name for name in self.strategy if name != "non-private"]
        rows: list[tuple[str, float | None]] = [(n, e) for e in self.epsilon for n in names]
        return [("non-private", None), *rows] if "non-private" in self.strategy else rows

    @property
    def runs(self) -> int:
        return len(self.rows) * (self.tune + self.seeds)

    @property
    def unused(self) -> dict[str, str]:
        """The settings that this kind of study has no use for, each with the kind."""
        of_silos = ("silos", "silo_column", "colluders", "statistics", "holdout", "score")
        unused = dict.fromkeys(of_silos, "a study of nodes: set unit to record")
        if self.unit == "record":
            local = ("local_epochs", "batch_size", "learning_rate", "adaptive_clipping")
            unused = dict.fromkeys(local, "silos, which send gradients and take no step")
            unused["min_separation"] = "silos, where it follows from population and cohort"
        if not is_folder(self.app):
            unused["run_config"] = unused["score"] = "a study that is not of an app's folder"
        if self.app is not None:
            sizes = ("population", "silos") if is_folder(self.app) else ("population",)
            data = [each.name for each in fields(DataSource) if each.name not in sizes]
            own = (*data, "model", "local_epochs", "batch_size", "learning_rate")
            unused |= dict.fromkeys(own, "an app, which brings its own data, model and training")
        return unused


def make_study(settings: Mapping[str, Any]) -> Study:
    """Make a study from settings by name, and refuse a name that is not one."""
    names = [each.name for each in fields(Study)]
    for name in settings:
        if name not in names:
            close = difflib.get_close_matches(name.lower(), names, n=1)
            advice = f"Did you mean {close[0]}?" if close else f"They are {', '.join(names)}."
            raise ValueError(f"{name!r} is not one of a study's settings. {advice}")
    return Study(**settings)


def read_settings(path: Path) -> dict[str, Any]:
    """Read a study's TOML file. Data or an app that lies beside it is found from anywhere."""
    if path.stat().st_size > _MAX_FILE_BYTES:
        raise ValueError(f"{path} is too large for a study file: over {_MAX_FILE_BYTES:,} bytes.")
    try:
        written = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise ValueError(f"{path} is not a TOML file in UTF-8: {error}") from error
    if not written:
        raise ValueError(f"{path} holds no settings.")
    settings = {key.replace("-", "_"): value for key, value in written.items()}
    if len(settings) < len(written):
        raise ValueError(f"{path} gives a setting twice, once with - and once with _.")
    for key in ("data", "app"):
        if isinstance(name := settings.get(key), str) and name and (path.parent / name).exists():
            settings[key] = str(path.parent / name)
    return settings
