"""DP-FTRL as a strategy of Flower's message API."""

import os
from collections.abc import Collection, Mapping
from typing import Never

from flwr.app import ArrayRecord, ConfigRecord
from flwr.serverapp import Grid

from fl_dpftrl.aggregation.optimizers import LearningRate
from fl_dpftrl.parts.vote import AdaptiveClipping
from fl_dpftrl.plans.plan import Plan
from fl_dpftrl.questions.scores import Scores
from fl_dpftrl.strategies.collectors.server_clipping import ServerClipping
from fl_dpftrl.strategies.config.arguments import record_names, run_of_nodes
from fl_dpftrl.strategies.message_api import MessageStrategy
from fl_dpftrl.strategies.rehearsal.updates import UpdateInspector
from fl_dpftrl.strategies.run import caveats, queries


class DPFTRL(MessageStrategy):
    """Federated averaging with node-level differential privacy, under a plan's correlated noise.

    Parameters
    ----------
    plan
        From `make_plan`. It sets the rounds, the noise and how often a node may take part.
    clipping_norm
        The largest norm of one node's whole update, or an `AdaptiveClipping`. Without it, the run
        finds the norm inside ε, and also the rate and the momentum unless they are given.
    num_sampled_clients
        Only for a plan that was made without `cohort`: the nodes in a round, and the divisor of
        its sum however many answer.
    server_learning_rate
        A number, one for each round, or a function of the round, counted from 1. Beside a
        `clipping_norm` it defaults to 1.0 for SGD, and to Flower's `eta` for the other optimisers.
    server_momentum
        As in FedAvgM: v ← βv + mean update, then w ← w + learning rate · v. Beside a
        `clipping_norm` it defaults to 0.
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
    safeguards
        False turns off the stops for a run that cannot learn, for audits and experiments.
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
    >>> plan = make_plan(rounds=100, population=2000, cohort=100, epsilon=2.0, delta=1e-5)
    >>> strategy = DPFTRL(plan)
    >>> strategy.privacy_spent().epsilon
    0.0
    """

    def __init__(
        self,
        plan: Plan,
        *,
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
        run = run_of_nodes("DPFTRL", given, ServerClipping(caveats.MESSAGE_API))
        super().__init__(run, UpdateInspector, record_names(given))

    def score(
        self,
        grid: Grid,
        arrays: ArrayRecord,
        *,
        metrics: Mapping[str, tuple[float, float]],
        share: float = 1.0,
        timeout: float | None = 3600,
        config: ConfigRecord | None = None,
    ) -> Scores:
        """Ask the evaluate handlers of the nodes that the plan's `holdout` keeps from training.

        `metrics` names what they report, each with its range. A score is the mean over nodes, with
        noise. `share` is the part of the budget for scores that this call uses. With a
        `state_dir`, the same call again gives the stored result for free.
        """
        return self._ask(grid, queries.of_metrics(arrays, metrics, share), timeout, config)[0]
