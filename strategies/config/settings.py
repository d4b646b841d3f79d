"""A strategy's checked arguments, and what they add to the plan's privacy statement."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from fl_dpftrl.aggregation.optimizers import Optimizer
from fl_dpftrl.plans.plan import Plan
from fl_dpftrl.strategies.config import caveats
from fl_dpftrl.strategies.rounds.quorum import Quorum
from fl_dpftrl.strategies.rounds.vote_and_metrics import VoteAndMetrics

LARGEST_DEFAULT_RATE = 0.5
# In the norm's logarithm: three standard deviations of this are a factor of 2.5.
_MOST_WANDER = 0.3


@dataclass(frozen=True)
class Settings:
    """`cohort` is the planned one, which divides every round's sum."""

    strategy: str
    clipping_norm: float
    extras: VoteAndMetrics
    cohort: int
    quorum: Quorum
    min_usable_replies: int
    optimizer: Optimizer
    frozen_keys: tuple[str, ...]
    nonnegative_keys: tuple[str, ...] | None
    fraction_evaluate: float
    release_client_metrics: bool
    allow_new_nodes: bool
    seed: int | None = field(repr=False)
    caveats: caveats.Caveats

    def fixed(self, plan: Plan) -> dict[str, Any]:
        """What may not change during a run, because its state or its statement rests on it."""
        adaptive, metrics = self.extras.adaptive, self.extras.metrics
        return plan.arguments | {
            "strategy": self.strategy,
            "clipping_norm": asdict(adaptive) if adaptive else self.clipping_norm,
            "num_sampled_clients": self.cohort,
            "server_optimizer": self.optimizer.name,
            "server_momentum or beta_1": self.optimizer.momentum,
            "frozen_keys": list(self.frozen_keys),
            "nonnegative_keys": self.nonnegative_keys and list(self.nonnegative_keys),
            "private_metrics": {name: list(limits) for name, limits in metrics.items()},
            "private_metrics_share": self.extras.metrics_share if metrics else None,
            "fraction_evaluate > 0": self.fraction_evaluate > 0,
            "release_client_metrics": self.release_client_metrics,
            "seed is set": self.seed is not None,
        }

    def adaptive_rate(self, plan: Plan, began_with: Mapping[str, Any]) -> float:
        """The rate that the run began with, or else the largest that keeps the norm in check."""
        if not self.extras.adaptive:
            return 0.0
        noise = self.extras.vote_noise(plan.max_error, self.cohort)
        default = _MOST_WANDER / max(noise, _MOST_WANDER / LARGEST_DEFAULT_RATE)
        return began_with["clipping_norm"]["learning_rate"] or default

    def statement(self, plan: Plan) -> dict[str, Any]:
        assumptions, not_covered = list(self.caveats.assumptions), list(self.caveats.not_covered)
        if adaptive := self.extras.adaptive:
            assumptions.append(
                f"The clipping norm adapts by a noisy vote, which takes "
                f"{100 * adaptive.budget_share:g}% of ρ and is inside this ε."
            )
        if self.extras.metrics:
            assumptions.append(
                f"The metrics {list(self.extras.metrics)} are clamped and noised. They take "
                f"{100 * self.extras.metrics_share:g}% of ρ and are inside this ε."
            )
        if self.release_client_metrics:
            not_covered.append("Clients' training metrics: they are released without noise.")
        if self.fraction_evaluate:
            not_covered.append("Federated evaluation: its metrics are released without noise.")
        if self.seed is not None:
            not_covered.append("This run has a seed. Whoever knows the seed can remove the noise.")
        if plan.rule.secret and plan.unit == "node":
            assumptions.append(caveats.STOPS_IGNORE_THE_SAMPLE)
        if self.min_usable_replies:
            not_covered.append(caveats.STOPS_FOR_REPLIES)
        not_covered += [caveats.SHARED_RECORDS, caveats.OPERATOR_LOG]
        statement = plan.statement()
        return statement | {
            "adjacency": self.caveats.adjacency or statement["adjacency"],
            "assumptions": statement["assumptions"] + assumptions,
            "not_covered": statement["not_covered"] + not_covered,
        }
