"""Connects a run to Flower's message API."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Self, TypeVar

from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, MetricRecord, RecordDict
from flwr.serverapp import Grid, PrivacySpent
from flwr.serverapp.strategy import Result, Strategy

from fl_dpftrl import checks
from fl_dpftrl.parts.vector import Vector
from fl_dpftrl.plans.plan import Plan
from fl_dpftrl.strategies.config import run_config as config
from fl_dpftrl.strategies.config.arguments import USE_SCORE
from fl_dpftrl.strategies.rehearsal import procedure
from fl_dpftrl.strategies.rehearsal.report import Rehearsal
from fl_dpftrl.strategies.run.collector import Collection, Config, Question, Reply, Tally
from fl_dpftrl.strategies.run.operator_log import log
from fl_dpftrl.strategies.run.questions import Call, Query
from fl_dpftrl.strategies.run.run import Run
from fl_dpftrl.strategies.run.state import TrainingState, config_for
from fl_dpftrl.strategies.selection.history import Nodes
from fl_dpftrl.strategies.transport.client_metrics import MetricMeans, evaluators
from fl_dpftrl.strategies.transport.courier import Courier, DirectCourier
from fl_dpftrl.strategies.transport.ending import end_the_app
from fl_dpftrl.strategies.transport.exchange import exchange
from fl_dpftrl.strategies.transport.messages import Batch, Envelope, metrics_of

T = TypeVar("T")
_TIMEOUT = 3600.0


class MessageStrategy(Strategy):
    """Its subclasses only make the run."""

    def __init__(
        self,
        run: Run,
        inspector: Callable[[TrainingState], procedure.Inspector],
        records: tuple[str, str],
        courier: Courier | None = None,
    ) -> None:
        self._run, self._inspector, self._only_rehearse = run, inspector, False
        self.arrayrecord_key, self.configrecord_key = records
        self._courier = courier or DirectCourier(run.selection.secret)
        self._timeout: float | None = _TIMEOUT
        self._stand_in: list[dict[str, Any]] = []
        self._training: tuple[Batch, Grid, Envelope] | None = None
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
        """ε and δ of the rounds and the answers released so far."""
        released = self._run.order.released
        plan, rounds = released.plan, released.rounds
        accountant = "pld" if plan.rule.secret else "gaussian-dp"
        return PrivacySpent(released.epsilon, plan.delta, rounds, accountant)

    def statement(self) -> dict[str, Any]:
        """The plan's privacy statement as JSON, with what this strategy's arguments add to it."""
        return self._run.statement()

    def __getstate__(self) -> dict[str, Any]:
        self._run.order.refuse_a_copy()
        return vars(self)

    def summary(self) -> None:
        """Log the head of the privacy statement."""
        self._run.log.statement(self.statement())

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        """Open `next_round`, and return the messages for its cohort."""
        self._training = None
        self._stop_at_a_rehearsal(grid, arrays, 600, config)

        def connected(state: TrainingState) -> Nodes:
            return self._courier.connected(grid, state, self._envelope(state, config))

        opened = self._run.open(server_round, arrays, config, connected)
        envelope, request = self._envelope(opened.state, config), opened.collection
        batch = replace(envelope, config={}).batch(server_round, request.config, request.node_ids)
        self._training = batch, grid, envelope
        return list(batch.messages)

    def send_and_receive(
        self, grid: Grid, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterator[Message]:
        """Use this in your own loop, in place of the grid's method of this name.

        Each reply then counts or not on its own timing. Pass the result straight to
        `aggregate_train`, which reads the replies one at a time.
        """
        return self._courier.deliver(grid, messages, self._training and self._training[0], timeout)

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
        batch, grid, envelope = self._training
        state = self._run.finish(server_round, batch.first_replies(replies), tally)
        self._training = None
        self._farewell(grid, state, envelope)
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
        timeout: float = _TIMEOUT,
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

        state, self._timeout = self._run.begin(initial_arrays), timeout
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

            self._farewell(grid, state, self._envelope(state, train_config))
            if not (evaluate_fn or state.plan.holdout or self._run.settings.fraction_evaluate):
                log.info(
                    "Nodes' evaluate handlers are not asked, and no score is shown. %s", USE_SCORE
                )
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
        calls = self._run.order.released.notes.get("calls", self._stand_in)
        state.notes = {**state.notes, "calls": calls}
        inspector = self._inspector(state)
        content = self._content(
            state.model, config_for(state, train_config or {}) | inspector.config
        )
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

    def _ask(self, grid: Grid, query: Query[T], timeout: float | None, config: Config | None) -> T:
        """One call of `describe` or `score`."""
        _check_timeout(timeout)
        if self._only_rehearse:
            result = query.unanswered(self._run.plan)
            self._stand_in = [{"kind": query.kind, "result": query.keep(result)}]
            log.warning(
                "This is a rehearsal, so these %s are made up, and cost nothing.", query.kind
            )
            return result
        names = [self.arrayrecord_key, *(f"arrays-{n}" for n in range(1, len(query.models)))]
        models, config = dict(zip(names, query.models, strict=False)), config or {}

        def envelope(state: TrainingState, question: Question | None) -> Envelope:
            return Envelope(
                models, config_for(state, config), timeout, question, self.configrecord_key
            )

        def connected(state: TrainingState, question: Question) -> Nodes:
            return self._courier.connected(grid, state, envelope(state, question))

        def send(question: Question, request: Collection) -> Iterator[Reply]:
            bare = Envelope(models, {}, timeout, question, self.configrecord_key)
            batch = bare.batch(self.next_round - 1, request.config, request.node_ids)
            return batch.first_replies(self._courier.deliver(grid, batch.messages, batch, timeout))

        self._training, call = None, Call(self._run, query, config)
        with self._run.order.between_rounds() as state:
            result = call.make(state, connected, send)
            self._farewell(grid, state, envelope(state, Question(query.kind, 0, 0.0, Vector(()))))
        return result

    def _farewell(self, grid: Grid, state: TrainingState, envelope: Envelope) -> None:
        if told := self._courier.farewell(grid, state, envelope):
            with self._run.order.between_rounds():
                self._run.order.note(told=told)

    def _envelope(self, state: TrainingState, config: Config) -> Envelope:
        model = {self.arrayrecord_key: ArrayRecord({**state.model})}
        return Envelope(
            model, config_for(state, config), self._timeout, None, self.configrecord_key
        )

    def _content(self, arrays: Mapping[str, Any], config: dict[str, Any]) -> RecordDict:
        content = RecordDict({self.arrayrecord_key: ArrayRecord({**arrays})})
        content[self.configrecord_key] = ConfigRecord(config)
        return content


def _check_timeout(timeout: float | None) -> None:
    if timeout is not None and timeout != math.inf:
        checks.real("timeout", timeout, at_least=0)


def _check_start(name: str, arrays: object, timeout: float | None) -> None:
    _check_timeout(timeout)
    if not isinstance(arrays, ArrayRecord):
        raise ValueError(f"{name} must be an ArrayRecord, not {type(arrays)}.")


def _record(metrics: dict[str, float]) -> MetricRecord | None:
    return MetricRecord({**metrics}) if metrics else None
