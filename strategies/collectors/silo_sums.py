"""Silos clip each person's gradient, with room for rounding, and send their sums sealed."""

import json
import socket
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from flwr.app import RecordDict

from fl_dpftrl.aggregation.randomness import derive
from fl_dpftrl.parts.contract import Part
from fl_dpftrl.parts.vector import Vector
from fl_dpftrl.silos import protocol
from fl_dpftrl.silos.sealing import Opener
from fl_dpftrl.strategies.run.caveats import SEEDED_SILO, SILOS, Caveats
from fl_dpftrl.strategies.run.collector import Config, Question, Sums, Tally
from fl_dpftrl.strategies.run.operator_log import NOT_COVERED, problems_of
from fl_dpftrl.strategies.run.state import TrainingState
from fl_dpftrl.strategies.selection.contract import Cohort


@dataclass(frozen=True)
class SiloSums:
    silos: int
    caveats: ClassVar[Caveats] = SILOS
    adds_noise: ClassVar[bool] = True

    def working_bytes(self, state: TrainingState) -> int:
        """In float64: the sum, and one reply in pieces, whole and opened."""
        return 4 * 8 * state.layout.size

    def open(
        self, state: TrainingState, cohort: Cohort, config: Config, question: Question | None = None
    ) -> "SealedSums":
        plan, opener = state.plan, Opener()
        vector = question.vector if question else state.vector
        units = (plan.population or 1) if question else state.cohort
        assert plan.rule.turns
        request = protocol.Request(
            server_round=state.round + 1,
            clipping_norm=state.clipping_norm,
            groups=plan.rule.turns.groups,
            probability=plan.rule.turns.probability,
            group_key=derive(state.cohort_key, "silos"),  # It is public, so not the run's own.
            epsilon=plan.epsilon,
            delta=plan.delta,
            most_units=protocol.most_units(units),
            keys=() if question else tuple(slot.key for slot in state.layout.slots),
            expected_units=-(-units // self.silos),
            reply_key=opener.public_key,
            kind=question.kind if question else "round",
            vector=json.dumps(vector.as_json()),
            task=question.task if question else "",
            holdout=plan.holdout,
            holdout_key=state.history.holdout.key,
            run=state.notes["run"],
            asker=socket.gethostname(),
            seeded=state.arguments["seed is set"],
            first_spellings=state.notes.get("first_spellings", False),
        )
        size = 0 if question else state.layout.size
        return SealedSums(request, opener, size, vector, config, cohort.node_ids)


@dataclass(frozen=True, repr=False)
class SealedSums:
    request: protocol.Request
    opener: Opener
    size: int
    vector: Vector[Part]
    users_config: Config
    node_ids: Sequence[int]

    @property
    def config(self) -> Config:
        return {**self.users_config, **self.request.entries()}

    def collect(self, replies: Iterable[tuple[int | str, RecordDict]], tally: Tally) -> Sums:
        """A sum is cut down to what an honest silo could send, in case this one is faulty."""
        most, norm = self.request.most_units, self.request.clipping_norm
        descent, parts = np.zeros(self.size), np.zeros(self.vector.size)
        for node, content in replies:
            try:
                values = protocol.read_sum(content, self.opener, self.size + len(parts))
                own = protocol.within(values[self.size :] * self.vector.scale, most)
                descent -= protocol.within(values[: self.size], most * norm)
            except protocol.UnusableSumError as error:
                tally.reject(node, str(error))
                continue
            parts += own / self.vector.scale
            tally.usable += 1
            if protocol.is_seeded(content):
                tally.not_covered = SEEDED_SILO
            del content, values  # Before the next one arrives.
        if self.request.kind != "round" and tally.usable < len(self.node_ids):
            raise RuntimeError(
                f"{NOT_COVERED} Only {tally.usable:,} of {len(self.node_ids):,} silos answered, so "
                f"nothing was released or spent. {problems_of(tally.problems)}"
            )
        return Sums(descent, parts)
