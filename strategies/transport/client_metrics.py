"""Clients' metrics without noise, for users who opt in. The guarantee does not cover them."""

import math
import sys
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from fl_dpftrl.aggregation.randomness import new_key, sample
from fl_dpftrl.mechanisms.contract import Doubles
from fl_dpftrl.strategies.run.operator_log import log
from fl_dpftrl.strategies.run.settings import Settings

_WEIGHT = "num-examples"
_MOST_NAMES, _LONGEST_NAME = 256, 256


class MetricMeans:
    """Running means of finite numbers and lists, weighted by `num-examples` as in Flower."""

    def __init__(self) -> None:
        self._sums: dict[str, tuple[Doubles, float]] = {}

    def add(self, metrics: Mapping[str, object]) -> None:
        numbers = {name: x for name, value in metrics.items() if (x := _numbers(value)) is not None}
        weight = float(np.sum(numbers.pop(_WEIGHT, 1.0)))
        for name, value in numbers.items():
            fits = name in self._sums or len(self._sums) < _MOST_NAMES
            if weight > 0 and fits and len(name) <= _LONGEST_NAME:
                total, weights = self._sums.get(name, (0 * value, 0.0))
                if total.shape != value.shape:
                    log.warning(
                        "The metric %a differs in length, and some nodes' is left out.", name
                    )
                    continue
                with np.errstate(all="ignore"):
                    self._sums[name] = (total + weight * value, weights + weight)

    def means(self) -> dict[str, Any]:
        return {name: (total / weights).tolist() for name, (total, weights) in self._sums.items()}


def _numbers(value: object) -> Doubles | None:
    each = value if isinstance(value, list) else [value]
    finite = all(isinstance(x, int | float) and abs(x) <= sys.float_info.max for x in each)
    return np.array(value, float) if finite else None


def evaluators(settings: Settings, server_round: int, connected: Iterable[int]) -> list[int]:
    """The share of the connected nodes that `fraction_evaluate` asks for, drawn at random."""
    node_ids = sorted(connected)
    count = math.ceil(settings.fraction_evaluate * len(node_ids))
    key = new_key(settings.seed, "evaluate", server_round)
    return [node_ids[place] for place in sample(key, len(node_ids), count)]
