"""A round from start to end, in every strategy: select, collect, release, commit."""

import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from flwr.app import Array, RecordDict

from fl_dpftrl.plans.plan import Plan
from fl_dpftrl.strategies.run import caveats, safeguards
from fl_dpftrl.strategies.run.collector import Collection, Collector, Config, Reply, Sums, Tally
from fl_dpftrl.strategies.run.footprint import footprint
from fl_dpftrl.strategies.run.operator_log import NOT_COVERED, OperatorLog, log, problems_of
from fl_dpftrl.strategies.run.order import RoundOrder
from fl_dpftrl.strategies.run.release import Round
from fl_dpftrl.strategies.run.settings import Settings
from fl_dpftrl.strategies.run.state import TrainingState, config_for
from fl_dpftrl.strategies.run.store import Store
from fl_dpftrl.strategies.selection.contract import Cohort, Pool, Selection
from fl_dpftrl.strategies.selection.history import Nodes, witnesses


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
        weakref.finalize(self, self.log.dropped)  # Flower gives no notice that a loop has ended.

    def begin(self, initial: Mapping[str, Array]) -> TrainingState:
        self._resuming = True
        return self.order.attach(initial, initial=True)

    def open(
        self,
        server_round: int,
        model: Mapping[str, Array],
        config: Config,
        connected: Callable[[TrainingState], Nodes],
    ) -> Round:
        """Wait for nodes, choose the cohort, and make its request."""

        def prepare(state: TrainingState) -> Round:
            if self.settings.safeguards:
                safeguards.before_a_round(state, self.order)
            cohort = self.select(state, lambda: connected(state))
            if (first := self.log.is_new) or self.store.path:
                needs = footprint(state, self.collector, cohort.counted)
                if first:
                    self.log.first_round(state, needs.describe(bool(self.store.path)))
                self.store.check_room(server_round, needs, whole_run=first)
            notes = state.notes
            collection = self.collector.open(state, cohort, config_for(state, config))
            if state.notes is not notes:  # The request must be stored before it is sent.
                self.order.note()
            return Round(state, self.settings, cohort, collection, self.collector.adds_noise)

        self.log.short = None
        return self.order.open(server_round, model, prepare)

    def select(
        self, state: TrainingState, connected: Callable[[], Nodes], *, question: bool = False
    ) -> Cohort:
        def report(awaited: str) -> None:
            log.warning("Waiting for nodes. %s", awaited)
            self.store.waiting(awaited)

        def look() -> Pool:
            nodes, selection = connected(), self.selection
            judge = selection.look_for_a_question if question else selection.look
            pool = judge(state.round + 1, nodes, state.history, state.cohort)
            strangers = self._strangers(state, nodes)
            return replace(pool, objection=strangers) if strangers else pool

        self._resuming |= question  # It may come long after the last round.
        try:
            pool = self.settings.patience.wait(look, report)
        finally:
            self.store.waiting(None)
        if self.settings.min_usable_replies and self.collector.adds_noise:
            self.order.remember("not_covered", caveats.STOPS_FOR_REPLIES)
        if question:
            scored = witnesses(pool.nodes) if state.plan.unit == "node" else []
            return Cohort(list(pool.nodes.values()), len(pool.nodes), present=scored)
        self._resuming &= bool(state.round) and state.history.knows_all(pool.nodes)
        return self.selection.choose(pool, state.history, state.cohort, state.cohort_key)

    def sum_of(self, collection: Collection, replies: Iterable[Reply], tally: Tally) -> Sums:
        sums = collection.collect(_with_content(replies, tally), tally)
        if tally.not_covered:
            self.order.remember("not_covered", tally.not_covered)
        if (
            tally.usable < (fewest := self.settings.min_usable_replies)
            and self.collector.adds_noise
        ):
            raise RuntimeError(
                f"{NOT_COVERED} The request was sent to {len(collection.node_ids):,} nodes, and "
                f"has {tally.usable:,} usable replies where min_usable_replies={fewest:,}. It was "
                "not released, and its budget is not spent. "
                + (problems_of(tally.problems) or "No other reply came in time.")
            )
        return sums

    def finish(self, server_round: int, replies: Iterable[Reply], tally: Tally) -> TrainingState:
        """Sum the replies as they come, and release the open round, whoever answered."""
        taken = self.order.take(server_round)
        try:
            updates, parts, _, excess, void = self.sum_of(taken.collection, replies, tally)
        except RuntimeError:
            self.order.detach()
            raise
        with self.order.committing(taken):
            taken.step(None if void else updates)
            del updates  # The new model can then have the sum's memory.
            taken.finish(None if void else parts, max(excess, self.settings.excess))
        self.log.released(taken, tally)
        if self.settings.safeguards and server_round == self.plan.rounds:
            safeguards.check_finite(taken.state)
        return taken.state

    def statement(self) -> dict[str, Any]:
        released = self.order.released
        return caveats.with_remarks(self._statement_of(released), released.remarks)

    def _strangers(self, state: TrainingState, nodes: Nodes) -> str | None:
        """A resumed run objects to them, unless any node may train in every round."""
        history, plan = state.history, state.plan
        free = plan.max_participations == plan.rounds and not plan.holdout
        remembers = history or history.present
        if free or not self._resuming or not remembers or history.knows_all(nodes):
            return None
        if (share := history.share_among(nodes)) > 0.5:
            return None
        if self.settings.allow_new_nodes:
            self.order.remember("assumptions", caveats.NEW_NODES)
            return None
        return caveats.STRANGERS.format(share)


def _with_content(replies: Iterable[Reply], tally: Tally) -> Iterator[tuple[int | str, RecordDict]]:
    for node, content in replies:
        if isinstance(content, str):
            tally.reject(node, content)
        else:
            yield node, content
