"""Our own strategies, wherever the one under audit holds them."""

from dataclasses import replace

from flwr.serverapp.strategy import Strategy

from fl_dpftrl.plans.plan import Plan
from fl_dpftrl.strategies.collectors.consortium.roll import Roll
from fl_dpftrl.strategies.collectors.consortium.roster import Roster
from fl_dpftrl.strategies.message_api import MessageStrategy


def layers_of(strategy: Strategy) -> list[object]:
    """The strategy and what it wraps: any strategy in an attribute, and anything in `strategy`."""
    layers: list[object] = [strategy]
    for layer in layers:
        held = getattr(layer, "__dict__", {}).values()
        inner = [getattr(layer, "strategy", layer), *(x for x in held if isinstance(x, Strategy))]
        layers += [each for each in inner if all(each is not known for known in layers)]
    return layers


def ours_in(strategy: Strategy) -> list[MessageStrategy]:
    return [layer for layer in layers_of(strategy) if isinstance(layer, MessageStrategy)]


def consortium_in(strategy: Strategy) -> tuple[Roll, Plan] | None:
    """The server's side of a consortium, and its plan."""
    for each in ours_in(strategy):
        if isinstance(each._courier, Roll):
            return each._courier, each.plan
    return None


def keep_one_silo_away(strategy: Strategy) -> None:
    """It rests as after a void round, so the server does not wait for it."""
    for each in ours_in(strategy):
        if isinstance(roster := each._run.selection, Roster):
            roster.voided(0, {"silo-0"})


def prepare(strategy: Strategy) -> None:
    """Turn off the stops, since no run of an audit learns. The noised count stays in the vector."""
    for run in (each._run for each in ours_in(strategy)):
        if run.settings.clipping_norm is None:
            raise ValueError(
                "The strategy has no clipping_norm, so it finds its own norm and step. They differ "
                "from run to run, and the audit needs runs that answer an update alike. Audit it "
                "with clipping_norm=1.0, which has the same selection, clipping and noise."
            )
        run.settings = replace(run.settings, safeguards=False)
