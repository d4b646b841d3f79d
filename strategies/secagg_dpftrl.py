"""The server's side of secure aggregation: it cannot clip, and adds the noise to the sum."""

import os
from collections.abc import Collection, Mapping
from typing import Any, Never, cast

from flwr.app import Context
from flwr.common import MetricsAggregationFn, Parameters
from flwr.server import LegacyContext
from flwr.server.workflow import SecAggPlusWorkflow
from flwr.serverapp import Grid

from fl_dpftrl import checks, flower_private
from fl_dpftrl.aggregation.optimizers import LearningRate
from fl_dpftrl.parts.vote import AdaptiveClipping
from fl_dpftrl.plans.plan import Plan
from fl_dpftrl.strategies.collectors.secagg.encoding import (
    MODULUS,
    SecureSum,
    check_room,
    levels_for,
)
from fl_dpftrl.strategies.collectors.secagg.stages import NotTrainedError, run_stages
from fl_dpftrl.strategies.config.arguments import run_of_nodes
from fl_dpftrl.strategies.model.layout import Layout
from fl_dpftrl.strategies.older_api import ConfigFn, EvaluateFn, OlderStrategy, Reports
from fl_dpftrl.strategies.run.collector import Reply, Tally
from fl_dpftrl.strategies.run.operator_log import NOT_COVERED, log
from fl_dpftrl.strategies.selection.contract import Cohort
from fl_dpftrl.strategies.selection.waiting import TooFewNodesError

_ATTEMPTS = 3


class SecAggDPFTRL(OlderStrategy):
    """`LegacyDPFTRL` through Flower's SecAgg+ workflow, so that the server sees only the sum.

    Run it with `DefaultWorkflow(fit_workflow=strategy.fit_workflow)`, and give every ClientApp
    `mods=[secagg_dpftrl_mod]`.

    Parameters
    ----------
    plan
        As in `LegacyDPFTRL`, and so are the arguments that are not listed here. The bound on one
        node's update rests on SecAgg+'s weights and ranges, so those cannot be set.
    num_shares, reconstruction_threshold
        As in `SecAggPlusWorkflow`: counts, or fractions of the cohort and of the shares.
    timeout
        Seconds to wait for replies in each of the four stages. None waits for ever.
    """

    def __init__(
        self,
        plan: Plan,
        *,
        num_shares: int | float,
        reconstruction_threshold: int | float,
        timeout: float | None = 3600,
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
        if isinstance(plan, Plan) and num_sampled_clients is None:  # The levels rest on it.
            given["num_sampled_clients"] = plan.cohort
        collector = SecureSum(release_client_metrics)
        super().__init__(run_of_nodes("SecAggDPFTRL", given, collector), given)
        if self._run.selection.secret:
            raise ValueError(
                "A sampled plan refuses SecAgg+, which shows each node its neighbours and the "
                "cohort's size. The plan's ε rests on both staying secret. Use an unsampled plan."
            )
        cohort, self._may_be_empty = self._run.settings.cohort, min_cohort == 0
        if cohort < 2 or min_cohort == 1 or (min_cohort is None and cohort == 2):
            raise ValueError(
                "SecAgg+ needs two nodes, so num_sampled_clients must be at least 2. So must "
                "min_cohort, unless it is 0, which lets a round with too few pass empty."
            )
        check_room(Layout(self._initial_model, self._run.settings.frozen_keys).size, cohort)
        self._workflow = SecAggPlusWorkflow(
            _count_or_fraction("num_shares", num_shares),
            _count_or_fraction("reconstruction_threshold", reconstruction_threshold),
            max_weight=1.0,
            clipping_range=1.0,
            quantization_range=levels_for(cohort),
            modulus_range=MODULUS,
            timeout=None if timeout is None else checks.real("timeout", timeout, above=0),
        )
        if isinstance(num_shares, int) and num_shares % 2 == 0 and num_shares < cohort:
            raise ValueError(
                f"num_shares must be odd, or at least num_sampled_clients, and is {num_shares}. "
                "Flower would give each node more neighbours than shares, and abort every round."
            )

    def fit_workflow(self, grid: Grid, context: Context) -> None:
        """Run one round, for `DefaultWorkflow`. One that aborts after training is noise alone."""
        if not (isinstance(context, LegacyContext) and context.strategy is self):
            raise ValueError("fit_workflow needs a LegacyContext whose strategy is this one.")
        checks.whole("num_rounds", context.config.num_rounds, at_most=self._run.plan.rounds)
        configs, model = flower_private.MAIN_CONFIGS_RECORD, flower_private.MAIN_PARAMS_RECORD
        server_round = cast(int, context.state[configs][flower_private.Key.CURRENT_ROUND])
        if server_round <= self._resumed_after:
            return
        to_record = flower_private.parameters_to_arrayrecord
        parameters = flower_private.arrayrecord_to_parameters(context.state[model], True)
        try:
            replies, reports = self._ask(server_round, parameters, grid, context)
            state = self._run.finish(server_round, replies, Tally())
        except BaseException:
            self._run.order.detach()
            raise
        parameters, metrics = self._published(state, reports)
        context.state[model] = to_record(parameters, True)
        context.history.add_metrics_distributed_fit(server_round, metrics)

    def configure_fit(self, server_round: int, parameters: Any, client_manager: Any) -> Never:
        """Refuse Flower's own loops, whose weights and ranges the bound does not hold for."""
        raise RuntimeError(
            "SecAggDPFTRL runs only under DefaultWorkflow(fit_workflow=strategy.fit_workflow). "
            "Nothing was sent."
        )

    def aggregate_fit(self, server_round: int, results: Any, failures: Any) -> Never:
        self.configure_fit(server_round, None, None)

    def _ask(
        self, server_round: int, parameters: Parameters, grid: Grid, context: LegacyContext
    ) -> tuple[list[Reply], Reports]:
        """Open the round and run SecAgg+, again if it ends before any node has trained."""
        threshold = self._workflow.reconstruction_threshold
        for _ in range(_ATTEMPTS):
            opened, instructions = self._open(server_round, parameters, context.client_manager)
            if self._may_be_empty and len(instructions) < max(2, threshold):
                opened.cohort = Cohort((), 0)  # Too few for SecAgg+, so nobody is asked.
                return [], []
            try:
                replies, results = run_stages(self._workflow, grid, context, instructions)
            except NotTrainedError as error:
                failure = (
                    f"{NOT_COVERED} Round {server_round} failed in SecAgg+'s key setup: {error}"
                )
                log.warning("%s", failure)
                continue
            if not results:
                log.error("%s SecAgg+ aborted round %d.", NOT_COVERED, server_round)
            reported = [result.metrics for result in results if "num-examples" in result.metrics]
            return replies, [(cast(int, own.pop("num-examples")), own) for own in reported]
        raise TooFewNodesError(
            f"{failure}. In {_ATTEMPTS} attempts no node got to train, so the round was not spent."
        )


def _count_or_fraction(name: str, value: object) -> int | float:
    if isinstance(value, float):
        return checks.real(f"{name}, as a fraction,", value, above=0, at_most=1)
    if (count := checks.whole(name, value)) == 1:
        raise ValueError(
            f"{name}=1 would mean 100% to Flower, and not one share. Write 1.0 for that, or a "
            "larger count."
        )
    return count
