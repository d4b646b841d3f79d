"""The silos add the noise. The server adds up their masked shares, and takes C off again."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
from flwr.app import RecordDict

from fl_dpftrl.silos import protocol
from fl_dpftrl.silos.consortium import calls, wording
from fl_dpftrl.silos.consortium.terms import Terms
from fl_dpftrl.strategies.collectors.consortium import requests
from fl_dpftrl.strategies.collectors.consortium.roll import Roll
from fl_dpftrl.strategies.collectors.consortium.roster import Roster
from fl_dpftrl.strategies.run.caveats import SEEDED_SILO, Caveats
from fl_dpftrl.strategies.run.collector import Config, Question, Sums, Tally
from fl_dpftrl.strategies.run.operator_log import log, problems_of
from fl_dpftrl.strategies.run.state import TrainingState
from fl_dpftrl.strategies.selection.contract import Cohort
from fl_dpftrl.strategies.selection.waiting import TooFewNodesError


@dataclass(frozen=True)
class Shares:
    roll: Roll
    roster: Roster
    adds_noise: ClassVar[bool] = False

    @property
    def caveats(self) -> Caveats:
        trust = wording.trust(self.roll.consortium)
        uncovered = wording.NOT_COVERED_IN_A_CONSORTIUM
        return Caveats(trust, wording.IN_A_CONSORTIUM, uncovered, server_is_trusted=False)

    def working_bytes(self, state: TrainingState) -> int:
        """Four bytes a value for the total and for one share, twice, and then eight for the sum."""
        return 16 * state.layout.size

    def open(
        self, state: TrainingState, cohort: Cohort, config: Config, question: Question | None = None
    ) -> "_Collection":
        """A silo answers only one request for each number, so a request stands once it is made."""
        call, slot = (
            requests.call_for(self.roll.consortium, state, question),
            "question" if question else "request",
        )
        number, sent = question.number if question else call.server_round, state.notes.get(slot)
        if not (sent and sent["number"] == number):
            members = sorted(
                (self.roll.members[node] for node in cohort.node_ids), key=lambda m: m.name
            )
            names, nonces = (
                tuple(getattr(m, field) for m in members) for field in ("name", "nonce")
            )
            call = replace(call, roster=names, nonces=nonces)
            sent = {
                "number": number,
                "roster": names,
                "config": requests.stored({**config, **call.entries()}),
            }
            state.notes = {**state.notes, slot: sent}
        roster = set(sent["roster"])
        nodes = [node for node, member in self.roll.members.items() if member.name in roster]
        return _Collection(
            self, state, call, roster, requests.restored(sent["config"]), nodes, question
        )


@dataclass(frozen=True, repr=False)
class _Collection:
    collector: Shares
    state: TrainingState
    call: calls.Call
    roster: set[str]
    config: dict[str, Any]
    node_ids: list[int]
    question: Question | None

    def collect(self, replies: Iterable[tuple[int | str, RecordDict]], tally: Tally) -> Sums:
        state, call, owing = self.state, self.call, set(self.roster)
        vector = self.question.vector if self.question else state.vector
        size = vector.size + (0 if self.question else state.layout.size)
        terms = Terms(state.plan, self.collector.roll.consortium)
        sharing = terms.sharing(call.kind, call.share, size, len(self.roster))
        total = sharing.zeros()
        for node, content in replies:
            try:
                name, share = calls.read_share(content, total)
                if name not in owing:
                    raise protocol.UnusableSumError("a repeat, or not on the roster")
            except protocol.UnusableSumError as error:
                tally.reject(node, str(error))
                continue
            owing.remove(name)
            total += share
            tally.usable += 1
            if protocol.marked(content, "share").get("seeded"):
                tally.not_covered = SEEDED_SILO
            del content, share  # Before the next one arrives.
        if owing:
            return self._give_up(owing, tally)
        if (noisy := sharing.decode(total)) is None:
            raise RuntimeError(
                "The silos' masks did not cancel, so one of them got another request or does not "
                "follow the protocol. Nothing was released. Look for a mod that changes messages."
            )
        updates, parts = np.split(noisy, [size - vector.size])
        if not self.question:
            updates *= -state.clipping_norm / math.sqrt(vector.update_share)
        noise = terms.noise(call.kind, call.share, size) if self.question else 0.0
        excess = len(self.roster) / sharing.honest
        return Sums(updates, parts / vector.scale, noise * math.sqrt(excess), excess)

    def _give_up(self, owing: set[str], tally: Tally) -> Sums:
        """Only a round can be void, and only if enough silos are left for the next."""
        lack = f"{', '.join(sorted(owing))} did not answer. {problems_of(tally.problems)}".strip()
        if self.question or tally.usable < self.collector.roster.fewest:
            raise TooFewNodesError(f"{lack} The request stands, and asking again costs nothing.")
        log.warning("Round %d is void, and moves nothing: %s", self.call.server_round, lack)
        self.collector.roster.voided(self.call.server_round, owing)
        return Sums(np.zeros(0), np.zeros(0), void=True)
