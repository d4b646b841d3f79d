"""Hands a row's settings to a deployment: a run-config table, and the plan that the row ran."""

from pathlib import Path
from typing import Any

import tomli_w

from fl_dpftrl.simulations.studies.contenders import Contender
from fl_dpftrl.simulations.studies.hyperparameters import Hyperparameters
from fl_dpftrl.simulations.studies.settings import Study
from fl_dpftrl.strategies import AdaptiveClipping

_KEYS = {"momentum": "plan-momentum", "num_sampled_clients": "cohort"}
_HEADER = """\
# The settings of {name} in a study, for from_run_config. In an app's pyproject.toml, the table
# is called [tool.flwr.app.config.dpftrl]. It has no seed: a deployment's noise must be secret.
# {name}.plan.json is the plan that ran.
"""
_WARNING = """\
# WARNING: with {useless} of {seeds} seeds, these settings failed or did no better than the study's
# baseline. A deployment may spend its budget on a useless model.
"""


def write_deployment(
    folder: Path, study: Study, contender: Contender, settings: Hyperparameters, useless: int
) -> None:
    """Only our own strategies can be deployed from a run config. The others get no files.

    `useless` counts the seeds whose runs failed or did not beat the baseline.
    """
    ready = contender.prepare(settings)
    if not (ready.plan and ready.plan_arguments and ready.arguments):
        return
    table: dict[str, Any] = {}
    for name, value in (ready.plan_arguments | ready.arguments).items():
        if isinstance(value, AdaptiveClipping):
            table["target-quantile"], value = value.target_quantile, value.initial
        table[_KEYS.get(name, name.replace("_", "-"))] = value
    header = _HEADER.format(name=contender.file_name)
    if settings.learning_rate is not None:
        header += (
            f"# Each node ran SGD with learning rate {settings.learning_rate:g}, batch size "
            f"{study.batch_size} and local epochs {study.local_epochs}.\n"
        )
    if useless:
        header += _WARNING.format(useless=useless, seeds=study.seeds)
    folder.mkdir(exist_ok=True)
    ready.plan.save(folder / f"{contender.file_name}.plan.json")
    text = f"{header}\n{tomli_w.dumps({'dpftrl': table})}"
    (folder / f"{contender.file_name}.toml").write_text(text, encoding="utf-8")
