"""DP-FTRL for a few silos, whose records are the unit: silos clip, and the server adds noise."""

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any, Never, Self

from flwr.app import ArrayRecord, ConfigRecord
from flwr.serverapp import Grid

from fl_dpftrl.aggregation.optimizers import LearningRate
from fl_dpftrl.plans.plan import Plan
from fl_dpftrl.questions.statistics import Statistics
from fl_dpftrl.strategies.config.arguments import record_names, run_of_silos
from fl_dpftrl.strategies.message_api import MessageStrategy
from fl_dpftrl.strategies.rehearsal.procedure import Inspector
from fl_dpftrl.strategies.rehearsal.silos import ConsortiumInspector, SiloInspector
from fl_dpftrl.strategies.run import queries
from fl_dpftrl.strategies.run.state import TrainingState


class SiloDPFTRL(MessageStrategy):
    """Gradient descent with record-level privacy, over silos that use `fl_dpftrl.silos.answer`.

    Each silo sends the sum of its drawn people's clipped gradients. The server adds the noise once,
    divides by the plan's cohort, and steps: v ← βv + the noisy mean gradient, w ← w − rate · v.

    Parameters
    ----------
    plan
        From `make_plan(unit="record", ...)`.
    clipping_norm
        The largest norm of one person's gradient. Without it, the run finds its own settings.
    consortium
        The path of a consortium's file. The silos then add the noise themselves, each in its own
        `folder`, and need not trust the server.
    min_available_nodes
        The number of silos, unless a consortium's file says it. Round 1 waits for all of them, and
        later rounds wait only briefly. While more nodes than this are connected, no round is sent.
    min_cohort, min_usable_replies
        The fewest connected silos that a later round may be sent to, and the fewest usable replies
        with which it is released. Each defaults to most of the silos, or to the other if lower.
    seed
        It fixes the noise and the groups, and never a silo's coins. The other arguments are as in
        `DPFTRL`.

    Examples
    --------
    >>> from fl_dpftrl import make_plan
    >>> plan = make_plan(
    ...     rounds=100, unit="record", population=4000, cohort=200, epsilon=2.0, delta=1e-5
    ... )
    >>> strategy = SiloDPFTRL(plan, min_available_nodes=10)
    """

    @classmethod
    def from_run_config(cls, run_config: Mapping[str, object], **overrides: Any) -> Self:
        """As in `DPFTRL`, with a plan of records."""
        return super().from_run_config(run_config, **{"unit": "record"} | overrides)

    def __init__(
        self,
        plan: Plan,
        *,
        clipping_norm: float | None = None,
        consortium: str | os.PathLike[str] | None = None,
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
        min_usable_replies: int | None = None,
        frozen_keys: Collection[str] | None = None,
        nonnegative_keys: Collection[str] | None = None,
        fraction_evaluate: float = 0.0,
        safeguards: bool = True,
        state_dir: str | os.PathLike[str] | None = None,
        seed: int | None = None,
        **unknown: Never,
    ) -> None:
        given: dict[str, Any] = dict(locals())
        run, roll = run_of_silos(given)
        inspector: Callable[[TrainingState], Inspector] = (
            partial(ConsortiumInspector, roll.consortium)
            if roll
            else partial(SiloInspector, given["min_available_nodes"])
        )
        super().__init__(run, inspector, record_names(given), roll)

    def describe(
        self,
        grid: Grid,
        columns: Mapping[str, tuple[float, float] | list[Any]],
        *,
        share: float = 1.0,
        timeout: float | None = 3600,
        config: ConfigRecord | None = None,
    ) -> Statistics:
        """Estimate the silos' columns, from the plan's budget for `statistics`.

        A tuple gives a number's bounds, and a list gives categories. Neither may come from the
        data. `share` is the part of that budget which this call uses. The result travels with all
        later messages. With a `state_dir`, the same call again gives the stored result for free.
        """
        return self._ask(grid, queries.of_columns(columns, share), timeout, config)

    def score(
        self,
        grid: Grid,
        arrays: ArrayRecord | Mapping[str, ArrayRecord],
        *,
        task: str,
        classes: int | Sequence[str] | None = None,
        bounds: tuple[float, float] | None = None,
        share: float = 1.0,
        timeout: float | None = 3600,
        config: ConfigRecord | None = None,
    ) -> Any:
        """Score a model on the people whom the plan's `holdout` keeps from training.

        It returns `Scores`, or for a dict of named models, a dict of them. `task` is "binary",
        "classes" or "regression". The number or the names of the `classes`, and the `bounds` of a
        regression's outcome, make the scores more exact. The rest is as in `describe`.
        """
        single = isinstance(arrays, ArrayRecord) or not isinstance(arrays, Mapping)
        models: Mapping[str, object] = {"": arrays} if single else arrays
        query = queries.of_predictions(models, task, classes, bounds, share)
        found = self._ask(grid, query, timeout, config)
        return found[0] if single else dict(zip(models, found, strict=True))
