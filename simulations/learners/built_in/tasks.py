"""How a model's predictions are scored, for classes and for numbers."""

import math
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn import metrics

from fl_dpftrl.simulations.data import Federation
from fl_dpftrl.simulations.learners.contract import Scores

Values = NDArray[Any]

_RARE = 0.2


@dataclass(frozen=True)
class Task:
    """A prediction is a row: one probability for each class, or one number."""

    metrics: Mapping[str, Callable[[Values, Values], float]]
    constant: Callable[[Federation], Values]
    """The best prediction that ignores the features, judged by the training data."""

    def scores(self, labels: Values, predictions: Values, only: str | None = None) -> Scores:
        """A score is NaN where it is not defined, as for a model that diverged."""
        scores = {}
        for name, metric in self.metrics.items():
            if only in (None, name) or name == "accuracy":
                with warnings.catch_warnings(action="ignore"):  # Of classes that a test set lacks.
                    usable = "accuracy" in name or np.isfinite(predictions).all()
                    scores[name] = float(metric(labels, predictions)) if usable else math.nan
        return scores


def risks(data: Federation, predictions: Values) -> Scores:
    """If one of two classes is rare: its mean risk, and its share, which all rows tell best."""
    if len(data.classes) != 2:
        return {}
    labels = np.concatenate([data.train.labels, data.test.labels])
    shares = np.bincount(labels, minlength=2) / len(labels)
    if shares.min() > _RARE:
        return {}
    mean = predictions[:, shares.argmin()].mean(dtype=np.float64)
    return {"mean_risk": float(mean), "observed_risk": float(shares.min())}


def _auc(labels: Values, probabilities: Values) -> float:
    """The mean, over the classes that occur, of each one's area against all the others."""
    present = np.unique(labels)
    if len(present) < 2:
        return math.nan
    return float(metrics.roc_auc_score(labels[:, None] == present, probabilities[:, present]))


TASKS = {
    "classification": Task(
        {
            "accuracy": lambda y, p: metrics.accuracy_score(y, p.argmax(axis=1)),
            "balanced_accuracy": lambda y, p: metrics.balanced_accuracy_score(y, p.argmax(axis=1)),
            "auc": _auc,
            "loss": lambda y, p: metrics.log_loss(y, p, labels=range(p.shape[1])),
        },
        lambda data: np.bincount(data.train.labels, minlength=len(data.classes)) / len(data.train),
    ),
    "regression": Task(
        {
            "rmse": metrics.root_mean_squared_error,
            "mae": metrics.mean_absolute_error,
            "r2": metrics.r2_score,
        },
        lambda data: data.train.labels.mean(dtype=np.float64, keepdims=True),
    ),
}
