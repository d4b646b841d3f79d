"""A strategy that is ready to run, and the privacy that it spends."""

import functools
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from flwr.serverapp.strategy import Strategy

from fl_dpftrl import Plan, make_plan
from fl_dpftrl.plans.statement import format_statement
from fl_dpftrl.strategies import AdaptiveClipping

SAMPLED = ("independent-sampled", "banded-sampled")
# These mechanisms have no entries to learn, so a plan would only record the momentum.
_FIXED_MECHANISMS = ("independent", "prefix", "tree-plain", "tree")


@dataclass(frozen=True)
class ReadyStrategy:
    strategy: Callable[..., Strategy]
    """Takes a seed, and in a consortium its file, as `consortium`."""
    noise_multiplier: float
    epsilon_after: Callable[[int], float]
    """Takes the number of models released."""
    statement: Callable[[Any], str]
    """Takes the strategy after its run."""
    plan: Plan | None = None
    plan_arguments: dict[str, Any] | None = None
    arguments: dict[str, Any] | None = None
    """What a deployment would give the strategy besides the plan."""
    colluders: int | None = None
    """None unless the silos are a consortium."""
    dropouts_are_away: bool = False
    """Silos that add all the noise need no masks, so a silent one should not void their round."""


def planning_of(name: str) -> dict[str, Any]:
    """What a contender's name says to `make_plan`."""
    if name in SAMPLED:
        return {"mechanism": name.removesuffix("-sampled"), "participation": "sampled"}
    return {"mechanism": name} | ({"participation": "cyclic"} if name == "dense" else {})


def with_plan(
    strategy: Callable[..., Strategy],
    planning: dict[str, Any],
    arguments: dict[str, Any],
    available: int,
) -> ReadyStrategy:
    """One of our strategies, under a plan that is made for its server's momentum, if given."""
    # Such a plan has more noise in each round and cancels more of it, which a moving norm spoils.
    adaptive = isinstance(arguments["clipping_norm"], AdaptiveClipping)
    arguments = {name: value for name, value in arguments.items() if value is not None}
    learned = planning["mechanism"] not in _FIXED_MECHANISMS
    if learned and "server_momentum" in arguments and not adaptive:
        planning = planning | {"momentum": arguments["server_momentum"]}
    plan, epsilon_after = plan_for(planning)
    return ReadyStrategy(
        lambda seed, **more: strategy(
            plan, **arguments | without_waiting(available), **more, seed=seed
        ),
        plan.noise_multiplier,
        epsilon_after,
        lambda finished: format_statement(finished.statement()),
        plan,
        planning,
        arguments,
    )


def without_waiting(available: int) -> dict[str, Any]:
    """Nobody joins a simulation while its server waits, so it starts with `available` nodes."""
    return {"cohort_timeout": 0.0, "full_cohort_timeout": 0.0, "min_available_nodes": available}


def plan_for(arguments: dict[str, Any]) -> tuple[Plan, Callable[[int], float]]:
    """A plan and its `epsilon_after`, both computed once however many runs use them."""
    return _plan(json.dumps(arguments))


@functools.lru_cache(maxsize=64)
def _plan(arguments: str) -> tuple[Plan, Callable[[int], float]]:
    plan = make_plan(**json.loads(arguments))
    return plan, functools.cache(plan.epsilon_after)
