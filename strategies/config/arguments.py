"""From a strategy's arguments to its run. `DPFTRL` describes them."""

import math
import os
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from fl_dpftrl import checks
from fl_dpftrl.aggregation.clipping import LEAST_NORM
from fl_dpftrl.aggregation.optimizers import make_optimizer
from fl_dpftrl.parts.metric import metric_ranges
from fl_dpftrl.parts.vote import AdaptiveClipping
from fl_dpftrl.plans.plan import Plan
from fl_dpftrl.silos import protocol
from fl_dpftrl.silos.consortium.terms import Terms
from fl_dpftrl.silos.folder.membership import Consortium
from fl_dpftrl.steering.choices import momentum_for
from fl_dpftrl.strategies.collectors.consortium.collector import Shares
from fl_dpftrl.strategies.collectors.consortium.roll import Roll
from fl_dpftrl.strategies.collectors.consortium.roster import Roster
from fl_dpftrl.strategies.collectors.silo_sums import SiloSums
from fl_dpftrl.strategies.run.collector import Collector
from fl_dpftrl.strategies.run.run import Run
from fl_dpftrl.strategies.run.settings import Settings
from fl_dpftrl.strategies.run.store import NoStore, Store
from fl_dpftrl.strategies.selection.contract import Selection
from fl_dpftrl.strategies.selection.counted import CountedNodes
from fl_dpftrl.strategies.selection.sampled import SampledNodes
from fl_dpftrl.strategies.selection.silos import EverySilo
from fl_dpftrl.strategies.selection.waiting import Patience
from fl_dpftrl.strategies.storage.checkpoints import Checkpoints

Arguments = Mapping[str, Any]
"""A constructor's `locals()`, with its catch-all as `unknown`."""

USE_SCORE = (
    "To score the model on the nodes' own data inside ε, make the plan with holdout=0.2, and call "
    "strategy.score after training."
)
_OTHER_UNIT = {
    "node": 'This plan has unit="record": it protects the people inside each silo, and this '
    "strategy clips whole nodes. Use SiloDPFTRL.",
    "record": 'This plan has unit="node", and SiloDPFTRL protects the people inside each silo. '
    'Make the plan with unit="record", or use DPFTRL.',
}
_NOT_ARGUMENTS = {
    "num_sampled_clients": "Every connected silo is asked, and the divisor is the plan's cohort.",
    "private_metrics private_metrics_share release_client_metrics": "A silo sends no metric.",
    "fraction_train fraction_fit min_train_nodes min_fit_clients": "The plan sets how many train "
    "in a round: make it with population= and cohort=. min_cohort is the fewest it needs.",
    "min_available_clients": "Use min_available_nodes.",
    "min_evaluate_nodes min_evaluate_clients evaluate_metrics_aggr_fn": "Nodes' scores have no "
    f"noise, so nodes are not asked for them. {USE_SCORE}",
    "train_metrics_aggr_fn": "Nodes' metrics have no noise. Name those that you need, each with "
    "its range, in private_metrics.",
    "weighted_by_key": "Every node has the same weight, since ε rests on that.",
    "accept_failures": "A failure counts as zero. min_usable_replies stops a round with too many.",
    "eta": "Use server_learning_rate, with server_optimizer.",
    "eta_l": "The nodes' own learning rate is no concern of the server's.",
    "noise_multiplier": "The plan sets the noise: give make_plan an epsilon or a noise_multiplier.",
    "num_shares reconstruction_threshold": "SecAgg+ is for SecAggDPFTRL, with a plan of nodes.",
    "max_weight clipping_range quantization_range modulus_range": "The bound on one node's update "
    "rests on SecAgg+'s weights and ranges, so SecAggDPFTRL derives them.",
}
_BETRAYING_THE_SAMPLE = {
    "release_client_metrics": "metrics without noise can show who was drawn. Use private_metrics",
    "fraction_evaluate": "metrics without noise can show who was drawn. " + USE_SCORE[:-1],
    "min_usable_replies": "stopping for a small draw would reveal its size, and change each node's "
    "chance. Check the app with strategy.rehearse before the run",
}


