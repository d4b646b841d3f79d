"""The server's calls to a consortium."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from fl_dpftrl.files.checked import digest_of
from fl_dpftrl.silos.consortium.calls import Call
from fl_dpftrl.silos.folder.membership import Consortium
from fl_dpftrl.strategies.run.collector import Question
from fl_dpftrl.strategies.run.questions import left_of
from fl_dpftrl.strategies.run.state import TrainingState


def call_for(consortium: Consortium, state: TrainingState, question: Question | None) -> Call:
    """For the next round, or for a question. It has no roster yet."""
    terms = consortium.digest + digest_of(state.plan_text)
    call = Call("round", state.notes["run"], state.round + 1, terms)
    if question is None:
        keys, vector = tuple(slot.key for slot in state.layout.slots), state.vector.as_json()
        return replace(
            call, clipping_norm=state.clipping_norm, keys=keys, vector=json.dumps(vector)
        )
    asked: dict[str, Any] = {
        "number": question.number,
        "share": question.share,
        "task": question.task,
    }
    return replace(call, kind=question.kind, vector=json.dumps(question.vector.as_json()), **asked)


def greeting(consortium: Consortium, state: TrainingState, question: Question | None) -> Call:
    return replace(call_for(consortium, state, question), plan=state.plan_text)


def farewell(state: TrainingState) -> Call | None:
    """A run is closed once it has nothing left to ask."""
    if state.round < state.plan.rounds:
        return None
    is_open = any(
        left_of(state.plan, state.notes, kind) > 1e-9 for kind in ("statistics", "scores")
    )
    kind = "end" if is_open else "close"
    return (
        None if state.notes.get("told") == kind else Call(kind, state.notes["run"], state.round, "")
    )


def stored(config: Mapping[str, Any]) -> dict[str, Any]:
    """A config as JSON, from which `restored` gives every value back to the last bit."""

    def spelled(x: Any) -> Any:
        return (
            {"hex": x.hex()}
            if isinstance(x, bytes)
            else [*map(spelled, x)]
            if isinstance(x, list)
            else x
        )

    return {name: spelled(value) for name, value in config.items()}


def restored(config: Mapping[str, Any]) -> dict[str, Any]:
    def read(x: Any) -> Any:
        return (
            bytes.fromhex(x["hex"])
            if isinstance(x, dict)
            else [*map(read, x)]
            if isinstance(x, list)
            else x
        )

    return {name: read(value) for name, value in config.items()}
