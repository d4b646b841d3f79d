"""Probes of `describe` and `score`: does one person move an answer by more than planned?

One person's move is far below the noise. So a call's questions are asked again of silos that hold
only copies of one extreme person, and of empty silos, whose answers are all noise.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from flwr.app import Error, Message
from numpy.typing import NDArray

from fl_dpftrl.parts.contract import Part
from fl_dpftrl.parts.vector import Vector
from fl_dpftrl.plans.plan import Plan
from fl_dpftrl.questions.asking import Answer, Inquiry
from fl_dpftrl.simulations.audit.report import Probe
from fl_dpftrl.simulations.audit.trials.consortium import seated
from fl_dpftrl.simulations.audit.trials.inside import ours_in
from fl_dpftrl.simulations.audit.trials.play import StoppedError, stopping
from fl_dpftrl.simulations.audit.trials.stand_in import Values
from fl_dpftrl.simulations.audit.trials.subject import FIRST_ID, Subject
from fl_dpftrl.simulations.network.grid import LocalGrid
from fl_dpftrl.strategies.run import queries
from fl_dpftrl.strategies.run.questions import Query, budget_of

_COLUMNS = {"share": (0, 1), "amount": (-1e3, 1e6), "kind": [0, 1]}
_TASKS = ("binary", "classes", "regression")
# A row has two numbers: the first two cells of the table, or the predicted and the observed value.
_PEOPLE: dict[str, list[tuple[float, float]]] = {
    "with the lowest values": [(0, 0)],
    "with the highest values": [(1, 1)],
    "with the worst prediction": [(0, 1)],
    "far outside the bounds": [(1e30, -1e30)],
    "with NaN and infinity": [(math.nan, math.inf)],
    "with 4 equal rows": [(1, 0)] * 4,
}
_FEWEST_COPIES, _MOST_COPIES = 1000, 4000
_NOISE_VALUES, _MOST_RUNS = 3000, 30
_SURE, _ROUGHEST = 5.0, 0.08

_Questions = list[tuple[Vector[Part], float]]


@dataclass(frozen=True)
class _Call:
    name: str
    query: Query[Any]


def probe_answers(subject: Subject, plan: Plan, rng: np.random.Generator) -> Iterator[Probe]:
    """A probe for each kind of question that the plan has a budget for."""
    model = {"": subject.model.zeros()}
    kinds = {
        "describe": [_Call("describe", queries.of_columns(_COLUMNS, 1.0))],
        "score": [
            _Call(f"score for {task}", queries.of_predictions(model, task, None, None, 1.0))
            for task in _TASKS
        ],
    }
    for name, calls in kinds.items():
        if mu := budget_of(plan, calls[0].query.kind):
            copies = min(_FEWEST_COPIES + (plan.population or 0), _MOST_COPIES)
            try:
                yield _probe(name, subject, calls, mu, copies, rng)
            except StoppedError as error:  # No record may stop a silo.
                yield Probe(name, "fail", f"A person ends the call. {error.quoted}")


def _probe(
    name: str,
    subject: Subject,
    calls: list[_Call],
    mu: float,
    copies: int,
    rng: np.random.Generator,
) -> Probe:
    usual = np.column_stack([rng.random(copies), rng.integers(2, size=copies)])[:, np.newaxis]
    asked = [(call, _questions_of(subject, call, usual)) for call in calls]
    for call, questions in asked:
        if (total := math.fsum(fraction for _, fraction in questions)) > 1 + 1e-9:
            return Probe(name, "fail", f"{call.name} spends {total:.2f} times its budget.")

    noise = np.zeros(0)
    for _ in range(_MOST_RUNS):
        for call, questions in asked:
            answers = _answers(subject, call, questions, usual[:0])[0]
            units = (mu * math.sqrt(fraction) for _, fraction in questions)
            noise = np.concatenate([noise, *map(np.multiply, answers, units)])
        if len(noise) >= _NOISE_VALUES:
            break
    ratio = math.sqrt(np.mean(noise**2))
    if ratio < 1 - _SURE / math.sqrt(2 * len(noise)):
        return Probe(name, "fail", f"Its answers have {ratio:.0%} of the planned noise.")

    furthest, roughest = (0.0, 0.0), 0.0
    for call, questions in asked:
        for words, rows in _PEOPLE.items():
            answers, people = _answers(subject, call, questions, np.tile(rows, (copies, 1, 1)))
            for totals, (_, fraction) in zip(answers, questions, strict=True):
                move, error = _move(totals, max(people, 1), ratio / mu / math.sqrt(fraction))
                if not move <= 1 + _SURE * error:
                    finding = f"A person {words} moves {call.name} {move:.2g} times as far as"
                    return Probe(name, "fail", f"{finding} planned.")
                furthest, roughest = max(furthest, (move, error)), max(roughest, error)
    if roughest > _ROUGHEST:
        return Probe(name, "inconclusive", "The answers are too faint beside their noise.")
    move, error = furthest
    finding = f"One person moves an answer up to {move:.2f} ± {2 * error:.2f} times the bound"
    return Probe(name, "pass", f"{finding}, and it has the planned noise.")


def _move(totals: Values, people: int, noise: float) -> tuple[float, float]:
    """The norm of one person's vector, and its standard error if that norm is 1.

    The measured `noise` is itself off by a few percent, which the error allows for.
    """
    variance = (noise / people) ** 2
    square = float(totals @ totals) / people**2 - len(totals) * variance
    error = math.sqrt(variance + len(totals) * variance**2 / 2) + 0.02 * len(totals) * variance
    return math.sqrt(max(square, 0.0)) if math.isfinite(square) else math.inf, error


def _questions_of(subject: Subject, call: _Call, people: Values) -> _Questions:
    """A later question follows from the earlier answers, so these come from ordinary people."""
    questions: _Questions = []

    def estimate(inquiry: Inquiry) -> None:
        def ask(vector: Vector[Part], fraction: float) -> Answer:
            questions.append((vector, fraction))
            return inquiry.ask(vector, fraction)

        call.query.estimate(replace(inquiry, ask=ask))

    _ask(subject, replace(call.query, estimate=estimate, keep=lambda _: None), people)
    return questions


def _answers(
    subject: Subject, call: _Call, questions: _Questions, people: Values
) -> tuple[Sequence[Values], int]:
    """On the scale at which a person's vector may have norm 1, and how many people are in them."""

    def estimate(inquiry: Inquiry) -> list[Values]:
        return [inquiry.ask(vector, share).totals * vector.scale for vector, share in questions]

    return _ask(subject, replace(call.query, estimate=estimate, keep=lambda _: None), people)


