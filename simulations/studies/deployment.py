"""Hands a row's settings to a deployment: a run-config table, and the plan that the row ran."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from fl_dpftrl.simulations.learners.contract import Metric, Scores
from fl_dpftrl.simulations.studies.contenders import Contender
from fl_dpftrl.simulations.studies.hyperparameters import Hyperparameters
from fl_dpftrl.simulations.studies.preparing.ready import ReadyStrategy
from fl_dpftrl.simulations.studies.settings import Study
from fl_dpftrl.strategies import AdaptiveClipping

_KEYS = {"momentum": "plan-momentum", "num_sampled_clients": "cohort"}
_MARK = "# The settings of {name} in a study"
_HEADER = f"""\
{_MARK}, for from_run_config. In an app's pyproject.toml, the table
# is called [tool.flwr.app.config.dpftrl]. It has no seed: a deployment's noise must be secret.
# {{name}}.plan.json is the plan that ran.
"""


def why_useless(run: Mapping[str, Any], metric: Metric, baseline: tuple[str, Scores]) -> str | None:
    """Why nobody should take this run's settings, or None."""
    if run["failure"]:
        return "it failed"
    if run["unusable_replies"] > run["usable_replies"]:
        return "most of its replies were unusable"
    if metric.merit(run["metrics"]) <= metric.to_beat(baseline[1]):
        return f"it did no better than {baseline[0]}"
    if run["stop"]:
        return "a deployment would stop it"
    return None


def write_deployments(
    out: Path, study: Study, rows: Iterable[tuple[Contender, Hyperparameters]]
) -> None:
    """Make `deploy/` hold these rows and no others. Flower's strategies have no run config.

    An earlier study's files may be the only copy of good settings, so they are moved, not deleted.
    """
    import tomli_w

    folder, written = out / "deploy", set()
    for contender, settings in rows:
        ready, name = contender.prepare(settings), contender.file_name
        if ready.plan:
            folder.mkdir(exist_ok=True)
            ready.plan.save(folder / f"{name}.plan.json")
            header = _header(study, name, settings, ready.colluders)
            text = f"{header}\n{tomli_w.dumps({'dpftrl': _table(ready)})}"
            (folder / f"{name}.toml").write_text(text, encoding="utf-8")
            written.add(name)
    for table in sorted(folder.glob("*.toml")):
        ours = table.read_bytes().startswith(_MARK.format(name=table.stem).encode())
        if ours and table.stem not in written:
            (out / "deploy-earlier").mkdir(exist_ok=True)
            for file in filter(Path.exists, (table, folder / f"{table.stem}.plan.json")):
                file.replace(out / "deploy-earlier" / file.name)


def _table(ready: ReadyStrategy) -> dict[str, Any]:
    table: dict[str, Any] = {}
    for name, value in ((ready.plan_arguments or {}) | (ready.arguments or {})).items():
        if isinstance(value, AdaptiveClipping):
            table["target-quantile"], value = value.target_quantile, value.initial
        table[_KEYS.get(name, name.replace("_", "-"))] = value
    return table if ready.colluders is None else table | {"consortium": "consortium.toml"}


def _header(study: Study, name: str, settings: Hyperparameters, colluders: int | None) -> str:
    header = _HEADER.format(name=name)
    if settings.clipping_norm is None:
        header += "# It has no clipping norm, since the run finds its own settings.\n"
    if colluders is not None:
        header += (
            "# consortium.toml is the file that your silos join with `fl-dpftrl silo join`. The "
            f"study's had\n# colluders = {colluders}.\n"
        )
    if settings.learning_rate is not None:
        header += (
            f"# Each node ran SGD with learning rate {settings.learning_rate:g}, batch size "
            f"{study.batch_size} and local epochs {study.local_epochs}.\n"
        )
    return header
