"""DP-FTRL for a few silos, whose records are the unit: silos clip, and the server adds noise."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, cast

import numpy as np
from flwr.app import Message

from fl_dpftrl import checks
from fl_dpftrl.aggregation.randomness import derive, new_key
from fl_dpftrl.mechanisms.contract import Doubles
from fl_dpftrl.plans.plan import Plan
from fl_dpftrl.silos import protocol
from fl_dpftrl.silos.sealing import Opener
from fl_dpftrl.strategies.config import caveats
from fl_dpftrl.strategies.dpftrl import DPFTRL
from fl_dpftrl.strategies.rehearsal.silos import SiloInspector
from fl_dpftrl.strategies.replies.layout import Layout
from fl_dpftrl.strategies.rounds.roster import Cohort
from fl_dpftrl.strategies.rounds.round import Round
from fl_dpftrl.strategies.rounds.summation import Tally
from fl_dpftrl.strategies.rounds.training_state import TrainingState
from fl_dpftrl.strategies.rounds.vote_and_metrics import AdaptiveClipping

_NO_METRICS = "a silo's reply holds no metric"
_NO_SECAGG = "SecAgg+ is not supported for silos"
_FIXED_NAMES = 'silos read the records "arrays" and "config"'
_UNSUPPORTED = {
    "num_sampled_clients": "every connected silo is asked, and the divisor is the plan's cohort",
    "private_metrics": _NO_METRICS,
    "private_metrics_share": _NO_METRICS,
    "release_client_metrics": _NO_METRICS,
    "arrayrecord_key": _FIXED_NAMES,
    "configrecord_key": _FIXED_NAMES,
    "num_shares": _NO_SECAGG,
    "reconstruction_threshold": _NO_SECAGG,
}


class SiloDPFTRL(DPFTRL):
    """Gradient descent with record-level privacy, over silos that use `fl_dpftrl.silos.answer`.

    Each silo sends the sum of its drawn people's clipped gradients. The server adds the noise once,
    divides by the plan's cohort, and steps: v ← βv + the noisy mean gradient, w ← w − rate · v.

    Parameters
    ----------
    plan
        From `make_plan(unit="record", ...)`.
    clipping_norm
        The largest norm of one person's gradient.
    min_available_nodes
        The number of silos, which is required. Round 1 waits for all of them, and later rounds
        wait only briefly. While more nodes than this are connected, no round is sent.
    min_cohort
        The fewest connected silos that a later round may be sent to. It defaults to 1.
    min_usable_replies
        With fewer usable replies, the round is not released and a RuntimeError gives the reasons.
    **arguments
        As in `DPFTRL`: the optimiser's, the timeouts, `frozen_keys`, `nonnegative_keys`,
        `state_dir` and `seed`. A seed fixes the noise and the groups, and never a silo's coins.

    Examples
    --------
    >>> from fl_dpftrl import make_plan
    >>> plan = make_plan(
    ...     rounds=100, unit="record", population=4000, cohort=200, epsilon=2.0, delta=1e-5
    ... )
    >>> strategy = SiloDPFTRL(plan, clipping_norm=1.0, min_available_nodes=10, server_momentum=0.9)
    """

    _NAME = "SiloDPFTRL"
    _UNIT = "record"
    _CAVEATS = caveats.SILOS

    def __init__(
        self, plan: Plan, *, clipping_norm: float, min_usable_replies: int = 1, **arguments: Any
    ) -> None:
        if isinstance(clipping_norm, AdaptiveClipping):
            raise ValueError("SiloDPFTRL does not support AdaptiveClipping: silos send no vote.")
        for name, reason in _UNSUPPORTED.items():
            if arguments.pop(name, None):
                raise ValueError(f"SiloDPFTRL does not support {name}: {reason}.")
        limits = {"at_least": protocol.LEAST_NORM, "at_most": protocol.LARGEST_NORM}
        super().__init__(
            plan,
            clipping_norm=checks.real("clipping_norm", clipping_norm, **limits),
            min_usable_replies=checks.whole("min_usable_replies", min_usable_replies),
            **arguments,
        )

    def _summation(self, state: TrainingState, cohort: Cohort) -> "SiloSums":
        # The groups' key is public, so it is not the run's own.
        group_key = derive(state.cohort_key, "silos")
        opener = Opener()
        request = self._request(state.round + 1, state.layout, group_key, opener)
        return SiloSums(request, opener, state.layout.size)

    def _terms(self, opened: Round) -> dict[str, Any]:
        return cast(SiloSums, opened.summation).request.entries()

    def _add(self, taken: Round, replies: Iterable[Message]) -> dict[str, float]:
        sums = cast(SiloSums, taken.summation)
        for reply in replies:
            sums.add(reply)
        if sums.seeded:
            self._ledger.remember("not_covered", caveats.SEEDED_SILO)
        return {}

    def _rehearsal(self, state: TrainingState) -> tuple[dict[str, Any], SiloInspector]:
        opener = Opener()
        request = replace(self._request(1, state.layout, new_key(None), opener), rehearsal=True)
        return request.entries(), SiloInspector(state, self._settings, opener)

    def _request(
        self, server_round: int, layout: Layout, group_key: bytes, opener: Opener
    ) -> protocol.Request:
        plan = self.plan
        assert plan.rule.turns
        return protocol.Request(
            server_round=server_round,
            clipping_norm=self._settings.clipping_norm,
            groups=plan.rule.turns.groups,
            probability=plan.rule.turns.probability,
            group_key=group_key,
            epsilon=plan.epsilon,
            delta=plan.delta,
            most_units=protocol.most_units(self._settings.cohort),
            keys=tuple(slot.key for slot in layout.slots),
            expected_units=-(-self._settings.cohort // self._settings.quorum.silos),
            reply_key=opener.public_key,
        )


class SiloSums:
    """The summation for silos, which have clipped each person's gradient with room for rounding."""

    def __init__(self, request: protocol.Request, opener: Opener, size: int) -> None:
        self.request, self.tally, self.seeded = request, Tally(), False
        self._opener, self._descent = opener, np.zeros(size)

    def add(self, reply: Message) -> None:
        try:
            self._descent -= protocol.read_sum(
                reply, self._opener, self.request, len(self._descent)
            )
        except protocol.UnusableSumError as error:
            self.tally.reject(reply.metadata.src_node_id, str(error))
        else:
            self.tally.usable += 1
            self.seeded |= protocol.is_seeded(reply)

    def close(self) -> tuple[Doubles, Doubles]:
        return vars(self).pop("_descent"), np.zeros(0)
