"""One run: a strategy trains a learner's model, and its progress is written down."""

import functools
import math
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
from flwr.app import ArrayRecord
from flwr.serverapp.strategy import Strategy

from fl_dpftrl.silos import generators
from fl_dpftrl.simulations.learners.contract import Learner, accuracy_among
from fl_dpftrl.simulations.learners.seeding import seed_generators
from fl_dpftrl.simulations.network.folders import FOLDER_KEY, founded
from fl_dpftrl.simulations.network.nodes import Train
from fl_dpftrl.simulations.network.replies import Replies, WatchedSilos, all_finite
from fl_dpftrl.simulations.network.world import World, WorldGrid
from fl_dpftrl.simulations.studies.contenders import Contender
from fl_dpftrl.simulations.studies.hyperparameters import Hyperparameters
from fl_dpftrl.simulations.studies.operating import Operator
from fl_dpftrl.simulations.studies.preparing.ready import ReadyStrategy
from fl_dpftrl.simulations.studies.settings import Study
from fl_dpftrl.simulations.user_functions import BrokenAppError, described, without_flowers_log
from fl_dpftrl.strategies.message_api import MessageStrategy
from fl_dpftrl.strategies.model.layout import Layout

# A run with this many unusable replies, and no other, would only go on adding up noise.
_UNUSABLE_TO_GIVE_UP = 10


class _GivingUpError(Exception):
    """Leaves a strategy's loop."""


@dataclass(frozen=True)
class Outcome:
    """`record` is one entry of the results' "runs", and `arrays` the last model released."""

    record: dict[str, Any]
    arrays: ArrayRecord


def world_of(study: Study, learner: Learner) -> World:
    absences = (study.dropout, study.online_share, study.day_length)
    people = learner.population if study.unit == "record" else 0
    return World(learner.nodes, *absences, people=people)


