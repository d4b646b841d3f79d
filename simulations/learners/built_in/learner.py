"""A Keras model and its federation, as a study's learner."""

import hashlib
import inspect
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord
from numpy.typing import NDArray

from fl_dpftrl.simulations.learners.built_in.clients import Clients, model_for
from fl_dpftrl.simulations.learners.built_in.tasks import TASKS, risks
from fl_dpftrl.simulations.learners.built_in.weights import as_record, weights_of
from fl_dpftrl.simulations.learners.contract import Own, Scores
from fl_dpftrl.simulations.network.nodes import Train
from fl_dpftrl.simulations.user_functions import load_function


class KerasLearner:
    """TensorFlow is loaded only when the model is first needed."""

    packages: tuple[str, ...] = ("tensorflow", "keras")
    own: Own | None = None

    def __init__(self, clients: Clients) -> None:
        self._clients, self.federation = clients, clients.federation
        self._task = TASKS[self.federation.task]
        self.nodes, self.population = self.federation.population, self.federation.people
        self.notes = self.federation.notes
        largest = np.diff(self.federation.offsets).max()
        self.one_step = bool(clients.epochs == 1 and largest <= clients.batch_size)
        self.train: Train = clients.train

    def initial_arrays(self, seed: int) -> ArrayRecord:
        weights = model_for(self._clients.model, self.federation).initial_weights(seed)
        return as_record(weights, self._clients.shapes)

    def train_config(self, learning_rate: float | None) -> ConfigRecord:
        return ConfigRecord({} if learning_rate is None else {"learning-rate": learning_rate})

    def scores(self, server_round: int, arrays: ArrayRecord, only: str | None = None) -> Scores:
        data = self.federation
        model = model_for(self._clients.model, data)
        predictions = model.predictions(weights_of(arrays), data.test.features)
        predictions = data.label_mean + data.label_deviation * predictions
        scores = self._task.scores(data.test.labels, predictions, only)
        return scores if only else scores | risks(data, predictions)

    def baseline(self, seed: int, rounds: int) -> tuple[str, Scores]:
        labels = self.federation.test.labels
        constant = np.tile(self._task.constant(self.federation), (len(labels), 1))
        return "a constant prediction", self._task.scores(labels, constant)

    def exported(self, arrays: ArrayRecord) -> dict[str, NDArray[Any]]:
        data = self.federation
        weights = model_for(self._clients.model, data).all_weights(weights_of(arrays))
        named = {str(place): array for place, array in enumerate(weights)}
        if not data.classes:
            named["label_mean_and_deviation"] = np.array([data.label_mean, data.label_deviation])
        return named

    def for_validation(self) -> Self:
        return type(self)(replace(self._clients, federation=self.federation.for_validation()))

    def digest(self) -> str:
        digest = hashlib.sha256(self.federation.offsets.tobytes())
        for examples in (self.federation.train, self.federation.test):
            digest.update(np.ascontiguousarray(examples.features).data)
            digest.update(examples.labels.tobytes())
        if self.federation.ids is not None:
            digest.update(self.federation.ids.tobytes())
        if ":" in self._clients.model:
            module = inspect.getmodule(load_function(self._clients.model, "model"))
            if file := getattr(module, "__file__", None):
                digest.update(Path(file).read_bytes())
        return digest.hexdigest()
