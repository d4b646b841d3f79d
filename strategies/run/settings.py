"""A strategy's checked arguments."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from fl_dpftrl.aggregation.optimizers import Optimizer
from fl_dpftrl.parts.metric import Metric
from fl_dpftrl.parts.vote import AdaptiveClipping, Vote
from fl_dpftrl.plans.plan import Plan
from fl_dpftrl.strategies.selection.waiting import Patience


@dataclass(frozen=True)
class Settings:
    strategy: str
    clipping_norm: float | None
    """None if the run is to find it."""
    adaptive: AdaptiveClipping | None
    private_metrics: Mapping[str, tuple[float, float]]
    private_metrics_share: float
    cohort: int
    cohort_is_given: bool
    """If it is only the plan's, a stored run keeps its own."""
    patience: Patience
    min_usable_replies: int
    optimizer: Optimizer
    rate_is_given: bool
    safeguards: bool
    frozen_keys: tuple[str, ...]
    nonnegative_keys: tuple[str, ...] | None
    fraction_evaluate: float
    release_client_metrics: bool
    allow_new_nodes: bool
    seed: int | None = field(repr=False)
    consortium: str | None = None
    """The digest of its file."""
    excess: float = 1.0
    """How many times the plan's variance the noise has, when every silo adds its share."""

    def fixed(self, plan: Plan) -> dict[str, Any]:
        """What may not change during a run, because its state or its statement rests on it."""
        metrics = self.private_metrics
        own_step = not self.rate_is_given and self.optimizer.name == "sgd"
        return plan.arguments | {
            "strategy": self.strategy,
            "clipping_norm": asdict(self.adaptive) if self.adaptive else self.clipping_norm,
            "chooses the step": own_step if self.clipping_norm is None else None,
            "num_sampled_clients": self.cohort,
            "server_optimizer": self.optimizer.name,
            "server_momentum or beta_1": self.optimizer.momentum,
            "frozen_keys": list(self.frozen_keys),
            "nonnegative_keys": self.nonnegative_keys and list(self.nonnegative_keys),
            "private_metrics": {name: list(limits) for name, limits in metrics.items()},
            "private_metrics_share": self.private_metrics_share if metrics else None,
            "fraction_evaluate > 0": self.fraction_evaluate > 0,
            "release_client_metrics": self.release_client_metrics,
            "seed is set": self.seed is not None,
            "consortium": self.consortium,
        }


def parts_of(plan: Plan, fixed: Mapping[str, Any]) -> list[Metric | Vote]:
    """The user's parts in a run that began with these arguments: its metrics, and then the vote."""
    metrics, norm = fixed["private_metrics"], fixed["clipping_norm"]
    parts: list[Metric | Vote] = [
        Metric(name, low, high, fixed["private_metrics_share"] / len(metrics))
        for name, (low, high) in metrics.items()
    ]
    if isinstance(norm, dict):
        parts.append(AdaptiveClipping(**norm).vote(plan.max_error / fixed["num_sampled_clients"]))
    return parts
