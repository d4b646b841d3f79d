"""What the strategies of both Flower APIs share: their arguments, and where the run stands."""

import math
import os
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, Self

from flwr.app import ArrayRecord
from flwr.serverapp import PrivacySpent

from fl_dpftrl import checks
from fl_dpftrl.aggregation.clipping import LEAST_NORM
from fl_dpftrl.aggregation.optimizers import LearningRate, make_optimizer
from fl_dpftrl.aggregation.randomness import new_key, sample
from fl_dpftrl.plans.plan import Plan
from fl_dpftrl.plans.statement import format_statement
from fl_dpftrl.strategies.config import caveats, compatibility
from fl_dpftrl.strategies.config import run_config as config
from fl_dpftrl.strategies.config.settings import Settings
from fl_dpftrl.strategies.rounds.operator_log import log
from fl_dpftrl.strategies.rounds.quorum import make_quorum
from fl_dpftrl.strategies.rounds.steps import RoundSteps
from fl_dpftrl.strategies.rounds.vote_and_metrics import (
    AdaptiveClipping,
    VoteAndMetrics,
    metric_ranges,
)


class PrivateStrategy(RoundSteps):
    """The arguments are described in `DPFTRL`. Construction touches no file."""

    _NAME = "DPFTRL"
    _UNIT = "node"
    _only_rehearse = False
    _CAVEATS = caveats.MESSAGE_API

    def __init__(
        self,
        plan: Plan,
        *,
        clipping_norm: float | AdaptiveClipping,
        num_sampled_clients: int | None = None,
        server_learning_rate: LearningRate | None = None,
        server_momentum: float = 0.0,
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
        arrayrecord_key: str = "arrays",
        configrecord_key: str = "config",
        state_dir: str | os.PathLike[str] | None = None,
        allow_new_nodes: bool = False,
        seed: int | None = None,
    ) -> None:
        if not isinstance(plan, Plan):
            raise ValueError(f"plan must be a Plan from make_plan, and is {plan!r:.80}.")
        records = (arrayrecord_key, configrecord_key)
        if not all(isinstance(key, str) for key in records) or len(set(records)) != 2:
            raise ValueError(
                f"arrayrecord_key and configrecord_key must be two different strings: {records}."
            )
        if state_dir is not None and not (isinstance(state_dir, str | os.PathLike) and state_dir):
            raise ValueError(f"state_dir must be the path of a folder, and is {state_dir!r}.")
        adaptive = clipping_norm if isinstance(clipping_norm, AdaptiveClipping) else None
        norm = adaptive.initial if adaptive else clipping_norm
        cohort = compatibility.cohort_of(plan, self._UNIT, num_sampled_clients)

        settings = Settings(
            strategy=self._NAME,
            clipping_norm=checks.real("clipping_norm", norm, at_least=LEAST_NORM),
            extras=VoteAndMetrics(
                metric_ranges({} if private_metrics is None else private_metrics),
                checks.real("private_metrics_share", private_metrics_share, above=0, at_most=0.5),
                adaptive,
            ),
            cohort=cohort,
            quorum=make_quorum(
                plan, cohort, min_cohort, min_available_nodes, cohort_timeout, full_cohort_timeout
            ),
            min_usable_replies=checks.whole(
                "min_usable_replies",
                min_usable_replies,
                at_least=0,
                at_most=cohort if self._UNIT == "node" else None,
            ),
            optimizer=make_optimizer(
                plan.rounds,
                server_optimizer,
                server_learning_rate,
                server_momentum,
                beta_1,
                beta_2,
                tau,
            ),
            frozen_keys=_keys("frozen_keys", frozen_keys) or (),
            nonnegative_keys=_keys("nonnegative_keys", nonnegative_keys),
            fraction_evaluate=checks.real(
                "fraction_evaluate", fraction_evaluate, at_least=0, at_most=1
            ),
            release_client_metrics=checks.flag("release_client_metrics", release_client_metrics),
            allow_new_nodes=checks.flag("allow_new_nodes", allow_new_nodes),
            seed=None if seed is None else checks.whole("seed", seed, at_least=0),
            caveats=self._CAVEATS,
        )
        compatibility.keep_the_sample_secret(plan, settings)
        self.arrayrecord_key, self.configrecord_key = records
        self._state_dir = None if state_dir is None else Path(state_dir).expanduser().absolute()
        self._plan = plan
        super().__init__(plan, settings, self._state_dir)

    @classmethod
    def from_run_config(cls, run_config: Mapping[str, object], **overrides: Any) -> Self:
        """Build the plan and the strategy from `context.run_config`, leaving other keys alone.

        `overrides` are further arguments of the strategy, and win over the run config.
        """
        plan, arguments = config.parse(run_config, overrides, cls._UNIT)
        rehearse = arguments.pop("rehearse", False)
        if rehearse and not hasattr(cls, "rehearse"):
            raise ValueError(f"{cls._NAME} cannot rehearse. Remove the key 'dpftrl.rehearse'.")
        strategy = cls(plan, **arguments)
        strategy._only_rehearse = rehearse
        return strategy

    @property
    def state_dir(self) -> Path | None:
        """The state folder, as an absolute path."""
        return self._state_dir

    @property
    def min_available_nodes(self) -> int:
        """The nodes that round 1 waits for. For silos, their number."""
        return self._settings.quorum.before_round_1

    @property
    def named_keys(self) -> tuple[str, ...]:
        """The keys that the arguments name, and that a model must therefore have."""
        return (*self._settings.frozen_keys, *(self._settings.nonnegative_keys or ()))

    @property
    def plan(self) -> Plan:
        """The plan in use: the stored one, in a run that has resumed."""
        return self._ledger.released.plan

    @property
    def next_round(self) -> int:
        """The round that runs next, counted from 1."""
        return self._ledger.released.rounds + 1

    @property
    def arrays(self) -> ArrayRecord | None:
        """The model after the last released round, or None before the run has been given one."""
        model = self._ledger.released_model
        return None if model is None else ArrayRecord(model)

    def privacy_spent(self) -> PrivacySpent:
        """ε and δ of the rounds released so far."""
        released = self._ledger.released
        plan, rounds = released.plan, released.rounds
        accountant = "pld" if plan.rule.secret else "gaussian-dp"
        return PrivacySpent(plan.epsilon_after(rounds), plan.delta, rounds, accountant)

    def statement(self) -> dict[str, Any]:
        """The plan's privacy statement as JSON, with what this strategy's arguments add to it."""
        released = self._ledger.released
        statement = self._settings.statement(released.plan)
        for kind, sentences in released.remarks.items():
            statement[kind] += [s for s in sentences if s not in statement[kind]]
        return statement

    def summary(self) -> None:
        """Log the privacy statement."""
        for line in format_statement(self.statement()).splitlines():
            log.info("%s", line)

    def __getstate__(self) -> dict[str, Any]:
        if self._ledger.started:
            raise TypeError(
                "A strategy that has started cannot be copied or pickled: the copy would hold the "
                "secret noise, and could release a round again. Use state_dir to resume a run."
            )
        return vars(self)

    def _evaluators(self, server_round: int, connected: Iterable[int]) -> list[int]:
        """The share of the connected nodes that `fraction_evaluate` asks for, drawn at random."""
        node_ids = sorted(connected)
        count = math.ceil(self._settings.fraction_evaluate * len(node_ids))
        key = new_key(self._settings.seed, "evaluate", server_round)
        return [node_ids[place] for place in sample(key, len(node_ids), count)]


def _keys(name: str, keys: Collection[str] | None) -> tuple[str, ...] | None:
    if keys is None:
        return None
    listed = isinstance(keys, Collection) and not isinstance(keys, str)
    if not (listed and all(isinstance(key, str) for key in keys)):
        raise ValueError(f"{name} must be a list of the model's keys, as strings, and is {keys!r}.")
    return tuple(sorted(set(keys)))
