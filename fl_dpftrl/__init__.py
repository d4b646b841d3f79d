"""Differentially private federated learning for Flower, with correlated noise."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fl_dpftrl.plans.composition import total_epsilon
    from fl_dpftrl.plans.plan import Plan
    from fl_dpftrl.plans.planning import make_plan
    from fl_dpftrl.questions.scores import Scores
    from fl_dpftrl.questions.statistics import Statistics

__all__ = ["Plan", "Scores", "Statistics", "make_plan", "total_epsilon"]

_HOMES = {
    "Plan": "fl_dpftrl.plans.plan",
    "Scores": "fl_dpftrl.questions.scores",
    "Statistics": "fl_dpftrl.questions.statistics",
    "make_plan": "fl_dpftrl.plans.planning",
    "total_epsilon": "fl_dpftrl.plans.composition",
}


def __getattr__(name: str) -> Any:
    # These names need SciPy, which `fl-dpftrl --help` must not wait for.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
