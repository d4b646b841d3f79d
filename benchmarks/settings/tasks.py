"""What a task is: rows, a model and a plan, with the code of its silos or nodes and its score."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
from scipy.special import expit, softmax
from sklearn.metrics import roc_auc_score

from benchmarks.settings.data import Rows
from benchmarks.settings.layers import Arrays, Factors, Values
from benchmarks.settings.models import Model
from fl_dpftrl import Plan, make_plan

DELTA = 1e-5


@dataclass(frozen=True)
class LocalTraining:
    """Each node holds so many rows, and takes steps of gradient descent on equal shares of them.

    With `skewed`, a node's rows are of one or two classes.
    """

    rows: int
    rate: float
    steps: int = 1
    skewed: bool = False


@dataclass(frozen=True)
class Task:
    """The first rows train, and the rest are the test. Without `local`, a row is one person."""

    rows: Rows
    model: Model
    target: Literal["classes", "binary", "regression"]
    population: int
    cohort: int
    rounds: int
    local: LocalTraining | None = None

    def plan(self, epsilon: float, **changes: Any) -> Plan:
        return make_plan(
            rounds=self.rounds,
            population=self.population,
            cohort=self.cohort,
            unit="node" if self.local else "record",
            epsilon=epsilon,
            delta=DELTA,
            **changes,
        )

    def initial(self, seed: int) -> dict[str, Values]:
        return self.model.initial(np.random.default_rng(seed))

    def gradients(self, arrays: Arrays, people: Values) -> dict[str, Values]:
        """Each person's gradient, as `fl_dpftrl.silos.answer` wants it."""
        return _products(self.factors(arrays, self.holdings[people]))

    def train(self, arrays: Arrays, nodes: Values) -> dict[str, Values]:
        """The model that each of these nodes returns, along a leading axis."""
        assert self.local
        for rows in np.split(self.holdings[nodes], self.local.steps, axis=1):
            gradients = _products(self.factors(arrays, rows))
            arrays = {key: arrays[key] - self.local.rate * gradients[key] for key in arrays}
        return dict(arrays)

    def factors(self, arrays: Arrays, rows: Values) -> Factors:
        """The factors of each unit's mean gradient, where `rows` has a line for each unit."""
        features, targets = self.rows.features[rows], self.rows.targets[rows]
        outputs, backward = self.model.network(arrays, _places(features))
        if self.target == "classes":
            errors = softmax(outputs, axis=-1) - (targets[..., None] == range(outputs.shape[-1]))
        else:
            errors = (expit(outputs) if self.target == "binary" else outputs) - targets[..., None]
        factors: Factors = {}
        backward(errors / rows.shape[1], factors)
        return factors

    def score(self, arrays: Arrays) -> float:
        """Points on the test rows: 100 times the accuracy, the AUC, or R² where that is above 0."""
        outputs, targets = self._test_outputs(arrays), self.test.targets
        if not np.isfinite(outputs).all():
            return 0.0
        if self.target == "classes":
            return 100 * float(np.mean(outputs.argmax(1) == targets))
        if self.target == "binary":
            return 100 * float(roc_auc_score(targets, outputs[:, 0]))
        return 100 * max(0.0, 1 - float(np.mean((outputs[:, 0] - targets) ** 2) / targets.var()))

    def risk_ratio(self, arrays: Arrays) -> float:
        """The mean predicted risk over the observed one, in the rows that trained."""
        trained = self.rows[: self.holdings.size]
        outputs, _ = self.model.network(arrays, _places(trained.features[None]))
        return float(expit(outputs).mean() / trained.targets.mean())

    @cached_property
    def holdings(self) -> Values:
        """The numbers of each unit's rows."""
        rows = np.arange(self.population * (self.local.rows if self.local else 1))
        if self.local and self.local.skewed:
            shards = rows[np.argsort(self.rows.targets[rows], kind="stable")]
            shards = np.random.default_rng(0).permutation(shards.reshape(2 * self.population, -1))
            return shards.reshape(self.population, 2, -1).mT.reshape(self.population, -1)
        return rows.reshape(self.population, -1)

    @property
    def test(self) -> Rows:
        return self.rows[self.holdings.size :]

    def _test_outputs(self, arrays: Arrays) -> Values:
        return np.asarray(self.model.network(arrays, _places(self.test.features[None]))[0][0])


def _places(features: Values) -> Values:
    return features.reshape(len(features), -1, features.shape[-1])


def _products(factors: Factors) -> dict[str, Values]:
    whole = {key: a.mT * b if a.shape[1] == 1 else a.mT @ b for key, (a, b) in factors.items()}
    return {key: each[:, 0] if key.endswith(".bias") else each for key, each in whole.items()}
