"""A compass search for a contender's hyperparameters, within a fixed number of runs."""

import functools
import itertools
import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import asdict, replace
from typing import Any

from fl_dpftrl.simulations.learners.contract import Metric, risk_error
from fl_dpftrl.simulations.studies.contenders import Contender
from fl_dpftrl.simulations.studies.hyperparameters import Hyperparameters

Runner = Callable[[Contender, Hyperparameters, int], dict[str, Any]]
"""Gives the record of one run, from its contender, settings and seed."""

Direction = dict[str, int]
"""The powers of one factor by which settings are multiplied. For momentum β it divides 1 − β."""

Rank = tuple[float, float]
"""Higher is better: first how right a rare outcome's risks are, and then the metric's merit."""

_FAILED = (-math.inf, -math.inf)
# A rare outcome's gradients grow to about twice the typical first one, and must not be clipped.
_WIDE_NORM = 3.0
_STEP = {"server_learning_rate": -1}
_FACTORS = (2.0, 4.0, 2**0.5)
_MAX_MOMENTUM = 0.99
# No final run has this seed, so tuning cannot pick settings that suit a final run's noise.
_SEED = 2**32 - 1


def tune(
    contenders: list[Contender], trial: Runner, metric: Metric, budget: int, one_step: bool
) -> dict[tuple[str, float | None], Hyperparameters]:
    """A row that can choose its own settings tries those first, and searches around them.

    For the others, from the largest ε down, a search starts where its strategy's last one ended.
    """

    def rank(contender: Contender, settings: Hyperparameters) -> Rank:
        return _rank(trial(contender, settings, _SEED), metric)

    best: dict[str, Hyperparameters] = {}
    chosen = {}
    for each in sorted(contenders, key=lambda each: -(each.target_epsilon or math.inf)):
        score, ways = functools.partial(rank, each), directions(each.start, each.fixed, one_step)
        if each.default == each.start:
            found = best[each.name] = search(best.get(each.name, each.start), ways, score, budget)
        else:
            own = trial(each, each.default, _SEED)
            found = _around(own, each, _rank(own, metric), ways, score, budget)
        chosen[each.key] = found
    return chosen


def _rank(record: Mapping[str, Any], metric: Metric) -> Rank:
    merit = metric.merit(record["metrics"])
    return _FAILED if merit == -math.inf else (-risk_error(record["metrics"]), merit)


def _around(
    own: Mapping[str, Any],
    contender: Contender,
    own_rank: Rank,
    ways: list[Direction],
    score: Callable[[Hyperparameters], Rank],
    budget: int,
) -> Hyperparameters:
    """`own` is the run that chose for itself. It stands unless given settings do better."""
    if budget == 1:
        return contender.default
    if not own["hyperparameters"].get("clipping_norm"):  # It failed, or could measure nothing.
        ranks: dict[Hyperparameters, Rank] = {}
        found = search(contender.start, ways, score, budget - 1, ranks)
        return found if ranks[found] > own_rank else contender.default
    start = replace(contender.start, **own["hyperparameters"])
    ranks = {start: own_rank}
    if own_rank[0] < 0:
        # Where everyone is clipped, a small change of the norm shows nothing.
        way = {"clipping_norm": 1} | ({} if "server_learning_rate" in contender.fixed else _STEP)
        factor = _WIDE_NORM * own["update_norm"] / own["hyperparameters"]["clipping_norm"]
        wide = _moved(start, way, factor)
        ranks[wide] = ranks.get(wide) or score(wide)
    found = search(max(ranks, key=ranks.__getitem__), ways, score, budget, ranks)
    return contender.default if found == start else found


def directions(start: Hyperparameters, fixed: Collection[str], one_step: bool) -> list[Direction]:
    """The ways to move, most telling first. All but the first keep a clipped update's effect.

    `fixed` names the settings that the user chose. When every node takes `one_step`, its rate only
    scales its update, so to tune that as well would repeat runs.
    """
    if start.server_learning_rate is None:
        ways = [{"learning_rate": 1, "clipping_norm": 1}, {"learning_rate": 1}]
    else:
        ways = [{"server_learning_rate": 1}]
        if start.clipping_norm is not None:
            ways.append({"clipping_norm": 1, "server_learning_rate": -1})
        ways.append({"server_momentum": 1, "server_learning_rate": -1})
        if fixed or not one_step:
            ways.append({"learning_rate": 1, "clipping_norm": 1, "server_learning_rate": -1})
    free = {name for name, value in asdict(start).items() if value is not None} - set(fixed)
    ways = [{name: power for name, power in way.items() if name in free} for way in ways]
    return [way for way in ways if way]


def search(
    start: Hyperparameters,
    ways: list[Direction],
    score: Callable[[Hyperparameters], Rank],
    budget: int,
    scores: dict[Hyperparameters, Rank] | None = None,
) -> Hyperparameters:
    """Score up to `budget` points and return the best. Each way is followed while it helps.

    `scores` are those known already, which count towards the budget. It gets the new ones too.
    """
    scores = {} if scores is None else scores
    scores[start] = scores.get(start) or score(start)
    best = start
    while True:
        tried = len(scores)
        for factor, way, sign in itertools.product(_FACTORS, ways, (-1, 1)):
            while len(scores) < budget:
                point = _moved(best, way, factor**sign)
                if point in scores:
                    break
                scores[point] = score(point)
                # Among failed runs there is no slope to follow, and smaller steps are the way out.
                lost = scores[best] == _FAILED and sign < 0
                if scores[point] <= scores[best] and not lost:
                    break
                best = point
        if len(scores) in (tried, budget):
            return best


def _moved(point: Hyperparameters, way: Direction, factor: float) -> Hyperparameters:
    changes = {}
    for name, power in way.items():
        value = getattr(point, name)
        if name == "server_momentum":
            value = min(max(1 - (1 - value) / factor**power, 0.0), _MAX_MOMENTUM)
        else:
            value *= factor**power
        changes[name] = float(f"{value:.3g}")
    return replace(point, **changes)
