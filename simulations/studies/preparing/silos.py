"""SiloDPFTRL, with a trusted server or in a consortium, and the same without privacy."""

import math
from dataclasses import replace
from typing import Any

from fl_dpftrl import checks
from fl_dpftrl.silos.folder.membership import MOST_MEMBERS
from fl_dpftrl.simulations.network.world import World
from fl_dpftrl.simulations.studies.preparing.ready import (
    ReadyStrategy,
    plan_for,
    planning_of,
    with_plan,
    without_waiting,
)
from fl_dpftrl.simulations.studies.settings import Study
from fl_dpftrl.strategies import SiloDPFTRL

_NO_CLIPPING = 1e9
_DP_SGD = planning_of("independent-sampled")


def planned(name: str, study: Study, world: World, epsilon: float, settings: Any) -> ReadyStrategy:
    planning = _planning(study, world, epsilon) | planning_of(name)
    if name != "auto":  # That one also chooses the rule.
        planning.setdefault("participation", "separated")
    arguments = _arguments(settings) | {"min_available_nodes": world.population}
    return with_plan(SiloDPFTRL, planning, arguments, available=world.population)


def consortium(study: Study, world: World, epsilon: float, settings: Any) -> ReadyStrategy:
    """The plan of `auto`, with a share of its noise from each silo."""
    most = max(1, world.population - 1)
    colluders = checks.whole("colluders", study.colluders, at_least=0, at_most=most)
    planning = _planning(study, world, epsilon) | planning_of("auto")
    return _in_a_consortium(world, planning, settings, colluders)


def noise_in_each_silo(study: Study, world: World, epsilon: float, settings: Any) -> ReadyStrategy:
    """DP-SGD in each silo: whoever trusts no other silo adds all the noise."""
    planning = _planning(study, world, epsilon) | _DP_SGD
    ready = _in_a_consortium(world, planning, settings, world.population - 1)
    return replace(ready, dropouts_are_away=True)


def non_private(study: Study, world: World, epsilon: None, settings: Any) -> ReadyStrategy:
    plan, _ = plan_for(_planning(study, world, None) | _DP_SGD)
    arguments = _arguments(replace(settings, clipping_norm=_NO_CLIPPING))
    arguments |= without_waiting(world.population) | {"safeguards": False}
    statement = "SGD on the silos' records, with no clipping and no noise. There is no guarantee."
    return ReadyStrategy(
        lambda seed: SiloDPFTRL(plan, **arguments, seed=seed),
        0.0,
        lambda _: math.inf,
        lambda _: statement,
    )


def _in_a_consortium(
    world: World, planning: dict[str, Any], settings: Any, colluders: int
) -> ReadyStrategy:
    if world.population > MOST_MEMBERS:
        raise ValueError(
            f"consortium and silo-dp-sgd take at most {MOST_MEMBERS:,} silos, and there are "
            f"{world.population:,}. Leave them out of strategy."
        )
    ready = with_plan(SiloDPFTRL, planning, _arguments(settings), available=world.population)
    return replace(ready, colluders=colluders)


def _planning(study: Study, world: World, epsilon: float | None) -> dict[str, Any]:
    size = {"population": world.people, "cohort": study.cohort}
    planning = {"rounds": study.rounds, "delta": study.delta, "unit": "record", **size}
    questions = {"statistics": epsilon and study.statistics, "holdout": study.holdout}
    budget = {"epsilon": epsilon} if epsilon else {"noise_multiplier": 0.0}
    return planning | budget | {name: share for name, share in questions.items() if share}


def _arguments(settings: Any) -> dict[str, Any]:
    names = ("clipping_norm", "server_learning_rate", "server_momentum")
    return {name: getattr(settings, name) for name in names}
