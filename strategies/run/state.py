"""Everything that a run carries from one round to the next."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, TypeAlias

import numpy as np
from flwr.app import Array

from fl_dpftrl.aggregation.noise import NoiseState
from fl_dpftrl.aggregation.randomness import new_key
from fl_dpftrl.mechanisms.contract import Floats
from fl_dpftrl.parts.contract import RoundPart
from fl_dpftrl.parts.vector import Vector
from fl_dpftrl.plans.plan import Plan
from fl_dpftrl.strategies.model.layout import Layout, describe
from fl_dpftrl.strategies.model.running_statistics import variance_keys
from fl_dpftrl.strategies.run.settings import Settings, vector_of
from fl_dpftrl.strategies.selection.history import History

RemarkKind: TypeAlias = Literal["assumptions", "not_covered"]
Remarks: TypeAlias = Mapping[str, tuple[str, ...]]
"""Sentences that a run's history adds to its statement, under the statement's own keys."""

NO_REMARKS: Remarks = {"assumptions": (), "not_covered": ()}


@dataclass(frozen=True)
class Released:
    """How far a run has come. It never changes, so any thread may read it at any moment."""

    plan: Plan
    rounds: int
    remarks: Remarks


@dataclass(repr=False)
class TrainingState:
    """`model` is what was released after `round` rounds, and `weights` its unrounded form.

    `noise` and `cohort_key` are secret. `noise` is empty before round 1 and after the last.
    `metrics` holds the noised metrics of each round that had any.
    `arguments` are the fixed ones that the run began with, maybe under an older version.
    """

    plan: Plan
    arguments: Mapping[str, Any]
    layout: Layout
    round: int
    model: dict[str, Array]
    weights: Floats
    moments: Floats
    clipping_norm: float
    noise: dict[str, NoiseState]
    cohort_key: bytes
    history: History
    metrics: dict[int, dict[str, float]]
    remarks: Remarks

    @classmethod
    def initial(cls, plan: Plan, settings: Settings, model: Mapping[str, Array]) -> "TrainingState":
        nonnegative = settings.nonnegative_keys
        if nonnegative is None:
            nonnegative = tuple(variance_keys(model))
        layout = Layout(model, settings.frozen_keys, nonnegative)
        weights = _finite_weights(layout, model)
        return cls(
            plan=plan,
            arguments=settings.fixed(plan),
            layout=layout,
            round=0,
            model=layout.unflatten(weights, model),
            weights=weights,
            moments=settings.optimizer.init(weights),
            clipping_norm=settings.clipping_norm,
            noise={},
            cohort_key=new_key(settings.seed, "cohort"),
            history=History(),
            metrics={},
            remarks=NO_REMARKS,
        )

    @property
    def cohort(self) -> int:
        """The planned one, which divides every round's sum."""
        return int(self.arguments["num_sampled_clients"])

    @cached_property
    def vector(self) -> Vector[RoundPart]:
        return vector_of(self.plan, self.arguments)

    @property
    def released(self) -> Released:
        return Released(self.plan, self.round, self.remarks)

    def check_layout(self, model: Mapping[str, Array]) -> None:
        ours, theirs = self.layout.description, describe(model)
        for key in ours | theirs:
            if ours.get(key) != theirs.get(key):
                raise ValueError(
                    f"The model's layout differs from the run's: array {key!r} is "
                    f"{theirs.get(key, 'absent')}, and was {ours.get(key, 'absent')}."
                )

    def adopt(self, model: Mapping[str, Array]) -> None:
        """Take over what the caller changed since the last release, as FedAvg would."""
        ours = self.model
        if model.keys() == ours.keys() and all(model[k].data == ours[k].data for k in ours):
            return
        self.check_layout(model)
        weights = _finite_weights(self.layout, model)
        # Where nothing changed, the unrounded weights stay.
        np.copyto(self.weights, weights, where=weights != self.layout.flatten(ours))
        self.model = self.layout.unflatten(self.weights, {key: model[key] for key in ours})

    def sent_weights(self) -> Floats:
        """The flat form of `model`, which updates are measured from."""
        return self.weights if self.layout.lossless else self.layout.flatten(self.model)


def _finite_weights(layout: Layout, model: Mapping[str, Array]) -> Floats:
    weights = layout.flatten(model)
    for slot in layout.slots:
        if not np.isfinite(weights[slot.span]).all():
            raise ValueError(
                f"Array {slot.key!r} of the model holds NaN or infinity, so no update would be "
                "usable. Mend it, or name it in frozen_keys."
            )
    return weights
