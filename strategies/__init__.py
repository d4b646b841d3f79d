"""Flower strategies that train under a plan."""

import importlib
from typing import TYPE_CHECKING, Any

from fl_dpftrl.parts.vote import AdaptiveClipping
from fl_dpftrl.strategies.dpftrl import DPFTRL
from fl_dpftrl.strategies.run.safeguards import CannotLearnError
from fl_dpftrl.strategies.selection.waiting import TooFewNodesError
from fl_dpftrl.strategies.silo_dpftrl import SiloDPFTRL

if TYPE_CHECKING:
    from fl_dpftrl.strategies.collectors.secagg.mod import secagg_dpftrl_mod
    from fl_dpftrl.strategies.legacy_dpftrl import LegacyDPFTRL
    from fl_dpftrl.strategies.secagg_dpftrl import SecAggDPFTRL

__all__ = [
    "DPFTRL",
    "AdaptiveClipping",
    "CannotLearnError",
    "LegacyDPFTRL",
    "SecAggDPFTRL",
    "SiloDPFTRL",
    "TooFewNodesError",
    "secagg_dpftrl_mod",
]

# These need Flower's compatibility layer, and a change there must not break the rest.
_LOADED_ON_USE = {
    "LegacyDPFTRL": "legacy_dpftrl",
    "SecAggDPFTRL": "secagg_dpftrl",
    "secagg_dpftrl_mod": "collectors.secagg.mod",
}


def __getattr__(name: str) -> Any:
    if name not in _LOADED_ON_USE:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_LOADED_ON_USE[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
