"""DP-FTRL as a strategy of Flower's message API."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, cast

from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy

from fl_dpftrl import checks
from fl_dpftrl.strategies.private_strategy import PrivateStrategy
from fl_dpftrl.strategies.rehearsal import procedure
from fl_dpftrl.strategies.rehearsal.ending import end_the_app
from fl_dpftrl.strategies.rehearsal.report import Rehearsal
from fl_dpftrl.strategies.rehearsal.updates import UpdateInspector
from fl_dpftrl.strategies.replies.client_metrics import MetricMeans
from fl_dpftrl.strategies.replies.exchange import exchange
from fl_dpftrl.strategies.replies.layout import UnusableReplyError
from fl_dpftrl.strategies.replies.messages import (
    Batch,
    arrays_of,
    connected_nodes,
    metrics_of,
)
from fl_dpftrl.strategies.rounds.operator_log import log
from fl_dpftrl.strategies.rounds.round import Round
from fl_dpftrl.strategies.rounds.summation import Reply, ServerClipping
from fl_dpftrl.strategies.rounds.training_state import TrainingState


class DPFTRL(PrivateStrategy, Strategy):
    """Federated averaging with node-level differential privacy, under a plan's correlated noise.

    Parameters
    ----------
    plan
        From `make_plan`. It sets the rounds, the noise and how often a node may take part.
    clipping_norm
        The largest norm of one node's whole update, or an `AdaptiveClipping`.
    num_sampled_clients
        The cohort of each round, and the divisor of its sum however many nodes answer. A sampled
        plan has its own.
    server_learning_rate
        A number, one for each round, or a function of the round, counted from 1. It defaults to
        1.0 for SGD, and to Flower's `eta` for the other optimisers.
    server_momentum
        As in FedAvgM: v ← βv + mean update, then w ← w + learning rate · v.
    server_optimizer, beta_1, beta_2, tau
        "sgd", "adam", "yogi" or "adagrad", with the arguments of Flower's FedOpt strategies.
    cohort_timeout
        Seconds to wait for `min_cohort` nodes before a round. None waits for ever.
    full_cohort_timeout
        Seconds of that time to go on waiting for a full cohort, once `min_cohort` are there.
    min_available_nodes
        Nodes that must be connected before round 1. It defaults to cohort × separation.
    min_cohort
        The smallest cohort that a round may be sent to. It defaults to half the cohort, and 0
        lets an empty round pass.
    min_usable_replies
        With fewer usable replies, the round is not released and a RuntimeError gives the reasons.
    frozen_keys
        Arrays that keep the server's value, with no noise and no share of the norm. Each entry is
        a key, or a pattern such as "base.*".
    nonnegative_keys
        Arrays that are kept above zero. It takes patterns too, and defaults to running variances.
    private_metrics, private_metrics_share
        Clients' metrics to release with noise, each with its range, and their share of ρ.
    fraction_evaluate, release_client_metrics
        Opt in to clients' numbers without noise. The guarantee does not cover them.
    arrayrecord_key, configrecord_key
        The names of the records in the messages that are sent.
    state_dir
        A folder where each round is committed before it is released, to resume from.
    allow_new_nodes
        Resume although most of the run's earlier nodes are away and others are connected. Only
        you can know that those are not the same nodes under new ids.
    seed
        For experiments only: whoever knows it can remove the noise.

    Examples
    --------
    >>> from fl_dpftrl import make_plan
    >>> plan = make_plan(rounds=100, min_separation=20, epsilon=2.0, delta=1e-5)
    >>> strategy = DPFTRL(
    ...     plan, clipping_norm=0.05, num_sampled_clients=100,
    ...     server_learning_rate=2.0, server_momentum=0.9,
    ... )
    >>> strategy.privacy_spent().epsilon
    0.0
    """

    _training: Batch | None = None
    _evaluation: Batch | None = None

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        """Open `next_round`, and return the messages for its cohort."""
        self._training = None
        self._stop_at_a_rehearsal(grid, arrays, 600, config)
        opened = self._open_round(server_round, arrays, lambda: connected_nodes(grid))
        ours = self._terms(opened)
        content = self._content(ArrayRecord(opened.state.model), ConfigRecord({**config, **ours}))
        self._training = Batch(server_round, content, opened.node_ids, MessageType.TRAIN)
        return list(self._training.messages)

    def send_and_receive(
        self, grid: Grid, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterator[Message]:
        """Use this in your own loop, in place of the grid's method of this name.

        Each reply then counts or not on its own timing. Pass the result straight to
        `aggregate_train`, which reads the replies one at a time.
        """
        secret = self._plan.rule.secret and self._plan.unit == "node"
        return exchange(grid, messages, timeout, secret_cohort=secret)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord, MetricRecord | None]:
        """Fold in the replies as they come, and release the round, whoever answered."""
        taken = self._ledger.take(server_round)
        batch, self._training = self._training, None
        if batch is None:
            raise RuntimeError(f"Round {server_round} is not open: configure_train failed.")
        uncovered = self._add(taken, batch.first_replies(replies, taken.summation.tally.reject))
        state = self._release(taken)
        means = uncovered | state.metrics.get(server_round, {})
        return ArrayRecord(state.model), _record(means)

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        """No messages, unless `fraction_evaluate` opts in."""
        if not self._settings.fraction_evaluate:
            return []
        chosen = self._evaluators(server_round, grid.get_node_ids())
        content = self._content(arrays, ConfigRecord({**config, "server-round": server_round}))
        self._evaluation = Batch(server_round, content, chosen, MessageType.EVALUATE)
        return list(self._evaluation.messages)

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        batch, self._evaluation = self._evaluation, None
        uncovered = MetricMeans()
        for reply in replies:
            if batch and batch.claim(reply.metadata) and reply.has_content():
                uncovered.add(metrics_of(reply))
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
        last = self._plan.rounds
        if num_rounds is not None:
            last = checks.whole("num_rounds", num_rounds, at_least=0, at_most=last)
        _check_start("initial_arrays", initial_arrays, timeout)
        self._stop_at_a_rehearsal(grid, initial_arrays, timeout, train_config)
        train_config = train_config or ConfigRecord()
        evaluate_config = evaluate_config or ConfigRecord()

        state, self._resuming = self._ledger.begin(initial_arrays), True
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
            self._log.ended()
            self._ledger.detach()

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
        settings, silos = self._settings, self._UNIT == "record"
        if nodes is None:
            nodes = max(settings.quorum.wanted, len(list(grid.get_node_ids()))) if silos else 5
        state = TrainingState.initial(self._plan, settings, arrays)
        ours, inspector = self._rehearsal(state)
        config = ConfigRecord({**(train_config or {}), **ours})
        content = self._content(ArrayRecord(state.model), config)
        count = checks.whole("nodes", nodes)
        return procedure.rehearse(grid, content, inspector, state, settings, count, timeout)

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

    def _rehearsal(self, state: TrainingState) -> tuple[dict[str, Any], procedure.Inspector]:
        """Our entries in a rehearsal's config, and what reads its replies."""
        ours = {"server-round": 1, "clipping_norm": state.clipping_norm}
        return ours, UpdateInspector(state, self._settings)

    def _terms(self, opened: Round) -> dict[str, Any]:
        """Our entries in the train config. Flower's clipping mods read `clipping_norm`."""
        return {"server-round": opened.number, "clipping_norm": opened.clipping_norm}

    def _add(self, taken: Round, replies: Iterable[Message]) -> dict[str, float]:
        """Fill the round's sum. Returns the clients' metrics, if the user has opted in to them."""
        summation, uncovered = cast(ServerClipping, taken.summation), MetricMeans()
        opted_in = self._settings.release_client_metrics
        needs_metrics = opted_in or self._settings.extras.shares.size

        def opened(replies: Iterable[Message]) -> Iterator[Reply]:
            for reply in replies:
                node_id = reply.metadata.src_node_id
                try:
                    yield node_id, arrays_of(reply), metrics_of(reply) if needs_metrics else {}
                except UnusableReplyError as error:
                    summation.tally.reject(node_id, str(error))

        summation.add(opened(replies), lambda _, own: uncovered.add(own) if opted_in else None)
        return uncovered.means()

    def _content(self, arrays: ArrayRecord, config: ConfigRecord) -> RecordDict:
        return RecordDict({self.arrayrecord_key: arrays, self.configrecord_key: config})


def _check_start(name: str, arrays: object, timeout: float | None) -> None:
    if timeout is not None and timeout != math.inf:
        checks.real("timeout", timeout, at_least=0)
    if not isinstance(arrays, ArrayRecord):
        raise ValueError(f"{name} must be an ArrayRecord, not {type(arrays)}.")


def _record(metrics: dict[str, float]) -> MetricRecord | None:
    return MetricRecord({**metrics}) if metrics else None
