"""Stops for a run that cannot learn. They rest on public facts and noised values alone."""

from dataclasses import asdict

import numpy as np

from fl_dpftrl.plans.sizing import is_hopeless, noise_ratio
from fl_dpftrl.steering.choices import can_measure
from fl_dpftrl.steering.watch import Watch
from fl_dpftrl.strategies.run.order import RoundOrder
from fl_dpftrl.strategies.run.state import TrainingState

_GO_ON = "To train all the same, pass safeguards=False."
_MORE = {
    "node": "If each node holds many people's records, as a hospital does, protect those with "
    'SiloDPFTRL and unit="record". Otherwise use more nodes',
    "record": "Use more people",
}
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
        anew = Watch.after(state.round, state.plan, state.cohort, watch.excess, state.usual_share)
        order.note(watch=asdict(anew))
        raise CannotLearnError(
            f"The run stops after round {state.round}, because almost nobody contributes: by a "
            f"noised count, about {watch.found:.0%} of the cohort of {state.cohort:,}. "
            f"{_CAUSES[state.plan.unit]} strategy.rehearse finds most causes for free. Once it is "
            f"mended, start again: with a state_dir, the run goes on from here. {_GO_ON}"
        )
    if state.measures and 2 * state.round > state.plan.rounds:
        raise CannotLearnError(
            f"The run stops after round {state.round}, because the noise still hides the norm of "
            f"an update, so it has not begun to train. {_CAUSES[state.plan.unit]} A new run can be "
            f"given a clipping_norm. {_GO_ON}"
        )


def check_finite(state: TrainingState) -> None:
    """A float16 array that has overflowed is sent as its largest value, and is as useless."""
    for slot in state.layout.slots:
        values, largest = state.weights[slot.span], np.finfo(slot.dtype).max
        if not -largest <= values.min(initial=0) <= values.max(initial=0) <= largest:
            raise CannotLearnError(
                f"Array {slot.key!r} holds NaN or infinity after round {state.round}, so no later "
                "round could help. The step is far too large: lower server_learning_rate or "
                "clipping_norm in a new run, or leave both out."
            )


def hopeless(state: TrainingState) -> str | None:
    plan, size, more = state.plan, state.layout.size, _MORE[state.plan.unit]
    if is_hopeless(plan, state.cohort, size):
        return (
            f"This run cannot learn. In {size:,} trained parameters, its noise is "
            f"{noise_ratio(plan, state.cohort, size):.3g} times as long as all the updates of "
            f"{plan.rounds:,} rounds with a cohort of {state.cohort:,}. {more}, a larger epsilon, "
            "or far fewer trained parameters. `fl-dpftrl plan --parameters` weighs these."
        )
    if "choices" in state.notes and not can_measure(plan, state.cohort, state.notes["excess"]):
        return (
            f"With a cohort of {state.cohort:,}, the noise would hide an update's norm for over "
            f"half of this run. {more} or a larger epsilon. Give a clipping_norm only if so much "
            "noise will do."
        )
    return None
