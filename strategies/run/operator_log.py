"""The operator's log. Nothing here feeds back into a round."""

import logging
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from fl_dpftrl.parts.vote import LARGEST_DEFAULT_RATE, NORM_METRIC, Vote
from fl_dpftrl.plans.statement import format_guarantee
from fl_dpftrl.privacy.accounting import format_up
from fl_dpftrl.spelling import printable_record
from fl_dpftrl.strategies.run.collector import Tally
from fl_dpftrl.strategies.run.release import Round
from fl_dpftrl.strategies.run.settings import Settings
from fl_dpftrl.strategies.run.state import TrainingState
from fl_dpftrl.strategies.run.stepping import RATE_METRIC
from fl_dpftrl.strategies.selection.contract import Selection

# A child of Flower's logger, so that these lines reach `flwr log`.
log = logging.getLogger("flwr.dpftrl")
log.addFilter(printable_record)

_PROBLEM_LENGTH, _FEWEST_ROUNDS = 300, 20
FAR_BELOW_THE_NORM = 0.25
NOT_COVERED = "[not covered by ε]"


def problems_of(problems: Iterable[tuple[int | str, str]]) -> str:
    """Why replies counted as zero, with the clients' text escaped and cut short."""
    reasons = (f"node {node}: {shortened(reason)}" for node, reason in problems)
    return "; ".join(reasons)


def shortened(text: str, length: int = _PROBLEM_LENGTH) -> str:
    # Flower's simulation puts Ray's traceback, which differs by worker, before an app's own words.
    text = text.rpartition("ClientAppException occurred. Message: ")[2]
    half = length // 2  # A traceback's cause is at its end.
    return ascii(text if len(text) <= length else f"{text[:half]} ... {text[-half:]}")


def model_advice(state: TrainingState, settings: Settings) -> Iterator[str]:
    """What can be said before any node has answered."""
    plan = state.plan
    planned, momentum = plan.arguments.get("momentum"), settings.optimizer.momentum
    if planned and planned != momentum:
        yield (
            f"The plan was optimised for momentum={planned:g}, and the server's momentum is "
            f"{momentum:g}. ε holds, but another plan would give less error."
        )
    if "choices" in state.notes and plan.rounds < _FEWEST_ROUNDS:
        yield (
            f"With only {plan.rounds} rounds, the run has little time to find its step, and the "
            f"model may be poor. Plan {_FEWEST_ROUNDS} rounds or more, which costs no more ε, or "
            "check the settings in a study on public data."
        )
    if state.layout.statistics.size and plan.noise_multiplier:
        yield (
            "The model has running means and variances, as in BatchNorm. They take a share of the "
            "clipping norm, and suffer from noise. If they are pretrained, freeze them: name them "
            "in frozen_keys, and keep their layers in inference mode on the nodes. For a new "
            "model, use GroupNorm or LayerNorm."
        )
    if not (vote := next((part for part in state.vector.parts if isinstance(part, Vote)), None)):
        return
    if planned:
        yield (
            f"The plan was optimised for momentum={planned:g}, so it counts on each round's noise "
            "cancelling closely, and an adaptive norm spoils that. ε holds, but the model suffers. "
            "Make the plan without momentum, or use a fixed clipping_norm."
        )
    rate = vote.rate
    reach = rate * plan.rounds * min(vote.quantile, 1 - vote.quantile)
    if rate * vote.noise > 1:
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


def swamped(state: TrainingState, per_round: float) -> str | None:
    """A warning, if rounds whose updates add up to `per_round` clipping norms are hopeless."""
    noise = state.plan.rmse * math.sqrt(state.layout.size / state.usual_share)
    if noise <= (signal := state.plan.rounds * per_round):
        return None
    return (
        f"The noise swamps the signal: it moves the model by about {noise:.3g} clipping norms, and "
        f"rounds like this one by at most {signal:.3g} in all. Use a larger cohort, fewer trained "
        "parameters, or a clipping_norm no larger than the updates."
    )


def _choices(released: Round) -> None:
    state = released.state
    typical, metrics = state.notes["choices"]["typical"], state.metrics.get(state.round, {})
    if released.only_measures and typical:
        log.info(
            "A typical update has a norm of about %.3g, so the run begins with clipping_norm=%.3g.",
            *(typical, state.clipping_norm),
        )
    elif released.only_measures:
        log.info("This round only measured the updates' norms, and the next will too.")
    if state.round == state.plan.rounds and RATE_METRIC in metrics:
        log.info(
            "The run ended with clipping_norm=%.3g and server_learning_rate=%.3g. Its model is the "
            "mean of the last %d. The result's train metrics have each round's settings.",
            *(metrics[NORM_METRIC], metrics[RATE_METRIC], state.notes["choices"]["averaged"]),
        )


