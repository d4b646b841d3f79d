"""Silos clip each person's gradient, with room for rounding, and send their sums sealed."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from flwr.app import RecordDict

from fl_dpftrl.aggregation.randomness import derive
from fl_dpftrl.silos import protocol
from fl_dpftrl.silos.sealing import Opener
from fl_dpftrl.strategies.run.caveats import SEEDED_SILO, SILOS, Caveats
from fl_dpftrl.strategies.run.collector import Sums, Tally
from fl_dpftrl.strategies.run.state import TrainingState
from fl_dpftrl.strategies.selection.contract import Cohort


@dataclass(frozen=True)
class SiloSums:
    silos: int
    caveats: ClassVar[Caveats] = SILOS

    def working_bytes(self, state: TrainingState) -> int:
        """In float64: the sum, and one reply in pieces, whole and opened."""
        return 4 * 8 * state.layout.size

    def open(self, state: TrainingState, cohort: Cohort) -> "SealedSums":
        plan, opener = state.plan, Opener()
        assert plan.rule.turns
        request = protocol.Request(
            server_round=state.round + 1,
            clipping_norm=state.clipping_norm,
            groups=plan.rule.turns.groups,
            probability=plan.rule.turns.probability,
            group_key=derive(state.cohort_key, "silos"),  # It is public, so not the run's own.
            epsilon=plan.epsilon,
            delta=plan.delta,
            most_units=protocol.most_units(state.cohort),
            keys=tuple(slot.key for slot in state.layout.slots),
            expected_units=-(-state.cohort // self.silos),
            reply_key=opener.public_key,
        )
        return SealedSums(request, opener, state.layout.size)


@dataclass(frozen=True)
class SealedSums:
    request: protocol.Request
    opener: Opener
    size: int

    @property
    def config(self) -> dict[str, Any]:
        return self.request.entries()

    def collect(self, replies: Iterable[tuple[int | str, RecordDict]], tally: Tally) -> Sums:
        descent = np.zeros(self.size)
        for node, content in replies:
            try:
                descent -= protocol.read_sum(content, self.opener, self.request, self.size)
            except protocol.UnusableSumError as error:
                tally.reject(node, str(error))
            else:
                tally.usable += 1
                if protocol.is_seeded(content):
                    tally.not_covered = SEEDED_SILO
        return Sums(descent, np.zeros(0))