class UnknownArgumentError(TypeError, ValueError):
    """Python's own would be the first, and every other bad argument is the second."""


def run_of_nodes(strategy: str, given: Arguments, collector: Collector) -> Run:
    plan, settings = _checked(strategy, given, "node")
    checks.whole(
        "min_usable_replies", settings.min_usable_replies, at_least=0, at_most=settings.cohort
    )
    least = _optional("min_cohort", given, at_most=settings.cohort)
    available = _optional("min_available_nodes", given)
    selection: Selection = CountedNodes(plan.rule.limits, plan.rounds, least, available)
    if plan.rule.turns:
        for name in filter(given.get, _BETRAYING_THE_SAMPLE):
            raise ValueError(_betraying(name))
        if settings.cohort != plan.cohort or not plan.population:
            raise ValueError(
                f"num_sampled_clients is {settings.cohort:,}, and the plan samples for cohort="
                f"{plan.cohort:,}. The plan alone sets each node's chance, so leave it out."
            )
        selection = SampledNodes(plan.population, least, available, settings.seed)
    return Run(plan, settings, selection, collector, _store(plan, settings, given["state_dir"]))


def run_of_silos(given: Arguments) -> tuple[Run, Roll | None]:
    """With the roll of a consortium, if there is one."""
    plan, settings = _checked("SiloDPFTRL", given, "record")
    limits = {"at_least": protocol.LEAST_NORM, "at_most": protocol.LARGEST_NORM}
    if given["clipping_norm"] is not None:
        checks.real("clipping_norm", given["clipping_norm"], **limits)
    if settings.fraction_evaluate and plan.rule.secret:
        raise ValueError(_betraying("fraction_evaluate"))
    silos = _optional("min_available_nodes", given)
    if given["consortium"] is not None:
        return _of_a_consortium(plan, settings, silos, given)
    if not silos:
        raise ValueError(
            "SiloDPFTRL needs min_available_nodes, the number of silos. Without it, a silo that "
            "was started twice would be summed twice, which breaks ε."
        )
    fewest, replies = _fewest(silos, given)
    selection, settings = EverySilo(silos, fewest), replace(settings, min_usable_replies=replies)
    store = _store(plan, settings, given["state_dir"])
    return Run(plan, settings, selection, SiloSums(silos), store), None


def _of_a_consortium(
    plan: Plan, settings: Settings, silos: int | None, given: Arguments
) -> tuple[Run, Roll]:
    consortium = Consortium.load(_path("consortium", "a file", given["consortium"]))
    Terms(plan, consortium)
    if silos not in (None, count := len(consortium.keys)):
        raise ValueError(f"min_available_nodes is {silos}, and the consortium has {count} silos.")
    if settings.fraction_evaluate:
        raise ValueError(f"A consortium refuses fraction_evaluate. {USE_SCORE}")
    settings = replace(
        settings, consortium=consortium.digest, excess=count / max(1, count - consortium.colluders)
    )
    store = _store(plan, settings, given["state_dir"])
    roll = Roll(consortium, settings.patience, store)
    roster = Roster(roll, max(_fewest(count, given)))
    return Run(plan, settings, roster, Shares(roll, roster), store), roll


