"""The operator's log. Nothing here feeds back into a round."""

import logging
import math
from collections.abc import Iterator

from fl_dpftrl.privacy.accounting import format_up
from fl_dpftrl.spelling import printable_record
from fl_dpftrl.strategies.config.settings import LARGEST_DEFAULT_RATE, Settings
from fl_dpftrl.strategies.rounds.round import Round
from fl_dpftrl.strategies.rounds.summation import Tally
from fl_dpftrl.strategies.rounds.training_state import TrainingState

# A child of Flower's logger, so that these lines reach `flwr log`.
log = logging.getLogger("flwr.dpftrl")
log.addFilter(printable_record)

_PROBLEM_LENGTH = 300
FAR_BELOW_THE_NORM = 0.25
NOT_COVERED = "[not covered by ε]"


def problems_of(tally: Tally) -> str:
    """Why replies counted as zero, with the clients' text escaped and cut short."""
    reasons = (f"node {node}: {shortened(reason)}" for node, reason in tally.problems)
    return "; ".join(reasons)


def shortened(text: str, length: int = _PROBLEM_LENGTH) -> str:
    # Flower's simulation puts Ray's traceback, which differs by worker, before an app's own words.
    text = text.rpartition("ClientAppException occurred. Message: ")[2]
    half = length // 2  # A traceback's cause is at its end.
    return ascii(text if len(text) <= length else f"{text[:half]} ... {text[-half:]}")


def model_advice(state: TrainingState, settings: Settings) -> Iterator[str]:
    """What can be said before any node has answered."""
    plan, adaptive = state.plan, settings.extras.adaptive
    planned, momentum = plan.arguments.get("momentum"), settings.optimizer.momentum
    if planned and planned != momentum:
        yield (
            f"The plan was optimised for momentum={planned:g}, and the server's momentum is "
            f"{momentum:g}. ε holds, but another plan would give less error."
        )
    if state.layout.statistics.size and plan.noise_multiplier:
        yield (
            "The model has running means and variances, as in BatchNorm. They take a share of the "
            "clipping norm, and suffer from noise. If they are pretrained, freeze them: name them "
            "in frozen_keys, and keep their layers in inference mode on the nodes. For a new "
            "model, use GroupNorm or LayerNorm."
        )
    if not adaptive:
        return
    if planned:
        yield (
            f"The plan was optimised for momentum={planned:g}, so it counts on each round's noise "
            "cancelling closely, and an adaptive norm spoils that. ε holds, but the model suffers. "
            "Make the plan without momentum, or use a fixed clipping_norm."
        )
    rate = settings.adaptive_rate(plan, state.arguments)
    wander = rate * settings.extras.vote_noise(plan.max_error, settings.cohort)
    reach = rate * plan.rounds * min(adaptive.target_quantile, 1 - adaptive.target_quantile)
    if wander > 1:
        yield (
            f"The clipping vote is mostly noise, and at learning_rate={rate:g} the adaptive norm "
            "may run away. Leave the rate to its default in a new run, or use a fixed norm."
        )
    elif rate < LARGEST_DEFAULT_RATE and reach < math.log(10):
        yield (
            f"The adaptive norm can hardly adapt: the vote is mostly noise, so its rate is only "
            f"{rate:.2g}, and the whole run moves it by a factor of about {math.exp(reach):.2g} at "
            "most. Use a fixed clipping_norm, or a larger cohort."
        )


def swamped(state: TrainingState, settings: Settings, per_round: float) -> str | None:
    """A warning, if rounds whose updates add up to `per_round` clipping norms are hopeless."""
    noise = state.plan.rmse * math.sqrt(state.layout.size / settings.extras.update_share)
    if noise <= (signal := state.plan.rounds * per_round):
        return None
    return (
        f"The noise swamps the signal: it moves the model by about {noise:.3g} clipping norms, and "
        f"rounds like this one by at most {signal:.3g} in all. Use a larger cohort, fewer trained "
        "parameters, or a clipping_norm no larger than the updates."
    )


