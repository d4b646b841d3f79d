"""DPFTRL, under a plan that protects whole nodes."""

from typing import Any

from fl_dpftrl.simulations.network.world import World
from fl_dpftrl.simulations.studies.preparing.ready import (
    SAMPLED,
    ReadyStrategy,
    planning_of,
    with_plan,
)
from fl_dpftrl.simulations.studies.settings import Study
from fl_dpftrl.strategies import DPFTRL, AdaptiveClipping


def planned(name: str, study: Study, world: World, epsilon: float, settings: Any) -> ReadyStrategy:
    planning = {"rounds": study.rounds, "epsilon": epsilon, "delta": study.delta}
    planning |= planning_of(name)
    if name in SAMPLED:
        # Planning for the nodes that are online keeps the cohort full. It never changes ε.
        planning |= {"population": world.online_count, "cohort": study.cohort}
    else:
        planning["min_separation"] = _separation(study, world)
    norm = settings.clipping_norm
    arguments = {
        "clipping_norm": AdaptiveClipping(initial=norm) if study.adaptive_clipping else norm,
        "num_sampled_clients": study.cohort,
        "server_learning_rate": settings.server_learning_rate,
        "server_momentum": settings.server_momentum,
    }
    return with_plan(DPFTRL, planning, arguments, available=study.cohort)


def _separation(study: Study, world: World) -> int:
    separation = study.min_separation or world.online_count // study.cohort
    needed = study.cohort * min(separation, study.rounds)
    if needed > world.population:
        raise ValueError(
            f"min_separation={separation:,} with a cohort of {study.cohort:,} needs {needed:,} "
            f"nodes, and the population is {world.population:,}."
        )
    return separation
