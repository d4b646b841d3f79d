"""SiloDPFTRL, under a plan that protects the people in silos, and its two baselines."""

import math
from dataclasses import replace
from typing import Any

from fl_dpftrl.privacy.accounting import format_up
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
_DP_SGD = {"participation": "sampled", "mechanism": "independent"}


def planned(name: str, study: Study, world: World, epsilon: float, settings: Any) -> ReadyStrategy:
    planning = _planning(study, world) | {"epsilon": epsilon} | planning_of(name)
    if name != "auto":  # That one also chooses the rule.
        planning.setdefault("participation", "separated")
    arguments = _arguments(settings) | {"min_available_nodes": world.population}
    return with_plan(SiloDPFTRL, planning, arguments, available=world.population)


def non_private(study: Study, world: World, epsilon: None, settings: Any) -> ReadyStrategy:
    settings = replace(settings, clipping_norm=_NO_CLIPPING)
    statement = "SGD on the silos' records, with no clipping and no noise. There is no guarantee."
    strategy = _dp_sgd(study, world, 0.0, settings)
    return ReadyStrategy(strategy, 0.0, lambda _: math.inf, lambda _: statement)


def noise_in_each_silo(study: Study, world: World, epsilon: float, settings: Any) -> ReadyStrategy:
    """Each silo runs DP-SGD by itself, and the server adds up their noisy sums.

    The independent Gaussian noise of k silos adds up to one draw that is √k times as large. Adding
    that at the server gives models of the same distribution, with the silos' code unchanged.
    """
    own, epsilon_after = plan_for(_planning(study, world) | _DP_SGD | {"epsilon": epsilon})
    answering = world.online_count * (1 - study.dropout)
    total = own.noise_multiplier * math.sqrt(answering)
    statement = (
        f"DP-SGD in each silo, which takes each person with probability "
        f"{study.cohort / world.people:.4g} and adds noise with multiplier "
        f"{own.noise_multiplier:.4g} to its own sum. That gives each person "
        f"ε = {format_up(own.epsilon)} at δ = {study.delta!r}, against the server too. The "
        f"simulation draws the noise of the {answering:.4g} silos that answer a round on average "
        "as one sum. The run is seeded, and whoever knows the seed can remove the noise."
    )
    strategy = _dp_sgd(study, world, total, settings)
    return ReadyStrategy(strategy, own.noise_multiplier, epsilon_after, lambda _: statement)


def _dp_sgd(study: Study, world: World, multiplier: float, settings: Any) -> Any:
    plan, _ = plan_for(_planning(study, world) | _DP_SGD | {"noise_multiplier": multiplier})
    arguments = _arguments(settings) | without_waiting(world.population)
    return lambda seed: SiloDPFTRL(plan, **arguments, seed=seed)


def _planning(study: Study, world: World) -> dict[str, Any]:
    size = {"population": world.people, "cohort": study.cohort}
    return {"rounds": study.rounds, "delta": study.delta, "unit": "record", **size}


def _arguments(settings: Any) -> dict[str, Any]:
    names = ("clipping_norm", "server_learning_rate", "server_momentum")
    return {name: getattr(settings, name) for name in names}
