"""A plan and a strategy's arguments, from the `dpftrl` table of a Flower run config.

Flower flattens a table into keys such as `dpftrl.epsilon`. Every other key is the app's own.
"""

import difflib
import json
import math
import re
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from fl_dpftrl import Plan, make_plan
from fl_dpftrl.parts.vote import AdaptiveClipping

T = TypeVar("T")

_PLAN_KEYS: dict[str, type] = {
    "num-server-rounds": int,
    "epsilon": float,
    "delta": float,
    "noise-multiplier": float,
    "min-separation": int,
    "max-participations": int,
    "population": int,
    "participation": str,
    "unit": str,
    "mechanism": str,
    "objective": str,
    "window": int,
    "bands": int,
    "restart-every": int,
    "max-buffers": int,
    "plan-momentum": float,
    "statistics": float,
    "holdout": float,
}
_STRATEGY_KEYS: dict[str, type] = {
    "clipping-norm": float,
    "num-sampled-clients": int,
    "server-learning-rate": float,
    "server-momentum": float,
    "server-optimizer": str,
    "beta-1": float,
    "beta-2": float,
    "tau": float,
    "cohort-timeout": float,
    "min-available-nodes": int,
    "min-cohort": int,
    "frozen-keys": str,
    "nonnegative-keys": str,
    "private-metrics-share": float,
    "fraction-evaluate": float,
    "release-client-metrics": bool,
    "arrayrecord-key": str,
    "configrecord-key": str,
    "state-dir": str,
    "consortium": str,
    "noise-seed": int,
    "full-cohort-timeout": float,
    "min-usable-replies": int,
    "rehearse": bool,
    "safeguards": bool,
    "allow-new-nodes": bool,
}
_SHORT_NAMES = {"cohort": "num-sampled-clients", "rounds": "num-server-rounds"}
_KEYS = _PLAN_KEYS | _STRATEGY_KEYS | dict.fromkeys(_SHORT_NAMES, int)
_KEYS |= {"plan": str, "target-quantile": float}
_TABLE = "dpftrl."
# An app's own keys of these names must not end up in our table: they give up some of the guarantee.
_OPTING_OUT = ("fraction-evaluate", "release-client-metrics")
_METRIC_PREFIX = "private-metrics."
# Apps often have a `seed` or a `momentum` of their own, and their seed must never reach the noise.
_RENAMED = {"num-server-rounds": "rounds", "plan-momentum": "momentum", "noise-seed": "seed"}
_TYPE_NAMES = {int: "a whole number", float: "a number", str: "a string", bool: "true or false"}


def build(
    kind: Callable[..., T], run_config: Mapping[str, object], overrides: Mapping[str, Any]
) -> tuple[T, bool]:
    """The strategy, and whether it is only to rehearse. `overrides` may give the plan's `unit`."""
    _require_the_table(run_config, overrides)
    run_config = {k.removeprefix(_TABLE): v for k, v in run_config.items() if k.startswith(_TABLE)}
    values = _our_values(run_config)
    for short, key in _SHORT_NAMES.items():
        if short in values and values.setdefault(key, values[short]) != values[short]:
            raise ValueError(f"{_TABLE}{short} and {_TABLE}{key} differ. Keep one of them.")
    arguments = _arguments(values, _STRATEGY_KEYS)
    for name in ("frozen_keys", "nonnegative_keys"):
        if name in arguments:
            arguments[name] = [key.strip() for key in arguments[name].split(",")]
    for name in ("cohort_timeout", "full_cohort_timeout"):
        if arguments.get(name) == math.inf:
            arguments[name] = None
    metrics = {
        key.removeprefix(_METRIC_PREFIX): _range(_TABLE + key, value)
        for key, value in run_config.items()
        if key.startswith(_METRIC_PREFIX)
    }
    if metrics:
        arguments["private_metrics"] = metrics
    if "target-quantile" in values:
        arguments["clipping_norm"] = AdaptiveClipping(
            initial=values.get("clipping-norm", AdaptiveClipping.initial),
            target_quantile=values["target-quantile"],
        )
    arguments |= overrides
    plan, unit = arguments.pop("plan", None), arguments.pop("unit", "node")
    cohort = arguments.get("num_sampled_clients")
    plan = plan or _plan(values, cohort, unit)
    if cohort is None and not plan.cohort:
        raise _missing("num-sampled-clients")
    if (
        plan.unit == "record" and cohort == plan.cohort
    ):  # It counts people, and is the plan's alone.
        arguments.pop("num_sampled_clients", None)
    rehearse = arguments.pop("rehearse", False)
    return kind(plan, **arguments), rehearse