def _fewest(silos: int, given: Arguments) -> tuple[int, int]:
    """Connected silos and usable replies. Each is most of the silos, unless the other is lower."""
    names = "min_cohort", "min_usable_replies"
    connected, replies = (_optional(name, given, at_least=1, at_most=silos) for name in names)
    default = min(silos // 2 + 1, connected or silos, replies or silos)
    return connected or default, replies or default


def record_names(given: Arguments) -> tuple[str, str]:
    names = given.get("arrayrecord_key", "arrays"), given.get("configrecord_key", "config")
    if not all(isinstance(name, str) for name in names) or names[0] == names[1]:
        raise ValueError(
            f"arrayrecord_key and configrecord_key must be two different strings: {names}."
        )
    return names


def _store(plan: Plan, settings: Settings, folder: object) -> Store:
    if folder is None:
        return NoStore()
    return Checkpoints(_path("state_dir", "a folder", folder), plan, settings)


def _path(name: str, kind: str, path: object) -> Path:
    if not (isinstance(path, str | os.PathLike) and path):
        raise ValueError(f"{name} must be the path of {kind}, and is {path!r}.")
    return Path(path).expanduser().absolute()


def _checked(strategy: str, given: Arguments, unit: str) -> tuple[Plan, Settings]:
    """An argument that the strategy does not have is off."""
    for name in given["unknown"]:
        reason = next((why for names, why in _NOT_ARGUMENTS.items() if name in names.split()), "")
        raise UnknownArgumentError(f"{strategy} has no argument {name}. {reason}".rstrip())
    if not isinstance(plan := given["plan"], Plan):
        raise ValueError(f"plan must be a Plan from make_plan, and is {plan!r:.80}.")
    if plan.unit != unit:
        raise ValueError(_OTHER_UNIT[unit])
    norm, metrics = given["clipping_norm"], given.get("private_metrics")
    adaptive = norm if isinstance(norm, AdaptiveClipping) else None
    cohort, share = given.get("num_sampled_clients"), given.get("private_metrics_share", 0.05)
    name, rate, momentum = (
        given[f"server_{x}"] for x in ("optimizer", "learning_rate", "momentum")
    )
    if momentum is None:
        chosen = norm is None and name == "sgd"
        momentum = (plan.arguments.get("momentum") or momentum_for(plan.rounds)) if chosen else 0.0
    if norm is not None:
        norm = checks.real(
            "clipping_norm", adaptive.initial if adaptive else norm, at_least=LEAST_NORM
        )
    elif plan.rounds < 2:
        raise ValueError("A run of one round cannot find its own settings. Give a clipping_norm.")
    return plan, Settings(
        strategy=strategy,
        clipping_norm=norm,
        adaptive=adaptive,
        private_metrics=metric_ranges({} if metrics is None else metrics),
        private_metrics_share=checks.real("private_metrics_share", share, above=0, at_most=0.5),
        cohort=checks.whole("num_sampled_clients", plan.cohort if cohort is None else cohort),
        cohort_is_given=cohort is not None,
        patience=Patience(
            _seconds("cohort_timeout", given), _seconds("full_cohort_timeout", given)
        ),
        min_usable_replies=_optional("min_usable_replies", given) or 0,
        optimizer=make_optimizer(
            plan.rounds, name, rate, momentum, given["beta_1"], given["beta_2"], given["tau"]
        ),
        rate_is_given=rate is not None,
        safeguards=_flag("safeguards", given),
        frozen_keys=_keys("frozen_keys", given) or (),
        nonnegative_keys=_keys("nonnegative_keys", given),
        fraction_evaluate=checks.real(
            "fraction_evaluate", given.get("fraction_evaluate", 0), at_least=0, at_most=1
        ),
        release_client_metrics=_flag("release_client_metrics", given),
        allow_new_nodes=_flag("allow_new_nodes", given),
        seed=_optional("seed", given),
    )


def _betraying(name: str) -> str:
    return f"A sampled plan refuses {name}, since {_BETRAYING_THE_SAMPLE[name]}."


def _optional(
    name: str, given: Arguments, at_least: int = 0, at_most: int | None = None
) -> int | None:
    if given[name] is None:
        return None
    return checks.whole(name, given[name], at_least=at_least, at_most=at_most)


def _flag(name: str, given: Arguments) -> bool:
    return checks.flag(name, given.get(name, False))


def _seconds(name: str, given: Arguments) -> float:
    return math.inf if given[name] is None else checks.real(name, given[name], at_least=0)


def _keys(name: str, given: Arguments) -> tuple[str, ...] | None:
    if (keys := given[name]) is None:
        return None
    listed = isinstance(keys, Collection) and not isinstance(keys, str)
    if not (listed and all(isinstance(key, str) for key in keys)):
        raise ValueError(f"{name} must be a list of the model's keys, as strings, and is {keys!r}.")
    return tuple(sorted(set(keys)))