def nodes_of(study: Study, learner: Learner) -> Train:
    return WatchedSilos(learner.train) if study.unit == "record" else learner.train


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
        rounds, points, releases, done = self.study.rounds, self.curve_points, 0, -1
        curve_rounds = {math.ceil(i * rounds / points) for i in range(points + 1)}
        curves: dict[str, list[list[float]]] = {}
        epsilons: list[list[float]] = []
        scores: dict[str, float] = {}
        ready, private = contender.prepare(settings), contender.target_epsilon is not None
        failure = None
        latest: ArrayRecord

        def after_round(server_round: int, arrays: ArrayRecord) -> None:
            nonlocal latest, releases, done, scores
            if server_round == done:  # The run goes on after a stop.
                return
            if server_round:
                # Flower passes the same record again when a strategy gives up on a round.
                releases += arrays is not latest
                replies.end_round(server_round, operator.end_round() if operator else None)
                on_round()
            latest = arrays
            if replies.unusable >= _UNUSABLE_TO_GIVE_UP and not replies.usable:
                raise _GivingUpError
            if server_round in curve_rounds:
                only = self.metric if server_round < rounds else None
                scores = self.learner.scores(server_round, arrays, only)
                for name, value in scores.items():
                    if math.isfinite(value):
                        curves.setdefault(name, []).append([server_round, value])
                if private:
                    epsilons.append([server_round, ready.epsilon_after(releases)])
            done = server_round
            grid.begin_round(server_round + 1)

        # A model that diverges shows it in its scores, and needs no warning.
        with (
            generators.restored(),
            without_flowers_log(),
            np.errstate(all="ignore"),
            ExitStack() as stack,
        ):
            latest = self.learner.initial_arrays(seed)
            # An app's own strategy may ask for replies of any layout.
            layout = None if contender.is_own else Layout(latest)
            replies = Replies(layout, sealed=self.study.unit == "record")
            strategy, grid = self._set_up(ready, seed, replies, stack)
            operator = Operator(strategy, grid) if isinstance(strategy, MessageStrategy) else None
            config = self.learner.train_config(settings.learning_rate)
            start = functools.partial(
                strategy.start, grid, latest, rounds, train_config=config, evaluate_fn=after_round
            )
            seed_generators(seed)
            try:
                operator.run(start) if operator else start()
            # One contender's crash is a result, and the others go on.
            except (Exception, SystemExit) as error:
                done = max(done, 0)
                failure = {"round": done + 1, "error": described(error)}
                replies.end_round(done + 1, operator.end_round() if operator else None)
        _check_the_app(replies)
        if not replies.usable and (replies.unusable or not failure):
            cause = f"The first reason: {replies.first_reason}" if replies.rounds else "None came."
            failure = failure or {"round": rounds}
            failure["error"] = f"No reply was usable. {cause}"
        elif not failure and (fault := self._fault_in(latest, scores)):
            failure = {"round": rounds, "error": fault}

        metrics = {} if failure else {k: v if math.isfinite(v) else None for k, v in scores.items()}
        accuracy = accuracy_among(curves) or "accuracy"
        turns = ready.plan.rule.turns if ready.plan and ready.plan.rule.secret else None
        used = {name: value for name, value in asdict(settings).items() if value is not None}
        chosen = operator.chosen(curve_rounds) if operator else None
        if operator and chosen is not None:
            # They stay None in a run that never began to train.
            used |= {name: used.get(name) for name in ("clipping_norm", "server_learning_rate")}
            used |= {name: float(f"{curve[-1][1]:.3g}") for name, curve in chosen.items()}
            used["server_momentum"] = round(operator.momentum, 6)
        record = {
            "strategy": contender.name,
            "target_epsilon": contender.target_epsilon,
            "seed": seed,
            "epsilon": ready.epsilon_after(releases) if private else None,
            "delta": self.study.delta,
            "accuracy": metrics.get(accuracy),
            "metrics": metrics,
            "noise_multiplier": ready.noise_multiplier,
            "hyperparameters": used,
            "chosen_by_round": chosen,
            "update_norm": operator.update_norm if operator else None,
            "rounds_lost": operator.void_rounds if operator else max(0, done - releases),
            "stop": operator.stop if operator and private else None,
            "failure": failure,
            "client_errors": {"count": replies.errors, "first": replies.first_error},
            "usable_replies": replies.usable,
            "unusable_replies": replies.unusable,
            "unusable_by_round": replies.rounds,
            "accuracy_by_round": curves.get(accuracy, []),
            "metrics_by_round": {k: v for k, v in curves.items() if k == self.metric or len(v) > 1},
            "epsilon_by_round": epsilons,
            "statement": ready.statement(strategy),
            "plan": ready.plan_arguments,
            "sampled": bool(turns and turns.probability < 1),
        }
        return Outcome(record, latest)

    def _set_up(
        self, ready: ReadyStrategy, seed: int, replies: Replies, stack: ExitStack
    ) -> tuple[Strategy, WorldGrid]:
        world = world_of(self.study, self.learner)
        if ready.colluders is None or ready.plan is None:
            return ready.strategy(seed), WorldGrid(world, seed, self.train, replies.add)
        folders = stack.enter_context(founded(world.population, ready.colluders, ready.plan))
        world = replace(world, dropouts_are_away=ready.dropouts_are_away)
        # The folders lie on this machine, where an engine's workers may not be.
        grid = WorldGrid(
            world, seed, nodes_of(self.study, self.learner), replies.add, folders.silos
        )
        return ready.strategy(seed, consortium=folders.file), grid

    def _fault_in(self, model: ArrayRecord, scores: dict[str, float]) -> str | None:
        if not math.isfinite(value := scores.get(self.metric, math.nan)):
            return f"The last model's {self.metric} is {value}."
        if not all_finite(model.to_numpy_ndarrays()):  # It still has an accuracy.
            return "The last model holds NaN or infinity."
        return None


def _check_the_app(replies: Replies) -> None:
    """An app that fails in every call would do so under any strategy."""
    if replies.errors and replies.errors == replies.usable + replies.unusable:
        cause = str(replies.first_error)
        if cause.startswith("KeyError"):
            cause += ". If that is a setting, put it in the app's run_config or train_config."
        elif "folder=" in cause:
            cause += f' In a study, that is context.node_config["{FOLDER_KEY}"].'
        raise BrokenAppError(f"Every call of the ClientApp failed. The first: {cause}")