class OperatorLog:
    def __init__(self, settings: Settings, selection: Selection) -> None:
        self._settings, self._selection = settings, selection
        self._warned: set[str] = set()
        self._rounds = self._empty_rounds = 0
        self.is_new = True
        self.short: str | None = None
        """What to say if the app's own loop goes no further."""

    def statement(self, statement: Mapping[str, Any]) -> None:
        """Only its head, and what the user has opted out of."""
        s, opted_out = statement, ("without noise", "has a seed", "does NOT hold")
        for line in (
            f"Privacy guarantee: {format_guarantee(s)}, over {s['rounds']:,} rounds.",
            f"It protects {s['unit']}.",
            s["assumptions"][0],
            *(f"Not covered: {x}" for x in s["not_covered"] if any(w in x for w in opted_out)),
            "strategy.statement() and `fl-dpftrl status` give all that is assumed and not covered.",
        ):
            log.info("%s", line)

    def first_round(self, state: TrainingState, needs: str) -> None:
        self.is_new = False
        log.info("%s", needs)
        for advice in filter(None, [self._selection.warning, *model_advice(state, self._settings)]):
            log.warning("%s", advice)

    def released(self, released: Round, tally: Tally) -> None:
        """Of a secret sample it says neither who nor how many, and so not if that was nobody."""
        state, secret = released.state, self._selection.secret
        counts = (
            f" {NOT_COVERED} Sent to {len(released.cohort.node_ids)} nodes: {tally.usable} usable"
        )
        counts += "." if tally.clipped is None else f", {tally.clipped} clipped."
        log.info(
            "Round %d/%d: ε = %s so far at δ = %g.%s",
            *(state.round, state.plan.rounds, format_up(state.released.epsilon)),
            *(state.plan.delta, "" if secret else counts),
        )
        self._rounds += 1
        self.short = (
            f"The app's loop ended after round {state.round:,} of {state.plan.rounds:,}. The "
            "plan's noise is made for all of them, so run them all, or plan for fewer rounds."
        )
        if "choices" in state.notes:
            _choices(released)
        if tally.usable or secret:
            self._advise(released, tally)
        else:
            self._empty(released, tally)
        if state.round == state.plan.rounds:
            self.ended()

    def dropped(self) -> None:
        if self.short:
            log.warning("%s", self.short)

    def ended(self) -> None:
        self.short = None
        if self._empty_rounds:
            log.warning(
                "%s %d of the %d rounds since this start were empty: they released noise alone.",
                *(NOT_COVERED, self._empty_rounds, self._rounds),
            )
        self._rounds = self._empty_rounds = 0

    def _empty(self, released: Round, tally: Tally) -> None:
        self._empty_rounds += 1
        cause = problems_of(tally.problems) or "No node answered in time."
        if not released.cohort.node_ids:
            log.warning("%s Round %d had no node to go to.", NOT_COVERED, released.number)
            return
        if "stop" not in self._warned:
            self._warned.add("stop")
            cause += " Set min_usable_replies to stop before such a round is spent."
        log.error(
            "%s Round %d had no usable reply. It spent its budget on noise alone. %s",
            *(NOT_COVERED, released.number, cause),
        )

    def _advise(self, released: Round, tally: Tally) -> None:
        state, secret = released.state, self._selection.secret
        if tally.problems:
            problems = shortened(tally.problems[0][1]) if secret else problems_of(tally.problems)
            log.warning("%s Replies that counted as zero include: %s", NOT_COVERED, problems)
        for name in sorted(tally.not_numbers):
            self._warn_once(
                f"metric {name}",
                f"In some replies the private metric {name!r} is missing or a list, so it counts "
                "as the middle of its range. Have the nodes report one number under each name.",
            )
        norms = tally.clipped_norms / released.clipping_norm
        known = tally.clipped is not None and self._settings.clipping_norm is not None
        self._warn_once("swamped", swamped(state, norms if known and not secret else state.cohort))
        # Updates shrink as a model learns, so only the first round says that the norm is wrong.
        far_below = norms < FAR_BELOW_THE_NORM * tally.usable and state.plan.noise_multiplier
        if state.round == 1 and known and far_below and not self._settings.adaptive:
            self._warn_once(
                "norm",
                f"The updates are on average {norms / tally.usable:.2g} of the clipping norm. The "
                "noise grows with the norm, so a smaller clipping_norm would give a better model.",
            )

    def _warn_once(self, subject: str, warning: str | None) -> None:
        if warning and subject not in self._warned:
            self._warned.add(subject)
            log.warning("%s %s", NOT_COVERED, warning)
