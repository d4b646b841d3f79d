"""Connects a run to Flower's message API."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self

from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, MetricRecord, RecordDict
from flwr.serverapp import Grid, PrivacySpent
from flwr.serverapp.strategy import Result, Strategy

from fl_dpftrl import checks
from fl_dpftrl.plans.plan import Plan
from fl_dpftrl.strategies.config import run_config as config
from fl_dpftrl.strategies.rehearsal import procedure
from fl_dpftrl.strategies.rehearsal.report import Rehearsal
from fl_dpftrl.strategies.run.collector import Tally
from fl_dpftrl.strategies.run.operator_log import log
from fl_dpftrl.strategies.run.run import Run
from fl_dpftrl.strategies.run.state import TrainingState
from fl_dpftrl.strategies.transport.client_metrics import MetricMeans, evaluators
from fl_dpftrl.strategies.transport.ending import end_the_app
from fl_dpftrl.strategies.transport.exchange import exchange
from fl_dpftrl.strategies.transport.messages import Batch, connected_nodes, metrics_of


class MessageStrategy(Strategy):
    """Its subclasses only make the run."""

    def __init__(
        self,
        run: Run,
        inspector: Callable[[TrainingState], procedure.Inspector],
        records: tuple[str, str],
    ) -> None:
        self._run, self._inspector, self._only_rehearse = run, inspector, False
        self.arrayrecord_key, self.configrecord_key = records
        self._training: Batch | None = None
        self._evaluation: Batch | None = None
        self._on_tally: Callable[[Tally], None] | None = None  # A study is the operator too.

    @classmethod
    def from_run_config(cls, run_config: Mapping[str, object], **overrides: Any) -> Self:
        """Build the plan and the strategy from `context.run_config`, leaving other keys alone.

        `overrides` are further arguments of the strategy, and win over the run config.
        """
        strategy, rehearse = config.build(cls, run_config, overrides)
        strategy._only_rehearse = rehearse
        return strategy

    @property
    def state_dir(self) -> Path | None:
        """The state folder, as an absolute path."""
        return self._run.store.path

    @property
    def plan(self) -> Plan:
        """The plan in use: the stored one, in a run that has resumed."""
        return self._run.order.released.plan

    @property
    def next_round(self) -> int:
        """The round that runs next, counted from 1."""
        return self._run.order.released.rounds + 1

    @property
    def arrays(self) -> ArrayRecord | None:
        """The model after the last released round, or None before the run has been given one."""
        model = self._run.order.released_model
        return None if model is None else ArrayRecord(model)

    def privacy_spent(self) -> PrivacySpent:
        """ε and δ of the rounds released so far."""
        released = self._run.order.released
        plan, rounds = released.plan, released.rounds
        accountant = "pld" if plan.rule.secret else "gaussian-dp"
        return PrivacySpent(plan.epsilon_after(rounds), plan.delta, rounds, accountant)

    def statement(self) -> dict[str, Any]:
        """The plan's privacy statement as JSON, with what this strategy's arguments add to it."""
        return self._run.statement()

    def __getstate__(self) -> dict[str, Any]:
        self._run.order.refuse_a_copy()
        return vars(self)

    def summary(self) -> None:
        """Log the privacy statement."""
        self._run.log.statement(self.statement())

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        """Open `next_round`, and return the messages for its cohort."""
        self._training = None
        self._stop_at_a_rehearsal(grid, arrays, 600, config)
        opened = self._run.open(server_round, arrays, lambda: connected_nodes(grid))
        content = self._content(opened.state.model, {**config, **opened.collection.config})
        self._training = Batch(server_round, content, opened.cohort.node_ids, MessageType.TRAIN)
        return list(self._training.messages)

    def send_and_receive(
        self, grid: Grid, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterator[Message]:
        """Use this in your own loop, in place of the grid's method of this name.

        Each reply then counts or not on its own timing. Pass the result straight to
        `aggregate_train`, which reads the replies one at a time.
        """
        return exchange(grid, messages, timeout, secret_cohort=self._run.selection.secret)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord, MetricRecord | None]:
        """Fold in the replies as they come, and release the round, whoever answered."""
        if self._training is None:
            raise RuntimeError(f"Round {server_round} is not open. Configure it first.")
        uncovered, tally = MetricMeans(), Tally()
        if self._on_tally:
            self._on_tally(tally)
        if self._run.settings.release_client_metrics:
            tally.on_usable = lambda _, metrics: uncovered.add(metrics)
        state = self._run.finish(server_round, self._training.first_replies(replies), tally)
        self._training = None
        return ArrayRecord(state.model), _record(
            uncovered.means() | state.metrics.get(server_round, {})
        )

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        """No messages, unless `fraction_evaluate` opts in."""
        if not self._run.settings.fraction_evaluate:
            return []
        chosen = evaluators(self._run.settings, server_round, grid.get_node_ids())
        content = self._content(arrays, {**config, "server-round": server_round})
        self._evaluation = Batch(server_round, content, chosen, MessageType.EVALUATE)
        return list(self._evaluation.messages)

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        batch, self._evaluation = self._evaluation, None
        uncovered = MetricMeans()
        for _, content in batch.first_replies(replies) if batch else ():
            if not isinstance(content, str):
                uncovered.add(metrics_of(content))
        return _record(uncovered.means())

    def start(
        self,
        grid: Grid,
        initial_arrays: ArrayRecord,
        num_rounds: int | None = None,
        timeout: float = 3600,
        train_config: ConfigRecord | None = None,
        evaluate_config: ConfigRecord | None = None,
        evaluate_fn: Callable[[int, ArrayRecord], MetricRecord | None] | None = None,
    ) -> Result:
        """Run from `next_round` to round `num_rounds`, which defaults to the plan's last.

        The arguments are those of Flower's `Strategy.start`. A run that has released a round goes
        on with its own model, not with `initial_arrays`.
        """
        last = self._run.plan.rounds
        if num_rounds is not None:
            last = checks.whole("num_rounds", num_rounds, at_least=0, at_most=last)
        _check_start("initial_arrays", initial_arrays, timeout)
        self._stop_at_a_rehearsal(grid, initial_arrays, timeout, train_config)
        train_config = train_config or ConfigRecord()
        evaluate_config = evaluate_config or ConfigRecord()

        state = self._run.begin(initial_arrays)
        try:
            self.summary()
            log.info("%d of %d rounds are done.", state.round, state.plan.rounds)
            if last < state.plan.rounds:
                log.warning(
                    "num_rounds=%d stops short of the plan's %d rounds, for which the noise is "
                    "made. Leave it out to run them all.",
                    *(last, state.plan.rounds),
                )
            result = Result(arrays=ArrayRecord(state.model))
            result.train_metrics_clientapp = {
                t: MetricRecord({**m}) for t, m in state.metrics.items()
            }

            def evaluate_centrally(t: int) -> None:
                if evaluate_fn and (metrics := evaluate_fn(t, result.arrays.copy())) is not None:
                    result.evaluate_metrics_serverapp[t] = metrics
                    log.info("Central evaluation after round %d: %s", t, metrics)

            evaluate_centrally(state.round)
            for t in range(state.round + 1, last + 1):
                sent = self.configure_train(t, result.arrays, train_config, grid)
                replies = self.send_and_receive(grid, sent, timeout=timeout)
                result.arrays, metrics = self.aggregate_train(t, replies)
                if metrics is not None:
                    result.train_metrics_clientapp[t] = metrics
                sent = self.configure_evaluate(t, result.arrays, evaluate_config, grid)
                if metrics := self.aggregate_evaluate(t, exchange(grid, sent, timeout)):
                    result.evaluate_metrics_clientapp[t] = metrics
                evaluate_centrally(t)
            return result
        finally:
            self._run.log.ended()
            self._run.order.detach()

    def rehearse(
        self,
        grid: Grid,
        arrays: ArrayRecord,
        *,
        nodes: int | None = None,
        timeout: float | None = 600,
        train_config: ConfigRecord | None = None,
    ) -> Rehearsal:
        """Have a few nodes train `arrays` once, and report what the run would meet.

        Nothing is released, spent or stored. Print the report, and check its `ok`. It has no
        noise, so it is for the operator alone. `nodes` defaults to 5, and to all silos.
        """
        _check_start("arrays", arrays, timeout)
        state = TrainingState.initial(self._run.plan, self._run.settings, arrays)
        inspector = self._inspector(state)
        content = self._content(state.model, {**(train_config or {}), **inspector.config})
        count = inspector.nodes if nodes is None else checks.whole("nodes", nodes)
        return procedure.rehearse(grid, content, inspector, state, self._run, count, timeout)

    def _stop_at_a_rehearsal(
        self, grid: Grid, arrays: ArrayRecord, timeout: float, config: ConfigRecord | None
    ) -> None:
        """With `dpftrl.rehearse`, this never returns: the app would save what it got back."""
        if self._only_rehearse:
            report = self.rehearse(grid, arrays, timeout=timeout, train_config=config)
            if not report.ok:
                raise RuntimeError(str(report))
            log.info("%s\nThe app ends here. Set dpftrl.rehearse to false to train.", report)
            end_the_app()

    def _content(self, arrays: Mapping[str, Any], config: dict[str, Any]) -> RecordDict:
        content = RecordDict({self.arrayrecord_key: ArrayRecord({**arrays})})
        content[self.configrecord_key] = ConfigRecord(config)
        return content


def _check_start(name: str, arrays: object, timeout: float | None) -> None:
    if timeout is not None and timeout != math.inf:
        checks.real("timeout", timeout, at_least=0)
    if not isinstance(arrays, ArrayRecord):
        raise ValueError(f"{name} must be an ArrayRecord, not {type(arrays)}.")


def _record(metrics: dict[str, float]) -> MetricRecord | None:
    return MetricRecord({**metrics}) if metrics else None
