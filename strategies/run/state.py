"""Everything that a run carries from one round to the next."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any, Literal, TypeAlias

import numpy as np
from flwr.app import Array

from fl_dpftrl.aggregation.noise import NoiseState
from fl_dpftrl.aggregation.randomness import derive, new_key
from fl_dpftrl.mechanisms.contract import Floats
from fl_dpftrl.parts.contract import RoundPart
from fl_dpftrl.parts.vector import Vector
from fl_dpftrl.plans import plan_file
from fl_dpftrl.plans.plan import Plan
from fl_dpftrl.rules.turns import Holdout
from fl_dpftrl.silos.protocol import STATISTICS
from fl_dpftrl.steering.choices import MEASURING_NORM, Choices, Facts, bias_of
from fl_dpftrl.steering.variances import Variances
from fl_dpftrl.steering.watch import LATE_SHARE, Watch
from fl_dpftrl.strategies.model.layout import Layout, describe
from fl_dpftrl.strategies.model.running_statistics import variance_keys
from fl_dpftrl.strategies.run.settings import Settings, parts_of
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
    notes: Mapping[str, Any]

    @property
    def epsilon(self) -> float:
        """A budget for questions counts in full from its first use."""
        kinds = {call["kind"] for call in self.notes.get("calls", ())}
        asked = {"statistics": "statistics" in kinds, "scores": "scores" in kinds}
        return min(self.plan._spent(self.rounds, **asked), self.plan.epsilon)


@dataclass(repr=False)
class TrainingState:
    """`model` is what was released after `round` rounds, and `weights` its unrounded form.

    `noise` and `cohort_key` are secret. `noise` is empty before round 1 and after the last.
    `metrics` holds the noised metrics of each round that had any.
    `arguments` are the fixed ones that the run began with, maybe under an older version.
    `notes` are the run's id, its questions, its standing requests and what it has measured, as
    JSON. They are replaced, and never changed.
    A run that opens with a question has an empty `model` until it is given one.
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
    notes: Mapping[str, Any]

    @classmethod
    def initial(cls, plan: Plan, settings: Settings, model: Mapping[str, Array]) -> "TrainingState":
        nonnegative = settings.nonnegative_keys
        if nonnegative is None:
            nonnegative = tuple(variance_keys(model))
        layout = Layout(model, settings.frozen_keys, nonnegative)
        cohort_key = new_key(settings.seed, "cohort")
        notes = {"run": new_key(None).hex()[:32], "holdout": derive(cohort_key, "holdout").hex()}
        weights = _finite_weights(layout, model)
        moments, fixed = settings.optimizer.init(weights), settings.fixed(plan)
        if settings.clipping_norm is None:
            rows = 3 if fixed["chooses the step"] else 2 + len(moments)
            moments = np.zeros((rows, weights.size), weights.dtype)
        return cls(
            plan=plan,
            arguments=fixed,
            layout=layout,
            round=0,
            model=layout.unflatten(weights, model),
            weights=weights,
            moments=moments,
            clipping_norm=settings.clipping_norm or MEASURING_NORM,
            noise={},
            cohort_key=cohort_key,
            history=history_of(plan, notes),
            metrics={},
            remarks=NO_REMARKS,
            notes=notes | first_notes(plan, settings),
        )

    def with_model(self, settings: Settings, model: Mapping[str, Array]) -> "TrainingState":
        new = self.initial(self.plan, settings, model)
        arrays = {name: getattr(new, name) for name in ("layout", "model", "weights", "moments")}
        return replace(self, **arrays)

    @cached_property
    def plan_text(self) -> bytes:
        return plan_file.dumps(self.plan)

    @property
    def cohort(self) -> int:
        """The planned one, which divides every round's sum."""
        return int(self.arguments["num_sampled_clients"])

    @property
    def vector(self) -> Vector[RoundPart]:
        """That of the next round. Its size never changes."""
        parts: list[RoundPart] = [*self._users_parts]
        if watch := self.notes.get("watch"):
            parts.append(Watch(**watch).part(self.round + 1))
        if choices := self.notes.get("choices"):
            room = 1 - sum(part.share for part in parts)
            parts += Choices(**choices).parts(self.facts, self.clipping_norm, room)
        return Vector(tuple(parts))

    @property
    def measures(self) -> bool:
        """Whether the next round only looks for the clipping norm."""
        return "choices" in self.notes and not self.notes["choices"]["typical"]

    @property
    def usual_share(self) -> float:
        """The update's, apart from a run's first rounds."""
        shares = sum(part.share for part in self._users_parts)
        return 1 - (shares + LATE_SHARE * ("watch" in self.notes))

    @cached_property
    def _users_parts(self) -> Sequence[RoundPart]:
        return parts_of(self.plan, self.arguments)

    @cached_property
    def facts(self) -> Facts:
        plan, shapes = self.plan, tuple(slot.shape for slot in self.layout.slots)
        noise = plan.rmse * math.sqrt(self.notes["excess"]) / self.cohort
        scalable = plan.unit == "record" and self.arguments["chooses the step"]
        bias = bias_of({slot.key: slot.shape for slot in self.layout.slots}) if scalable else None
        return Facts(shapes, plan.unit == "node", plan.rounds, noise, bias)

    @cached_property
    def variances(self) -> Variances:
        return Variances(self.plan)

    @property
    def released(self) -> Released:
        return Released(self.plan, self.round, self.remarks, self.notes)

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
        if self.notes.get("request", {}).get("number") == self.round + 1:
            return  # The round's request stands, with the model that it was sent with.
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


def first_notes(plan: Plan, settings: Settings) -> dict[str, Any]:
    """A run watches and steers itself only if it began so."""
    notes: dict[str, Any] = {"excess": settings.excess}
    if settings.safeguards and plan.noise_multiplier:
        room = 1 - sum(part.share for part in parts_of(plan, settings.fixed(plan)))
        notes["watch"] = asdict(Watch.after(0, plan, settings.cohort, settings.excess, room))
    if settings.clipping_norm is None:
        notes["choices"] = asdict(Choices())
    return notes


def history_of(plan: Plan, notes: Mapping[str, Any]) -> History:
    history = History(Holdout(plan.holdout, bytes.fromhex(notes["holdout"])), plan.rule.turns)
    history.present = [*map(bytes.fromhex, notes.get("scored", ()))]
    return history


def results_of(notes: Mapping[str, Any], kind: str) -> list[Any]:
    calls = notes.get("calls", ())
    return [call["result"] for call in calls if call["kind"] == kind and "result" in call]


def config_for(state: TrainingState, config: Mapping[str, Any]) -> dict[str, Any]:
    """The user's entries, and the statistics that silos encode their tables with."""
    if statistics := results_of(state.notes, "statistics"):
        return {**config, STATISTICS: json.dumps(statistics[-1])}
    return dict(config)


def _finite_weights(layout: Layout, model: Mapping[str, Array]) -> Floats:
    weights = layout.flatten(model)
    for slot in layout.slots:
        if not np.isfinite(weights[slot.span]).all():
            raise ValueError(
                f"Array {slot.key!r} of the model holds NaN or infinity, so no update would be "
                "usable. Mend it, or name it in frozen_keys."
            )
    return weights
