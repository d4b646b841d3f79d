"""From the arguments of `describe` and `score` to what a run asks and keeps."""

import hashlib
from collections.abc import Mapping
from functools import partial
from typing import Any

from flwr.app import ArrayRecord
from numpy.typing import NDArray

from fl_dpftrl.questions import describing, scoring
from fl_dpftrl.questions.scores import Scores
from fl_dpftrl.questions.statistics import Statistics
from fl_dpftrl.strategies.run.questions import Query


def of_columns(columns: object, share: float) -> Query[Statistics]:
    checked = describing.checked_columns(columns)
    estimate = partial(describing.describe, columns=checked)
    return Query("statistics", share, ascii(checked), estimate, Statistics.as_json)


def of_predictions(
    models: Mapping[str, object], task: str, classes: object, bounds: object, share: float
) -> Query[list[Scores]]:
    arguments: dict[str, Any] = {"names": list(models), "classes": classes, "bounds": bounds}
    checked = scoring.checked_task(task, **arguments)
    estimate = partial(scoring.score, task=task, **arguments)
    return _of_models([*models.values()], checked, estimate, share, task)


def of_metrics(model: object, metrics: object, share: float) -> Query[list[Scores]]:
    checked = scoring.checked_metrics(metrics)
    return _of_models([model], checked, lambda i: [scoring.score_metrics(i, checked)], share, "")


def digest_of_model(model: Mapping[str, NDArray[Any]]) -> str:
    digest = hashlib.sha256()
    for key in sorted(model):
        digest.update(ascii((key, model[key].dtype.str, model[key].shape)).encode())
        digest.update(model[key].tobytes())
    return digest.hexdigest()


def _of_models(
    models: list[Any], arguments: object, estimate: Any, share: float, task: str
) -> Query[list[Scores]]:
    for model in models:
        if not (isinstance(model, ArrayRecord) and model):
            raise ValueError(f"A model to score must be an ArrayRecord, and is {model!r:.80}.")
    digests = [digest_of_model({key: x.numpy() for key, x in own.items()}) for own in models]

    def keep(found: list[Scores]) -> list[dict[str, Any]]:
        return [
            {"model": x, "scores": own.as_json()} for x, own in zip(digests, found, strict=True)
        ]

    return Query("scores", share, ascii((arguments, digests)), estimate, keep, models, task)
