"""A user's app, as a study's learner."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import replace
from numbers import Real
from typing import Any, TypeVar

from flwr.app import ArrayRecord, ConfigRecord
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from numpy.typing import NDArray

from fl_dpftrl.simulations.learners.apps.app import App
from fl_dpftrl.simulations.learners.apps.fingerprint import fingerprint
from fl_dpftrl.simulations.learners.apps.nodes import AppNodes
from fl_dpftrl.simulations.learners.contract import Learner, Own, Scores
from fl_dpftrl.simulations.learners.seeding import as_user
from fl_dpftrl.simulations.network.nodes import Train
from fl_dpftrl.simulations.user_functions import harmless, load_function

PACKAGES: tuple[str, ...] = ("torch", "jax", "scikit-learn", "tensorflow", "keras")

AnyLearner = TypeVar("AnyLearner", bound=Learner)


def load_app(reference: str) -> App:
    """The App that a user's `package.module:function` returns."""
    function = load_function(reference, "app")
    if isinstance(function, ClientApp | ServerApp):
        raise ValueError(
            f"app {reference} is a {type(function).__name__}. Name a function that takes no "
            "arguments and returns an fl_dpftrl.simulations.App, or give the app's folder."
        )
    with as_user(f"app {reference}", seed=0):
        app = function()
    if not isinstance(app, App):
        raise ValueError(
            f"app {reference} must return an fl_dpftrl.simulations.App, and returned a "
            f"{type(app).__name__}."
        )
    return app


class AppLearner:
    """`people` is how many the silos hold, and None where whole nodes are protected."""

    notes: tuple[str, ...] = ()
    one_step = False
    packages = PACKAGES
    own: Own | None = None

    def __init__(self, app: App, people: int | None = None, scorer: str = "evaluate_fn") -> None:
        self._app, self._scorer = app, scorer
        self.nodes, self.population = app.nodes, people or app.nodes
        self.train: Train = AppNodes(app.client_app, app.run_config, app.nodes, bool(people)).train
        self._digest = fingerprint(app)  # Before any call changes what the app's functions use.
        self._validation: AppLearner | None = None
        if app.validation_fn is not None:
            trial = replace(app, evaluate_fn=app.validation_fn, validation_fn=None)
            self._validation = AppLearner(trial, people, "validation_fn")
            self._validation.notes = ("Tuning was scored by the app's validation_fn.",)

    def initial_arrays(self, seed: int) -> ArrayRecord:
        arrays = self._app.initial_arrays
        if not isinstance(arrays, ArrayRecord):
            with as_user("initial_arrays", seed):
                arrays = arrays(seed)
        if not isinstance(arrays, ArrayRecord) or not arrays:
            raise ValueError(f"initial_arrays must give an ArrayRecord of arrays: {arrays!r:.80}")
        return arrays.copy()

    def train_config(self, learning_rate: float | None) -> ConfigRecord:
        return ConfigRecord(dict(self._app.train_config))

    def scores(self, server_round: int, arrays: ArrayRecord, only: str | None = None) -> Scores:
        return central_scores(self._scorer, self._app.evaluate_fn, server_round, arrays)

    def baseline(self, seed: int, rounds: int) -> tuple[str, Scores]:
        arrays = self.initial_arrays(seed)
        # Flower lets an evaluate_fn skip rounds.
        if not (scores := self.scores(0, arrays) or self.scores(rounds, arrays)):
            raise ValueError(f"The app gave no score for the last round, which is {rounds:,}.")
        return "the untrained model", scores

    def exported(self, arrays: ArrayRecord) -> dict[str, NDArray[Any]]:
        return {key: array.numpy() for key, array in arrays.items()}

    def for_validation(self) -> "AppLearner":
        return self._validation or peeking(self)

    def digest(self) -> str:
        return self._digest


def central_scores(
    name: str, function: Callable[..., Any], server_round: int, arrays: ArrayRecord
) -> Scores:
    with as_user(name, seed=0):
        scores = function(server_round, arrays.copy())
    if scores is not None and not isinstance(scores, Mapping):
        raise ValueError(f"{name} must return a MetricRecord, and returned {scores!r:.80}.")
    pairs = (scores or {}).items()
    return {harmless(str(key)): float(value) for key, value in pairs if isinstance(value, Real)}


def peeking(learner: AnyLearner) -> AnyLearner:
    """The learner for tuning an app that has no validation data."""
    same = copy.copy(learner)
    same.notes = (
        "Tuning saw the test scores, since the app has no validation_fn. The scores here are "
        "therefore somewhat too good.",
    )
    return same
