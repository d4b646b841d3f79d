"""Connects a run to Flower's older API."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self, TypeAlias

from flwr.common import (
    EvaluateIns,
    EvaluateRes,
    FitIns,
    Metrics,
    NDArrays,
    Parameters,
    Scalar,
    parameters_to_ndarrays,
)
from flwr.server import ClientManager
from flwr.server.client_proxy import ClientProxy
from flwr.server.strategy import Strategy

from fl_dpftrl.strategies.config import run_config as config
from fl_dpftrl.strategies.message_api import MessageStrategy
from fl_dpftrl.strategies.run.release import Round
from fl_dpftrl.strategies.run.run import Run
from fl_dpftrl.strategies.run.state import TrainingState
from fl_dpftrl.strategies.selection.history import Nodes
from fl_dpftrl.strategies.transport.client_metrics import MetricMeans, evaluators
from fl_dpftrl.strategies.transport.older_types import (
    Instructions,
    identities_of,
    model_of,
    node_id_of,
    parameters_of,
)

Reports: TypeAlias = list[tuple[int, Metrics]]
"""Each client's number of examples and its metrics, without noise."""

ConfigFn: TypeAlias = Callable[[int], dict[str, Scalar]]
EvaluateFn: TypeAlias = Callable[[int, NDArrays, Metrics], tuple[float, Metrics] | None]

_SHARED = "state_dir plan next_round arrays privacy_spent statement summary __getstate__"


class OlderStrategy(Strategy):
    """Its subclasses make the run, and say how a round's results arrive."""

    def __init__(self, run: Run, given: Mapping[str, Any]) -> None:
        self._run, initial_parameters = run, given["initial_parameters"]
        if run.plan.holdout:
            raise ValueError("A plan with a holdout needs DPFTRL, since only that has score.")
        if not isinstance(initial_parameters, Parameters):
            raise ValueError(
                "initial_parameters must be Parameters from ndarrays_to_parameters, and is a "
                f"{type(initial_parameters).__name__}. Without them Flower would ask a client for "
                "its model, and release that without noise."
            )
        if given["fit_metrics_aggregation_fn"] and not self._run.settings.release_client_metrics:
            raise ValueError(
                "fit_metrics_aggregation_fn sees clients' metrics without noise. Opt in with "
                "release_client_metrics=True, or use private_metrics."
            )
        if given["evaluate_metrics_aggregation_fn"] and not self._run.settings.fraction_evaluate:
            raise ValueError(
                "evaluate_metrics_aggregation_fn sees clients' metrics without noise. Opt in with "
                "a fraction_evaluate above 0, or use evaluate_fn."
            )
        self._initial_model = model_of(initial_parameters)
        self._evaluate_fn: EvaluateFn = _function("evaluate_fn", given, lambda *_: None)
        self._fit_config = _function("on_fit_config_fn", given, lambda _: {})
        self._evaluate_config = _function("on_evaluate_config_fn", given, lambda _: {})
        self._fit_metrics = _function("fit_metrics_aggregation_fn", given, _weighted_means)
        self._evaluate_metrics = _function(
            "evaluate_metrics_aggregation_fn", given, _weighted_means
        )
        self._asked: set[int] = set()
        self._resumed_after = 0

    @classmethod
    def from_run_config(cls, run_config: Mapping[str, object], **overrides: Any) -> Self:
        strategy, rehearse = config.build(cls, run_config, overrides)
        if rehearse:
            raise ValueError(f"{cls.__name__} cannot rehearse. Remove the key 'dpftrl.rehearse'.")
        return strategy

    # These only ask the run, so they are the same under either API.
    state_dir, plan, next_round, arrays, privacy_spent, statement, summary, __getstate__ = (
        vars(MessageStrategy)[name] for name in _SHARED.split()
    )

    def initialize_parameters(self, client_manager: ClientManager) -> Parameters:
        """The model to go on from: the last released one, or else `initial_parameters`."""
        state = self._run.begin(self._initial_model)
        if state.round == state.plan.rounds:
            self._run.order.detach()
        self._resumed_after = state.round
        self.summary()
        return parameters_of(state.model)

    def configure_evaluate(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, EvaluateIns]]:
        """No instructions, unless `fraction_evaluate` opts in."""
        if not self._run.settings.fraction_evaluate or server_round <= self._resumed_after:
            return []
        proxies = _proxies(client_manager)
        instruction = EvaluateIns(parameters, self._evaluate_config(server_round))
        chosen = evaluators(self._run.settings, server_round, proxies)
        return [(proxies[node_id], instruction) for node_id in chosen]

    def aggregate_evaluate(
        self,
        server_round: int,
        results: list[tuple[ClientProxy, EvaluateRes]],
        failures: list[tuple[ClientProxy, EvaluateRes] | BaseException],
    ) -> tuple[float | None, Metrics]:
        if not (results and self._run.settings.fraction_evaluate):
            return None, {}
        losses = _weighted_means((r.num_examples, {"loss": r.loss}) for _, r in results)
        metrics = self._evaluate_metrics([(r.num_examples, r.metrics) for _, r in results])
        return losses.get("loss"), metrics

    def evaluate(self, server_round: int, parameters: Parameters) -> tuple[float, Metrics] | None:
        """Call `evaluate_fn`, except for rounds whose model a resumed run no longer has."""
        if server_round < self._resumed_after:
            return None
        return self._evaluate_fn(server_round, parameters_to_ndarrays(parameters), {})

    def _open(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> tuple[Round, Instructions]:
        proxies: dict[int, ClientProxy] = {}

        def connected(_: TrainingState) -> Nodes:
            nonlocal proxies
            proxies = _proxies(client_manager)
            return identities_of(proxies)

        try:
            config = self._fit_config(server_round)
            opened = self._run.open(server_round, model_of(parameters), config, connected)
        except BaseException:
            self._run.order.detach()  # This ends Flower's loop, which gives no other notice.
            raise
        self._asked = set(opened.cohort.node_ids)
        instruction = FitIns(parameters_of(opened.state.model), dict(opened.collection.config))
        return opened, [(proxies[node_id], instruction) for node_id in opened.cohort.node_ids]

    def _published(self, state: TrainingState, reports: Reports) -> tuple[Parameters, Metrics]:
        """What Flower's server may have of a released round: it puts the metrics in `History`."""
        opted_in = self._run.settings.release_client_metrics and reports
        uncovered = self._fit_metrics(reports) if opted_in else {}
        covered = state.metrics.get(state.round, {})
        return parameters_of(state.model), {**uncovered, **covered}


def _proxies(client_manager: ClientManager) -> dict[int, ClientProxy]:
    # A copy first: another thread of Flower's changes this dictionary.
    return {node_id_of(proxy): proxy for proxy in client_manager.all().copy().values()}


def _weighted_means(reports: Iterable[tuple[int, Metrics]]) -> dict[str, float]:
    means = MetricMeans()
    for num_examples, metrics in reports:
        means.add({**metrics, "num-examples": num_examples})
    return means.means()


def _function(
    name: str, given: Mapping[str, Any], default: Callable[..., Any]
) -> Callable[..., Any]:
    value: object = given[name]
    if value is None:
        return default
    if not callable(value):
        raise ValueError(f"{name} must be a function or None, and is {value!r:.80}.")
    return value
