"""A round from start to end, in every strategy: select, collect, release, commit."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from flwr.app import Array, RecordDict

from fl_dpftrl.plans.plan import Plan
from fl_dpftrl.strategies.run import caveats
from fl_dpftrl.strategies.run.collector import Collector, Reply, Tally
from fl_dpftrl.strategies.run.footprint import footprint
from fl_dpftrl.strategies.run.operator_log import NOT_COVERED, OperatorLog, log, problems_of
from fl_dpftrl.strategies.run.order import RoundOrder
from fl_dpftrl.strategies.run.release import Round
from fl_dpftrl.strategies.run.settings import Settings
from fl_dpftrl.strategies.run.state import TrainingState
from fl_dpftrl.strategies.run.store import Store
from fl_dpftrl.strategies.selection.contract import Pool, Selection
from fl_dpftrl.strategies.selection.history import Nodes


class Run:
    """A strategy holds one, and adds how its messages travel. Construction touches no file."""

    def __init__(
        self,
        plan: Plan,
        settings: Settings,
        selection: Selection,
        collector: Collector,
        store: Store,
    ) -> None:
        self.plan, self.settings, self.selection = plan, settings, selection
        self.collector, self.store = collector, store
        self._statement_of = partial(caveats.statement_of, settings, collector.caveats, selection)
        self.order = RoundOrder(plan, settings, store, self._statement_of)
        self.log, self._resuming = OperatorLog(settings, selection), True

    def begin(self, initial: Mapping[str, Array]) -> TrainingState:
        self._resuming = True
        return self.order.attach(initial, initial=True)

    def open(
        self, server_round: int, model: Mapping[str, Array], connected: Callable[[], Nodes]
    ) -> Round:
        """Wait for nodes, choose the cohort, and make its request."""

        def prepare(state: TrainingState) -> Round:
            try:
                pool = self.settings.patience.wait(lambda: self._look(state, connected()), report)
            finally:
                self.store.waiting(None)
            self._resuming &= bool(state.round) and state.history.knows_all(pool.nodes)
            if self.settings.min_usable_replies:
                self.order.remember("not_covered", caveats.STOPS_FOR_REPLIES)
            cohort = self.selection.choose(pool, state.history, state.cohort, state.cohort_key)
            if (first := self.log.is_new) or self.store.path:
                needs = footprint(state, self.collector.working_bytes(state), cohort.counted)
                if first:
                    self.log.first_round(state, needs.describe(bool(self.store.path)))
                self.store.check_room(server_round, needs, whole_run=first)
            return Round(state, self.settings, cohort, self.collector.open(state, cohort))

        def report(awaited: str) -> None:
            log.warning("Waiting for nodes. %s", awaited)
            self.store.waiting(awaited)

        return self.order.open(server_round, model, prepare)

    def finish(self, server_round: int, replies: Iterable[Reply], tally: Tally) -> TrainingState:
        """Sum the replies as they come, and release the open round, whoever answered."""
        taken = self.order.take(server_round)
        updates, parts = taken.collection.collect(_with_content(replies, tally), tally)
        if tally.not_covered:
            self.order.remember("not_covered", tally.not_covered)
        self._stop_for_too_few(taken, tally)
        with self.order.committing(taken):
            taken.step(updates)
            del updates  # The new model can then have the sum's memory.
            taken.finish(parts)
        self.log.released(taken, tally)
        return taken.state

    def statement(self) -> dict[str, Any]:
        released = self.order.released
        return caveats.with_remarks(self._statement_of(released.plan), released.remarks)

    def _look(self, state: TrainingState, nodes: Nodes) -> Pool:
        """A resumed run also objects to strangers, unless any node may train in every round."""
        history, plan = state.history, state.plan
        pool = self.selection.look(state.round + 1, nodes, history, state.cohort)
        if not self._resuming or plan.max_participations == plan.rounds or history.knows_all(nodes):
            return pool
        if (share := history.share_among(nodes)) > 0.5:
            return pool
        if self.settings.allow_new_nodes:
            self.order.remember("assumptions", caveats.NEW_NODES)
            return pool
        return replace(pool, objection=caveats.STRANGERS.format(share))

    def _stop_for_too_few(self, taken: Round, tally: Tally) -> None:
        if tally.usable < (fewest := self.settings.min_usable_replies):
            self.order.detach()
            raise RuntimeError(
                f"{NOT_COVERED} Round {taken.number} was sent to {len(taken.cohort.node_ids):,} "
                f"nodes, and has {tally.usable:,} usable replies where min_usable_replies="
                f"{fewest:,}. It was not released, and its budget is not spent. "
                + (problems_of(tally.problems) or "No other reply came in time.")
            )


def _with_content(replies: Iterable[Reply], tally: Tally) -> Iterator[tuple[int | str, RecordDict]]:
    for node, content in replies:
        if isinstance(content, str):
            tally.reject(node, content)
        else:
            yield node, content
