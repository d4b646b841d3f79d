"""Stops for a run that cannot learn. They rest on public facts and noised values alone."""

import math
from dataclasses import asdict

import numpy as np

from fl_dpftrl.steering.watch import Watch
from fl_dpftrl.strategies.run.order import RoundOrder
from fl_dpftrl.strategies.run.state import TrainingState

HOPELESS_RATIO = 4.0
# A model may need few of its parameters to be right, as a pretrained one does. So a run is refused
# only if the noise also hides the updates in a single direction, or nearly.
_FAINT_SIGNAL = 32.0
_GO_ON = "To train all the same, pass safeguards=False."
_CAUSES = {
    "node": "Likely causes: the nodes reply with errors, with NaN, with other keys or with an "
    "unchanged model, or far fewer are online than the plan counts on.",
    "record": "Likely causes: every gradient raises or is NaN, the loss is constant for one "
    "record, the tables are empty or have one id for all rows, or the plan's population is far too "
    "large. Each silo's own log says more.",
}


class CannotLearnError(RuntimeError):
    """The run was stopped because it would spend its budget on a useless model."""


def before_a_round(state: TrainingState, order: RoundOrder) -> None:
    check_finite(state)
    if not state.round and (reason := hopeless(state)):
        raise CannotLearnError(f"{reason} No round was sent. {_GO_ON}")
    if "watch" in state.notes and (watch := Watch(**state.notes["watch"])).found is not None:
        anew = Watch.after(state.round, state.plan, state.cohort, watch.excess)
        order.note(watch=asdict(anew))
        raise CannotLearnError(
            f"The run stops after round {state.round}, because almost nobody contributes: by a "
            f"noised count, about {watch.found:.0%} of the cohort of {state.cohort:,}. "
            f"{_CAUSES[state.plan.unit]} strategy.rehearse finds most causes for free. Once it is "
            f"mended, start again: with a state_dir, the run goes on from here. {_GO_ON}"
        )


def check_finite(state: TrainingState) -> None:
    if not np.isfinite(state.sent_weights()).all():
        raise CannotLearnError(
            f"The model holds NaN or infinity after round {state.round}, so no later round could "
            "help. The step is far too large: lower server_learning_rate or clipping_norm in a new "
            "run, or leave both out."
        )


def hopeless(state: TrainingState) -> str | None:
    plan, size = state.plan, state.layout.size
    signal = plan.rounds * state.cohort
    if signal >= plan.rmse * min(_FAINT_SIGNAL, math.sqrt(size) / HOPELESS_RATIO):
        return None
    more = {
        "node": "If each node holds many people's records, as a hospital does, protect those with "
        'SiloDPFTRL and unit="record". Otherwise use more nodes',
        "record": "Use more people",
    }
    return (
        f"This run cannot learn. In {size:,} trained parameters, its noise is "
        f"{plan.rmse * math.sqrt(size) / signal:.3g} times as long as all the updates of "
        f"{plan.rounds:,} rounds with a cohort of {state.cohort:,}. {more[plan.unit]}, a larger "
        "epsilon, or far fewer trained parameters. `fl-dpftrl plan --parameters` weighs these."
    )
