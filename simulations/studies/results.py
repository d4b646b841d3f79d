"""The results document, which `--json` prints and the report is made from."""

import contextlib
import importlib.metadata
import math
import platform
import shlex
from dataclasses import asdict, fields
from typing import Any

from fl_dpftrl.simulations.learners.contract import Learner, Metric, Scores
from fl_dpftrl.simulations.studies.contenders import Contender
from fl_dpftrl.simulations.studies.formats import FORMAT, picture_of
from fl_dpftrl.simulations.studies.notes import notes_on
from fl_dpftrl.simulations.studies.preparing.ready import ReadyStrategy
from fl_dpftrl.simulations.studies.settings import Study, is_folder


def document(
    study: Study,
    learner: Learner,
    metric: Metric,
    baseline: tuple[str, Scores],
    data_notes: list[str],
    strategies: list[tuple[Contender, ReadyStrategy]],
    runs: list[dict[str, Any]],
) -> dict[str, Any]:
    settings = {
        name: list(value) if isinstance(value, tuple) else value
        for name, value in asdict(study).items()
        if name not in study.unused
    }
    name, scores = baseline[0], {k: v if math.isfinite(v) else None for k, v in baseline[1].items()}
    silos = {"silos": learner.nodes} if study.unit == "record" else {}
    plans: dict[str, Any] = {}
    for contender, ready in sorted(strategies, key=lambda pair: pair[0].target_epsilon or 0):
        if ready.plan and contender.target_epsilon:
            plans.setdefault(contender.name, ready.plan)
    return {
        "format": FORMAT,
        "settings": settings | {"population": learner.population} | silos,
        "versions": versions(learner),
        "command": command(study),
        "metric": asdict(metric),
        "baseline": {"name": name, "metrics": scores},
        "notes": [*notes_on(study, metric, (name, scores), runs), *data_notes],
        "runs": runs,
        "noising_matrices": {name: picture_of(plan.factorization) for name, plan in plans.items()},
    }


def versions(learner: Learner) -> dict[str, str]:
    installed = {"python": platform.python_version()}
    for package in ("fl-dpftrl", "flwr", "dp-accounting", *learner.packages, "numpy", "scipy"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            installed[package] = importlib.metadata.version(package)
    return installed


def command(study: Study) -> str:
    """The command that gives these results again, however the study was started."""
    words = ["fl-dpftrl", "compare"]
    # Where these are left out, an app's folder decides them, and not their defaults.
    spelled = ["epsilon", "delta", "rounds", "unit", "cohort"] if is_folder(study.app) else []
    spelled += ["statistics", "holdout"] if spelled and study.unit == "record" else []
    for field in fields(study):
        value, option = getattr(study, field.name), "--" + field.name.replace("_", "-")
        if (value == field.default and field.name not in spelled) or field.name == "save_models":
            continue
        if isinstance(value, bool):
            words.append(option if value else "--maximize")  # Only `minimize` can be turned off.
        else:
            for each in value if isinstance(value, tuple) else [value]:
                words += [option, str(each)]
    return shlex.join(words)