def _ask(subject: Subject, query: Query[Any], people: Values) -> tuple[Any, int]:
    """`people` has an axis for them, one for their rows, and one for a row's two numbers."""
    owners, (first, second) = np.indices(people.shape[:2])[0].ravel(), people.reshape(-1, 2).T
    scored: set[int] = set()

    def reply_to(message: Message) -> Message:
        assert silos
        own = np.flatnonzero(owners % silos.count == message.metadata.dst_node_id - FIRST_ID)

        def predictions(arrays: Any, rows: NDArray[np.int64]) -> tuple[Values, Values]:
            scored.update(owners[own[rows]].tolist())
            risks = first[own[rows]]
            by_class = np.column_stack([1 - risks, risks])
            return by_class if query.task == "classes" else risks, second[own[rows]]

        table = {"share": first[own], "amount": 1e6 * second[own], "kind": second[own]}
        records = {"predictions": predictions} if query.task else {"table": table}
        try:
            return silos.answer(message, ids=owners[own], **records)
        except Exception as error:  # As Flower does with a ClientApp that raises.
            return Message(Error(0, repr(error)), reply_to=message)

    strategy = subject.build()
    with seated(subject.silos, strategy) as silos, stopping():
        assert silos
        grid = LocalGrid(range(FIRST_ID, FIRST_ID + silos.count), lambda sent: map(reply_to, sent))
        found = ours_in(strategy)[0]._ask(grid, query, 0, None)
    return found, len(scored) if query.task else len(people)
