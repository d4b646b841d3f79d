"""One run: a strategy trains a learner's model, and its progress is written down."""

import contextlib
import logging
import math
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from flwr.app import ArrayRecord

from fl_dpftrl.simulations.learners.contract import Learner
from fl_dpftrl.simulations.learners.generators import borrowed_generators, seed_generators
from fl_dpftrl.simulations.network.nodes import Train
from fl_dpftrl.simulations.network.world import World, WorldGrid
from fl_dpftrl.simulations.studies.contenders import Contender
from fl_dpftrl.simulations.studies.hyperparameters import Hyperparameters
from fl_dpftrl.simulations.studies.settings import Study

# An app that has failed this often, and never answered, is broken whatever the strategy.
_ERRORS_TO_GIVE_UP = 10


class BrokenAppError(ValueError):
    """No node has answered, so no run of the study could learn anything."""


@dataclass(frozen=True)
class Outcome:
    """`record` is one entry of the results' "runs", and `arrays` the last model released."""

    record: dict[str, Any]
    arrays: ArrayRecord


def world_of(study: Study, learner: Learner) -> World:
    absences = (study.dropout, study.online_share, study.day_length)
    people = learner.population if study.unit == "record" else 0
    return World(learner.nodes, *absences, people=people)


@dataclass(frozen=True)
class Trainer:
    """Trains with `train`, and records `metric` and ε at `curve_points` rounds after the start."""

    study: Study
    learner: Learner
    train: Train
    metric: str = "accuracy"
    curve_points: int = 20

    def run(
        self,
        contender: Contender,
        settings: Hyperparameters,
        seed: int,
        on_round: Callable[[], None] = lambda: None,
    ) -> Outcome:
        """If the strategy raises, the record says where."""
        rounds, points, releases, done = self.study.rounds, self.curve_points, 0, 0
        curve_rounds = {math.ceil(i * rounds / points) for i in range(points + 1)}
        curves: dict[str, list[list[float]]] = {}
        epsilons: list[list[float]] = []
        scores: dict[str, float] = {}
        setup, private = contender.set_up(settings), contender.target_epsilon is not None
        failure = None
        latest: ArrayRecord

        def after_round(server_round: int, arrays: ArrayRecord) -> None:
            nonlocal latest, releases, done, scores
            if server_round:
                # Flower passes the same record again when a strategy gives up on a round.
                releases += arrays is not latest
                on_round()
            latest = arrays
            _check_answers(grid, _ERRORS_TO_GIVE_UP)
            if server_round in curve_rounds:
                only = self.metric if server_round < rounds else None
                scores = self.learner.scores(server_round, arrays, only)
                for name, value in scores.items():
                    if math.isfinite(value):
                        curves.setdefault(name, []).append([server_round, value])
                if private:
                    epsilons.append([server_round, setup.epsilon_after(releases)])
            done = server_round
            grid.begin_round(server_round + 1)

        with borrowed_generators(), _quiet():
            latest = self.learner.initial_arrays(seed)
            grid = WorldGrid(world_of(self.study, self.learner), seed, self.train)
            config = self.learner.train_config(settings.learning_rate)
            strategy = setup.strategy(seed)
            seed_generators(seed)
            try:
                strategy.start(grid, latest, rounds, train_config=config, evaluate_fn=after_round)
            except Exception as error:  # One contender's crash is a result, and the others go on.
                failure = {"round": done + 1, "error": f"{type(error).__name__}: {error}"}
        _check_answers(grid, 1)
        if not failure and not math.isfinite(value := scores.get(self.metric, math.nan)):
            failure = {"round": rounds, "error": f"The last model's {self.metric} is {value}."}

        metrics = {} if failure else {k: v if math.isfinite(v) else None for k, v in scores.items()}
        record = {
            "strategy": contender.name,
            "target_epsilon": contender.target_epsilon,
            "seed": seed,
            "epsilon": setup.epsilon_after(releases) if private else None,
            "delta": self.study.delta,
            "accuracy": metrics.get("accuracy"),
            "metrics": metrics,
            "noise_multiplier": setup.noise_multiplier,
            "hyperparameters": {k: v for k, v in asdict(settings).items() if v is not None},
            "rounds_lost": done - releases if releases < done else 0,
            "failure": failure,
            "client_errors": {"count": grid.errors, "first": grid.first_error},
            "accuracy_by_round": curves.get("accuracy", []),
            "metrics_by_round": {k: v for k, v in curves.items() if k == self.metric or len(v) > 1},
            "epsilon_by_round": epsilons,
            "statement": setup.statement(strategy),
            "plan": setup.plan_arguments,
            "sampled": bool(setup.plan and setup.plan.rule.secret),
        }
        return Outcome(record, latest)


def _check_answers(grid: WorldGrid, errors: int) -> None:
    if grid.errors >= errors and not grid.answers:
        cause = str(grid.first_error)
        if cause.startswith("KeyError"):
            cause += ". If that is a setting, put it in the App's run_config or train_config."
        raise BrokenAppError(f"Every call of the ClientApp failed. The first: {cause}")


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    logger = logging.getLogger("flwr")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        with np.errstate(all="ignore"):  # A model that diverges shows it in its scores.
            yield
    finally:
        logger.setLevel(level)
