"""A round from start to end, in every strategy: open it, fill its sum, release it."""

from collections.abc import Mapping
from pathlib import Path

from flwr.app import Array

from fl_dpftrl.plans.plan import Plan
from fl_dpftrl.strategies.config import caveats
from fl_dpftrl.strategies.config.settings import Settings
from fl_dpftrl.strategies.rounds.ledger import Ledger
from fl_dpftrl.strategies.rounds.operator_log import NOT_COVERED, OperatorLog, log, problems_of
from fl_dpftrl.strategies.rounds.quorum import Connected
from fl_dpftrl.strategies.rounds.roster import Cohort, Nodes
from fl_dpftrl.strategies.rounds.round import Round
from fl_dpftrl.strategies.rounds.summation import ServerClipping, Summation
from fl_dpftrl.strategies.rounds.training_state import TrainingState

_STRANGERS = (
    "Only {:.0%} of the nodes that this run remembers are connected, beside nodes that it does not "
    "know. If those are the same nodes under new ids, they would escape the participation rule, "
    "and ε would not hold. That is so in every new Flower simulation, and after a restart without "
    "SuperNode authentication. Reconnect the earlier nodes with their keys. Or export the model, "
    "train on with a second plan in another state_dir, and add the two up with total_epsilon. If "
    "the new nodes really hold other people's data, pass allow_new_nodes=True."
)


class RoundSteps:
    """A strategy adds how its messages travel, and may give another `_summation`."""

    def __init__(self, plan: Plan, settings: Settings, folder: Path | None) -> None:
        self._settings, self._ledger = settings, Ledger(plan, settings, folder)
        self._log, self._resuming = OperatorLog(settings), True

    def _open_round(
        self, server_round: int, model: Mapping[str, Array], connected: Connected
    ) -> Round:
        """Wait for nodes, choose the cohort, and start its sum."""

        def prepare(state: TrainingState) -> Round:
            settings, roster = self._settings, state.roster

            def strangers(nodes: Nodes) -> str | None:
                free = state.plan.max_participations == state.plan.rounds
                if free or not self._resuming or (share := roster.known_share(nodes)) > 0.5:
                    return None
                if settings.allow_new_nodes:
                    self._ledger.remember("assumptions", caveats.NEW_NODES)
                    return None
                return _STRANGERS.format(share)

            try:
                pool = settings.quorum.wait(
                    server_round, connected, roster.pool, self._waiting, strangers
                )
            finally:
                self._ledger.waiting(None)
            if settings.min_usable_replies:
                self._ledger.remember("not_covered", caveats.STOPS_FOR_REPLIES)
            self._resuming &= roster.knows_all(pool.nodes) and bool(state.round)
            cohort = roster.choose(pool, state.cohort_key, settings.cohort, settings.seed)
            return Round(state, settings, cohort, self._summation(state, cohort))

        opened = self._ledger.open(server_round, model, prepare)
        self._log.opened(opened)
        return opened

    def _summation(self, state: TrainingState, cohort: Cohort) -> Summation:
        extras, sent = self._settings.extras, state.sent_weights()
        return ServerClipping(state.layout, sent, state.clipping_norm, extras, cohort.most)

    def _release(self, taken: Round) -> TrainingState:
        """Commit and release a round from `Ledger.take`, unless the user has asked to stop."""
        tally, fewest = taken.summation.tally, self._settings.min_usable_replies
        if tally.usable < fewest:
            self._ledger.detach()
            raise RuntimeError(
                f"{NOT_COVERED} Round {taken.number} was sent to {len(taken.node_ids):,} nodes, "
                f"and has {tally.usable:,} usable replies where min_usable_replies={fewest:,}. It "
                "was not released, and its budget is not spent. "
                + (problems_of(tally) or "No other reply came in time.")
            )
        state = self._ledger.release(taken)
        self._log.released(taken)
        return state

    def _waiting(self, lack: str) -> None:
        log.warning("Waiting for nodes. %s", lack)
        self._ledger.waiting(lack)
