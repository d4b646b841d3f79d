"""DP-FTRL as a strategy of Flower's older API, for `NumPyClient` apps."""

import os
from collections.abc import Collection, Iterator, Mapping
from typing import Never

from flwr.common import FitRes, Metrics, MetricsAggregationFn, Parameters
from flwr.server import ClientManager
from flwr.server.client_proxy import ClientProxy

from fl_dpftrl.aggregation.optimizers import LearningRate
from fl_dpftrl.parts.vote import AdaptiveClipping
from fl_dpftrl.plans.plan import Plan
from fl_dpftrl.strategies.collectors.server_clipping import ServerClipping
from fl_dpftrl.strategies.config.arguments import run_of_nodes
from fl_dpftrl.strategies.older_api import ConfigFn, EvaluateFn, OlderStrategy, Reports
from fl_dpftrl.strategies.run import caveats
from fl_dpftrl.strategies.run.collector import Reply, Tally
from fl_dpftrl.strategies.transport.older_types import Instructions, content_of, node_id_of


class LegacyDPFTRL(OlderStrategy):
    """`DPFTRL` as a `flwr.server.strategy.Strategy`.

    Flower's server counts from round 1 in every process. Rounds that are already released send
    nothing, so `ServerConfig.num_rounds` is the round to stop after.

    Parameters
    ----------
    plan
        As in `DPFTRL`, and so are the arguments that are not listed here.
        An array's key is its place in the list, as a string: "0", "1" and so on.
    initial_parameters
        Required. A model that was taken from a client would be released without noise.
    evaluate_fn, on_fit_config_fn, on_evaluate_config_fn
        As in FedAvg.
    fit_metrics_aggregation_fn, evaluate_metrics_aggregation_fn
        As in FedAvg, once `release_client_metrics` or `fraction_evaluate` has opted in. They
        default to means weighted by the number of examples.

    Examples
    --------
    >>> import numpy as np
    >>> from flwr.common import ndarrays_to_parameters
    >>> from fl_dpftrl import make_plan
    >>> plan = make_plan(rounds=100, population=2000, cohort=100, epsilon=2.0, delta=1e-5)
    >>> initial = ndarrays_to_parameters([np.zeros(10)])
    >>> strategy = LegacyDPFTRL(
    ...     plan, initial_parameters=initial, clipping_norm=0.05,
    ...     server_learning_rate=2.0, server_momentum=0.9,
    ... )
    """

    def __init__(
        self,
        plan: Plan,
        *,
        initial_parameters: Parameters | None = None,
        evaluate_fn: EvaluateFn | None = None,
        on_fit_config_fn: ConfigFn | None = None,
        on_evaluate_config_fn: ConfigFn | None = None,
        fit_metrics_aggregation_fn: MetricsAggregationFn | None = None,
        evaluate_metrics_aggregation_fn: MetricsAggregationFn | None = None,
        clipping_norm: float | AdaptiveClipping | None = None,
        num_sampled_clients: int | None = None,
        server_learning_rate: LearningRate | None = None,
        server_momentum: float | None = None,
        server_optimizer: str = "sgd",
        beta_1: float | None = None,
        beta_2: float | None = None,
        tau: float | None = None,
        cohort_timeout: float | None = 60.0,
        full_cohort_timeout: float | None = 10.0,
        min_available_nodes: int | None = None,
        min_cohort: int | None = None,
        min_usable_replies: int = 0,
        frozen_keys: Collection[str] | None = None,
        nonnegative_keys: Collection[str] | None = None,
        private_metrics: Mapping[str, tuple[float, float]] | None = None,
        private_metrics_share: float = 0.05,
        fraction_evaluate: float = 0.0,
        release_client_metrics: bool = False,
        allow_new_nodes: bool = False,
        arrayrecord_key: str = "arrays",
        configrecord_key: str = "config",
        safeguards: bool = True,
        state_dir: str | os.PathLike[str] | None = None,
        seed: int | None = None,
        **unknown: Never,
    ) -> None:
        given = dict(locals())
        collector = ServerClipping(caveats.OLDER_API)
        super().__init__(run_of_nodes("LegacyDPFTRL", given, collector), given)

    def configure_fit(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> Instructions:
        """Open the round, and return the instructions for its cohort."""
        if server_round <= self._resumed_after:
            return []
        return self._open(server_round, parameters, client_manager)[1] or _Nobody()

    def aggregate_fit(
        self,
        server_round: int,
        results: list[tuple[ClientProxy, FitRes]],
        failures: list[tuple[ClientProxy, FitRes] | BaseException],
    ) -> tuple[Parameters, Metrics]:
        """Fold in one result for each chosen client, and release the round, whoever answered."""
        _refuse_a_secure_mean(results)
        answers: dict[int | str, FitRes] = {}
        reports: Reports = []

        def replies() -> Iterator[Reply]:
            for proxy, result in results:
                if (node := node_id_of(proxy)) in self._asked and node not in answers:
                    answers[node] = result
                    yield Reply(node, content_of(result))
                else:
                    yield Reply(node, "a repeat, or not asked for")
            for failure in failures:
                if isinstance(failure, tuple):
                    yield Reply(node_id_of(failure[0]), failure[1].status.message)
                else:
                    yield Reply("unknown", str(failure))

        def report(node: int | str, _: object) -> None:
            reports.append((answers[node].num_examples, answers[node].metrics))

        return self._published(self._run.finish(server_round, replies(), Tally(report)), reports)


class _Nobody(Instructions):
    """An empty cohort. Flower skips a round whose instructions are false, and ours is released."""

    def __bool__(self) -> bool:
        return True


def _refuse_a_secure_mean(results: list[tuple[ClientProxy, FitRes]]) -> None:
    """Flower's SecAgg+ workflow hands every result the same object: the mean of the models.

    Clipping that mean once for each client would let one node move the sum by a whole cohort.
    """
    clients = {proxy.cid for proxy, _ in results}
    if len(clients) > 1 and len({id(result.parameters) for _, result in results}) == 1:
        raise RuntimeError(
            "The results are one secure aggregate, in which LegacyDPFTRL cannot clip each node's "
            "update. Use SecAggDPFTRL and its fit_workflow. The round was not released."
        )
