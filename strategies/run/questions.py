"""Statistics and scores, on the run's one path. Each answer is stored before it is shown."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np
from flwr.app import ArrayRecord

from fl_dpftrl import checks
from fl_dpftrl.aggregation.noise import NoiseStream
from fl_dpftrl.aggregation.randomness import new_key
from fl_dpftrl.files.checked import digest_of
from fl_dpftrl.mechanisms.independent import Independent
from fl_dpftrl.parts.contract import Part
from fl_dpftrl.parts.vector import Vector
from fl_dpftrl.plans.plan import Plan
from fl_dpftrl.questions.asking import Answer, Inquiry
from fl_dpftrl.strategies.run.collector import Collection, Config, Question, Reply, Tally
from fl_dpftrl.strategies.run.run import Run
from fl_dpftrl.strategies.run.state import TrainingState, config_for
from fl_dpftrl.strategies.selection.history import Nodes

T = TypeVar("T")
Connected = Callable[[TrainingState, Question], Nodes]
Send = Callable[[Question, Collection], Iterable[Reply]]

_ARGUMENT = {"statistics": "statistics", "scores": "holdout"}


def budget_of(plan: Plan, kind: str) -> float:
    return plan._statistics_mu if kind == "statistics" else plan._scores_mu


def left_of(plan: Plan, notes: Mapping[str, Any], kind: str) -> float:
    """The share of that budget which no call has taken."""
    taken = sum(call["share"] for call in notes.get("calls", ()) if call["kind"] == kind)
    return 1 - taken if budget_of(plan, kind) else 0.0


@dataclass(frozen=True)
class Query(Generic[T]):
    """What a call of `describe` or `score` wants. `subject` stands for its arguments."""

    kind: str
    share: float
    subject: str
    estimate: Callable[[Inquiry], T]
    keep: Callable[[T], Any]
    """Gives what the run stores of the result."""
    models: Sequence[ArrayRecord] = ()
    task: str = ""

    def inquiry(self, plan: Plan, ask: Callable[[Vector[Part], float], Answer]) -> Inquiry:
        if not (budget := budget_of(plan, self.kind)):
            raise ValueError(
                f"The plan has no budget for {self.kind}. Make it with {_ARGUMENT[self.kind]}=0.2, "
                "for instance."
            )
        share = checks.real("share", self.share, above=0, at_most=1)
        population = (plan.population or 0) * (plan.holdout if self.kind == "scores" else 1)
        return Inquiry(ask, budget * share**0.5, population)

    def unanswered(self, plan: Plan) -> T:
        """A result of the right form, from the arguments alone."""

        def ask(vector: Vector[Part], _: float) -> Answer:
            return Answer(np.zeros(vector.size), np.ones(vector.size))

        return self.estimate(self.inquiry(plan, ask))


class Call(Generic[T]):
    """It takes its whole share with its first answer.

    A call that broke off goes on from its stored answers, and with a folder, so does one that has
    ended.
    """

    def __init__(self, run: Run, query: Query[T], config: Config) -> None:
        self._run, self._query, self._config = run, query, config
        self._asked, self._fractions = 0, 0.0
        subject = digest_of(ascii((query.subject, sorted(config.items()))).encode())
        self._entry: dict[str, Any] = {"kind": query.kind, "share": query.share}
        self._entry |= {"subject": subject, "answers": []}
        self._place: int | None = None

    def make(self, state: TrainingState, connected: Connected, send: Send) -> T:
        query = self._query

        def ask(vector: Vector[Part], fraction: float) -> Answer:
            self._asked, self._fractions = self._asked + 1, self._fractions + fraction
            checks.real("The fractions of a call", self._fractions, above=0, at_most=1 + 1e-9)
            if self._asked > len(self._entry["answers"]):
                self._answer(state, vector, query.share * fraction, connected, send)
            stored = self._entry["answers"][self._asked - 1]
            if stored["vector"] != vector.digest:
                raise RuntimeError(
                    f"Another version of fl-dpftrl began this call for {query.kind}."
                )
            return Answer(np.array(stored["totals"]), stored["noise"] / vector.scale)

        inquiry = query.inquiry(state.plan, ask)
        self._find(state)
        result = query.estimate(inquiry)
        if "result" not in self._entry:
            self._store(state, result=query.keep(result))
        return result

    def _find(self, state: TrainingState) -> None:
        ours = self._entry
        for place, call in enumerate(state.notes.get("calls", ())):
            same = all(call[name] == ours[name] for name in ("kind", "share", "subject"))
            if same and (self._run.store.path or "result" not in call):
                self._place, self._entry = place, dict(call)
                return
        if ours["share"] > (left := left_of(state.plan, state.notes, ours["kind"])) + 1e-9:
            raise ValueError(
                f"This call asks for share={ours['share']:g} of the plan's budget for "
                f"{ours['kind']}, and earlier calls have left {max(left, 0):.3g}. Nothing was "
                "sent. To ask several times, give each call a smaller share."
            )

    def _answer(
        self,
        state: TrainingState,
        vector: Vector[Part],
        share: float,
        connected: Connected,
        send: Send,
    ) -> None:
        run, kind = self._run, self._entry["kind"]
        noise = state.plan._question_noise(kind, share, vector.size)
        # A question that broke off stands, unless another call has since asked a later one.
        last = state.notes.get("questions", 0)
        number = last if self._entry.get("number") == last else last + 1
        question, tally = Question(kind, number, share, vector, self._query.task), Tally()
        cohort = run.select(state, lambda: connected(state, question), question=True)
        collection = run.collector.open(state, cohort, config_for(state, self._config), question)
        if not run.collector.adds_noise:  # The silos charge it before the server hears of it.
            self._store(state, number=number)
        sums = run.sum_of(collection, send(question, collection), tally)
        if cohort.present and not state.history:  # Under new ids, these nodes could train too.
            run.order.note(scored=[node.hex() for node in cohort.present])
            state.history.present = cohort.present
        noisy = sums.parts * vector.scale
        if run.collector.adds_noise:
            seed = run.settings.seed
            seed = None if seed is None else int.from_bytes(new_key(seed, "question", number))
            stream = NoiseStream(Independent(1), vector.size, np.float64, seed=seed)
            noisy = stream.added_to(noisy, noise)
        answer = {
            "vector": vector.digest,
            "totals": (noisy / vector.scale).tolist(),
            "noise": sums.noise or noise,
        }
        self._store(state, number, number=None, answers=[*self._entry["answers"], answer])

    def _store(self, state: TrainingState, answered: int = 0, /, **changes: Any) -> None:
        self._entry = self._entry | changes
        calls = list(state.notes.get("calls", ()))
        self._place = len(calls) if self._place is None else self._place
        calls[self._place : self._place + 1] = [self._entry]
        numbers = state.notes.get("questions", 0), answered, self._entry.get("number") or 0
        self._run.order.note(calls=calls, questions=max(numbers))
