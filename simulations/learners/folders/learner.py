"""A Flower app's folder, as a study's learner."""

import functools
from dataclasses import replace
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord
from numpy.typing import NDArray

from fl_dpftrl.simulations.learners.apps.learner import PACKAGES, central_scores, peeking
from fl_dpftrl.simulations.learners.apps.nodes import AppNodes
from fl_dpftrl.simulations.learners.contract import Own, Scores
from fl_dpftrl.simulations.learners.folders.project import Project
from fl_dpftrl.simulations.learners.folders.questions import SiloScores
from fl_dpftrl.simulations.learners.folders.scoring import NodeScores
from fl_dpftrl.simulations.learners.folders.server import (
    AppServer,
    OwnTraining,
    server_of,
    settings_of,
)
from fl_dpftrl.simulations.learners.folders.stand_in import StandIn, as_server, run_to_training
from fl_dpftrl.simulations.network.nodes import Train
from fl_dpftrl.simulations.user_functions import UnfitAppError

_USUAL_NODES = 10  # As in Flower's quickstarts.
_STRATEGY = "The ServerApp's strategy"


def own_settings(project: Project, population: int | None, silos: int | None) -> dict[str, Any]:
    """The settings of a study that follow from the app, for those that the user leaves out."""
    count = silos or population or project.nodes or _USUAL_NODES
    nodes = AppNodes(project.client_app, project.run_config, count)
    found = run_to_training(project, nodes, seed=0)
    settings = {"population": count} | settings_of(found)
    if project.nodes and "silos" not in settings:
        settings["population"] = project.nodes
    if "rounds" not in settings and "num-server-rounds" in project.run_config:
        settings["rounds"] = project.run_config["num-server-rounds"]
    if "cohort" not in settings:
        with as_server(_STRATEGY, seed=0):
            _, settings["cohort"] = server_of(found, nodes).training_forms(1, nodes)
    return settings


class FolderLearner:
    """`people` is how many the silos hold, and None where whole nodes are protected.

    Without a central function, silos score a model for `task` on the share `holdout` of them.
    """

    one_step = False
    packages = PACKAGES

    def __init__(
        self,
        project: Project,
        nodes: int,
        people: int | None,
        rounds: int,
        task: str | None = None,
        holdout: float = 0.0,
    ) -> None:
        self._project, self.nodes, self.population = project, nodes, people or nodes
        self._nodes = AppNodes(project.client_app, project.run_config, nodes, bool(people))
        server = self._server(seed=0)
        with as_server(_STRATEGY, seed=0):
            forms, cohort = server.training_forms(rounds, self._nodes)
        self.train: Train = replace(self._nodes, forms=tuple(forms)).train
        self._first = functools.lru_cache(maxsize=1)(lambda seed: self._server(seed).arrays)

        self.own, notes = None, []
        if server.name and not people:
            words = f"The app's own {server.name}, with {cohort:,} nodes a round"
            self.own = Own(lambda seed: OwnTraining(self._server(seed), self._nodes), words)
            notes.append(
                f"non-private is the app's own training: {server.name}, {cohort:,} a round."
            )
        elif not people:
            notes.append("non-private is plain FedAvg: the app has no strategy without privacy.")

        if nodes == _USUAL_NODES and not (people or project.nodes):
            notes.append(f"There are {nodes} nodes, unless population gives your own number.")

        self._central = server.evaluate_fn
        self._on_nodes: NodeScores | SiloScores | None = None
        # Flower lets an evaluate_fn skip rounds, and every strategy of its older API has one.
        if not (self._central and any(self.scores(t, server.arrays) for t in (0, rounds))):
            if people and (task or holdout):
                self._on_nodes = self._silo_scores(server, task, holdout)
            else:
                with as_server(_STRATEGY, seed=0):
                    form = server.evaluation_form(rounds, self._nodes, forms[0])
                count_key = getattr(server.strategy, "weighted_by_key", "num-examples")
                self._on_nodes = NodeScores(self._nodes, form, server.arrays, count_key)
            notes.append(self._on_nodes.note)
        self.notes = tuple(notes)

    def _silo_scores(self, server: AppServer, task: str | None, holdout: float) -> SiloScores:
        if not task:
            raise UnfitAppError(
                "The ServerApp has no evaluate_fn, and a study stops it before it calls "
                "strategy.score. Name that call's task: --score binary, classes or regression."
            )
        if not holdout:
            raise UnfitAppError("score needs people who never train. Give holdout, such as 0.2.")
        plan = SiloScores.plan_for(self.population, holdout)
        return SiloScores(plan, StandIn(self._nodes), task, server.train_config)

    def _server(self, seed: int) -> AppServer:
        found = run_to_training(self._project, self._nodes, seed)
        with as_server(_STRATEGY, seed):
            return server_of(found, self._nodes)

    def initial_arrays(self, seed: int) -> ArrayRecord:
        return self._first(seed).copy()

    def train_config(self, learning_rate: float | None) -> ConfigRecord:
        return ConfigRecord()  # The nodes add the app's own, which may change with the round.

    def scores(self, server_round: int, arrays: ArrayRecord, only: str | None = None) -> Scores:
        if self._on_nodes is not None:
            return self._on_nodes(server_round, arrays, roughly=only is not None)
        assert self._central is not None
        return central_scores("evaluate_fn", self._central, server_round, arrays)

    def baseline(self, seed: int, rounds: int) -> tuple[str, Scores]:
        arrays = self.initial_arrays(seed)
        return "the untrained model", self.scores(0, arrays) or self.scores(rounds, arrays)

    def exported(self, arrays: ArrayRecord) -> dict[str, NDArray[Any]]:
        return {key: array.numpy() for key, array in arrays.items()}

    def for_validation(self) -> "FolderLearner":
        return peeking(self)

    def digest(self) -> str:
        return self._project.digest