class OperatorLog:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._warned: set[str] = set()
        self._rounds = self._empty_rounds = 0

    def opened(self, opened: Round) -> None:
        if "model" in self._warned:
            return
        self._warned.add("model")
        if opened.state.plan.unit == "node":
            log.warning(
                "Participation is counted by each node's public key, or else by its id. Both "
                "change when a SuperNode restarts, unless SuperNode authentication is on. Without "
                "it, a restarted node escapes the participation limit, and ε does not hold for it."
            )
        for advice in model_advice(opened.state, self._settings):
            log.warning("%s", advice)

    def released(self, released: Round) -> None:
        state, tally = released.state, released.summation.tally
        secret = state.plan.rule.secret and state.plan.unit == "node"
        counts = f" {NOT_COVERED} Sent to {len(released.node_ids)} nodes: {tally.usable} usable"
        if state.plan.unit == "node":  # A silo's reply does not say what it clipped.
            counts += f", {tally.clipped} clipped"
        log.info(
            "Round %d/%d: ε = %s so far at δ = %g.%s",
            *(state.round, state.plan.rounds, format_up(state.plan.epsilon_after(state.round))),
            *(state.plan.delta, "" if secret else f"{counts}."),
        )
        self._rounds += 1
        if secret:
            self._without_the_sample(released)
        elif tally.usable:
            self._advise(released)
        else:
            self._empty(released)
        if state.round == state.plan.rounds:
            self.ended()

    def ended(self) -> None:
        if self._empty_rounds:
            log.warning(
                "%s %d of the %d rounds since this start were empty: they released noise alone.",
                *(NOT_COVERED, self._empty_rounds, self._rounds),
            )
        self._rounds = self._empty_rounds = 0

    def _without_the_sample(self, released: Round) -> None:
        """Neither who was drawn nor how many, and so not whether a round was empty either."""
        tally = released.summation.tally
        for _, reason in tally.problems[:1]:
            log.warning("%s A reply counted as zero: %s", NOT_COVERED, shortened(reason))
        self._warn_once("swamped", swamped(released.state, self._settings, self._settings.cohort))
        self._of_the_norm(released)

    def _empty(self, released: Round) -> None:
        self._empty_rounds += 1
        cause = problems_of(released.summation.tally) or "No node answered in time."
        if not released.node_ids:
            log.warning("%s Round %d had no node to go to.", NOT_COVERED, released.number)
            return
        if "stop" not in self._warned:
            self._warned.add("stop")
            cause += " Set min_usable_replies to stop before such a round is spent."
        log.error(
            "%s Round %d had no usable reply. It spent its budget on noise alone. %s",
            *(NOT_COVERED, released.number, cause),
        )

    def _advise(self, released: Round) -> None:
        state, tally = released.state, released.summation.tally
        if problems := problems_of(tally):
            log.warning("%s Replies that counted as zero include: %s", NOT_COVERED, problems)
        if state.plan.unit == "record":  # A silo's reply does not say how long its gradients are.
            self._warn_once("swamped", swamped(state, self._settings, self._settings.cohort))
            return
        norms = tally.clipped_norms / released.clipping_norm
        self._warn_once("swamped", swamped(state, self._settings, norms))
        self._of_the_norm(released)

    def _of_the_norm(self, released: Round) -> None:
        state, tally = released.state, released.summation.tally
        norms = tally.clipped_norms / released.clipping_norm
        # Updates shrink as a model learns, so only the first round says that the norm is wrong.
        far_below = norms < FAR_BELOW_THE_NORM * tally.usable and state.plan.noise_multiplier
        if state.round == 1 and far_below and not self._settings.extras.adaptive:
            self._warn_once(
                "norm",
                f"The updates are on average {norms / tally.usable:.2g} of the clipping norm. The "
                "noise grows with the norm, so a smaller clipping_norm would give a better model.",
            )

    def _warn_once(self, subject: str, warning: str | None) -> None:
        if warning and subject not in self._warned:
            self._warned.add(subject)
            log.warning("%s %s", NOT_COVERED, warning)