def _plan(
    values: Mapping[str, Any],
    cohort: int | None,
    unit: str,
) -> Plan:
    arguments = _arguments(values, _PLAN_KEYS)
    if "plan" in values:
        plan = Plan.load(values["plan"])
        if arguments.get("rounds") == plan.rounds:
            del arguments["rounds"]
        if given := [_TABLE + key for key in _PLAN_KEYS if _argument(key) in arguments]:
            raise ValueError(f"The run config names a saved plan, so it may not set {given}.")
        return plan
    for key in ("num-server-rounds", "delta"):
        if key not in values:
            raise _missing(key)
    if "population" in arguments:
        if cohort is None:
            raise _missing("cohort")
        arguments["cohort"] = cohort
    return make_plan(**{"unit": unit, **arguments})


def _our_values(run_config: Mapping[str, object]) -> dict[str, Any]:
    """Our keys, checked. An empty string stands for a key that is not set."""
    values = {}
    for key, value in run_config.items():
        if key not in _KEYS:
            if not key.startswith(_METRIC_PREFIX):
                _check_unknown(key)
        elif value != "":
            kind = _KEYS[key]
            if type(value) is not kind and (type(value), kind) != (int, float):
                raise ValueError(
                    f"Run config key {_TABLE + key!r} must be {_TYPE_NAMES[kind]}, and is "
                    f"{value!r}."
                )
            values[key] = value
    return values


def _check_unknown(key: str) -> None:
    stem = re.sub(r"[_ ]", "-", key.partition(".")[0].lower())
    near = difflib.get_close_matches(stem, [*_KEYS, _METRIC_PREFIX], 1, cutoff=0.5)
    hint = f" Is {_TABLE + near[0]!r} meant?" if near else ""
    raise ValueError(f"The run config's dpftrl table has no key {_TABLE + key!r}.{hint}")


def _require_the_table(run_config: Mapping[str, object], overrides: Mapping[str, Any]) -> None:
    flat = {
        key: value
        for key, value in run_config.items()
        if (key in _KEYS or key.startswith(_METRIC_PREFIX)) and key not in _OPTING_OUT
    }
    if any(key.startswith(_TABLE) for key in run_config) or ("plan" in overrides and not flat):
        return
    example = {"num-server-rounds": 100, "epsilon": 2.0, "delta": 1e-5, "population": 2000}
    example["cohort"] = 100
    entries = flat if flat.keys() & {"delta", "plan"} else example | flat
    lines = [
        f"{k} = {json.dumps(v, default=str).replace('Infinity', 'inf')}" for k, v in entries.items()
    ]
    raise ValueError(
        "The run config has no dpftrl table, and keys outside it are your app's own. Write ours "
        "into pyproject.toml like this:\n\n[tool.flwr.app.config.dpftrl]\n" + "\n".join(lines)
    )


def _arguments(values: Mapping[str, Any], keys: Mapping[str, type]) -> dict[str, Any]:
    return {_argument(key): values[key] for key in keys if key in values}


def _argument(key: str) -> str:
    return _RENAMED.get(key, key.replace("-", "_"))


def _range(key: str, value: object) -> tuple[float, float]:
    try:
        low, high = map(float, str(value).split(","))
    except ValueError:
        raise ValueError(
            f'Run config key {key!r} must be a range such as "0, 5", and is {value!r}.'
        ) from None
    return low, high


def _missing(key: str) -> ValueError:
    return ValueError(f"The run config needs the key {_TABLE + key!r}.")
