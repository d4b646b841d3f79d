"""A silo's records, and the sum that a request asks of them. That sum has no noise yet."""

import json
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from flwr.app import ArrayRecord, Message
from numpy.typing import NDArray

from fl_dpftrl import checks
from fl_dpftrl.aggregation.randomness import derive, new_key
from fl_dpftrl.mechanisms.contract import Doubles
from fl_dpftrl.parts.cells import column_of
from fl_dpftrl.parts.contract import Part, Units
from fl_dpftrl.parts.norms import Balance
from fl_dpftrl.parts.source import MOST_MODELS
from fl_dpftrl.parts.vector import Vector
from fl_dpftrl.silos import choosing, findings, protocol
from fl_dpftrl.silos.computing.predicting import Predictions, model_of, predict
from fl_dpftrl.silos.computing.sources import Arrays, Gradients, WrongSetupError, source_of
from fl_dpftrl.silos.computing.summing import GradientSum

# Totals are taken over so many rows at a time, which bounds their rounding and their memory.
_ROWS_AT_A_TIME = 1 << 16
_NEEDS = {"round": "gradients", "statistics": "table", "scores": "predictions"}


@dataclass(frozen=True)
class Task:
    request: protocol.Request
    vector: Vector[Part]
    models: list[Arrays]

    @classmethod
    def of(cls, message: Message, request: protocol.Request) -> Self:
        names = ["arrays", *(f"arrays-{n}" for n in range(1, len(message.content)))]
        records = (message.content.get(name) for name in names)
        models: list[Arrays] = [
            {key: x.numpy() for key, x in record.items()}
            for record in records
            if isinstance(record, ArrayRecord)
        ]
        checks.whole("The number of models", len(models), at_least=0, at_most=MOST_MODELS)
        # Values of no width cost a message nothing, however many there are.
        if not all(getattr(x, "itemsize", 0) for model in models for x in model.values()):
            raise ValueError("The request has an array that holds no numbers.")
        if request.kind != "statistics" and not (models and models[0].keys() >= {*request.keys}):
            raise ValueError("The request lacks the model's arrays.")
        try:
            task = cls(request, Vector[Part].of_json(json.loads(request.vector)), models)
            if task.columns and request.kind != "statistics":
                raise ValueError("Only a request for statistics may name columns.")
            # A part that raised only for a drawn person would tell the server of that person.
            if request.kind == "round":
                task.vector.sum_of(Units.of_updates([1.0]))
        except (TypeError, LookupError, ArithmeticError, RecursionError) as error:
            raise ValueError(f"The request's parts are malformed: {error!r:.200}") from None
        return task

    @property
    def columns(self) -> set[str]:
        return {name for part in self.vector.parts for name in getattr(part, "columns", ())}

    @property
    def size(self) -> int:
        return sum(self.models[0][key].size for key in self.request.keys) + self.vector.size


@dataclass(frozen=True, repr=False)
class Records:
    """The arguments of `answer`."""

    ids: Collection[Any]
    gradients: Gradients | None
    table: Any
    predictions: Predictions | None
    max_epsilon: float | None
    max_rows: int
    seed: int | None

    def __post_init__(self) -> None:
        checks.whole("max_rows", self.max_rows)
        if self.seed is not None:
            checks.whole("seed", self.seed, at_least=0)

    def check_epsilon(self, epsilon: float) -> None:
        if self.max_epsilon is None:
            return
        if not epsilon <= (limit := checks.real("max_epsilon", self.max_epsilon, above=0)):
            raise ValueError(
                f"The server's plan has epsilon {epsilon}, and this silo accepts at most "
                f"{limit:g}. Lower the plan's epsilon, or raise the silo's max_epsilon."
            )

    def check(self, task: Task) -> None:
        """Refuse what is wrong whatever the records hold."""
        request = task.request
        if getattr(self, needed := _NEEDS[request.kind]) is None:
            raise ValueError(f"This message needs answer(message, ids=..., {needed}=...).")
        choosing.check_ids(self.ids, request)
        if request.kind == "statistics":
            self._columns(task)

    def check_keys(self, task: Task) -> None:
        """An adapter refuses arrays that are not its model's. A function is only tried on rows."""
        if self.gradients is not None and task.request.kind == "round":
            with source_of(
                self.gradients, task.models[0], task.request, len(self.ids), new_key(None)
            ):
                pass
        if self.predictions is not None and task.request.kind == "scores":
            for arrays in task.models:
                with model_of(self.predictions, arrays, task.request, len(self.ids), new_key(None)):
                    pass

    def total(self, task: Task) -> Doubles:
        """The clipped gradients' sum, if it is a round, and then the parts' totals."""
        request = task.request
        label = request.server_round if request.kind == "round" else request.vector
        key, table = new_key(self.seed, "silo", label), choosing.Table.of(self.ids, request)
        if request.kind == "round":
            return self._gradients(task, table, key)
        total = np.zeros(task.vector.size)
        every = (
            self._cells(task, table)
            if request.kind == "statistics"
            else self._scored(task, table, key)
        )
        for units in every:
            total += task.vector.sum_of(units)
        return total

    def rehearse(self, task: Task) -> protocol.Findings:
        if self.gradients is None or task.request.kind != "round":
            return protocol.Findings()
        try:
            return findings.rehearse(task.request, task.models[0], self.ids, self.gradients)
        except WrongSetupError as error:
            return protocol.Findings((str(error),))

    def _gradients(self, task: Task, table: choosing.Table, key: bytes) -> Doubles:
        assert self.gradients is not None
        request, arrays = task.request, task.models[0]
        balance = next((part for part in task.vector.parts if isinstance(part, Balance)), None)
        total = GradientSum(request, arrays, balance)
        with source_of(
            self.gradients, arrays, request, len(self.ids), derive(key, "model")
        ) as source:
            drawn, secrets = choosing.draw(table, request, derive(key, "coins"))
            for people in choosing.rows_of(
                table, drawn, secrets, self.max_rows, derive(key, "rows")
            ):
                total.add(source, people)
        findings.log_failures(table, total)
        if not task.vector.parts:
            return total.flat()
        return np.concatenate([total.flat(), task.vector.sum_of(total.units)])

    def _cells(self, task: Task, table: choosing.Table) -> Iterator[Units]:
        """Everyone, with all of their rows."""
        columns, has_id = self._columns(task), table.owners >= 0
        weights = has_id / np.bincount(table.owners + 1)[table.owners + 1]
        for start in range(0, len(weights), _ROWS_AT_A_TIME):
            rows = slice(start, start + _ROWS_AT_A_TIME)
            yield Units(weights[rows], columns={name: x[rows] for name, x in columns.items()})

    def _scored(self, task: Task, table: choosing.Table, key: bytes) -> Iterator[Units]:
        assert self.predictions is not None
        held, secrets = choosing.draw(table, task.request, derive(key, "coins"))
        groups = list(choosing.rows_of(table, held, secrets, self.max_rows, derive(key, "rows")))
        rows = len(self.ids)
        found = [
            predict(self.predictions, arrays, task.request, rows, groups, derive(key, "model", n))
            for n, arrays in enumerate(task.models)
        ]
        # Rows go together only with lines as long as their own, so none changes another's meaning.
        alike = defaultdict[tuple[int, ...], list[tuple[int, float]]](list)
        for people in groups:
            for row in people.rows.ravel().tolist():
                alike[tuple(len(own[row]) for own in found)].append((row, 1 / people.rows.shape[1]))
        for weighted in alike.values():
            for start in range(0, len(weighted), _ROWS_AT_A_TIME):
                some, weights = zip(*weighted[start : start + _ROWS_AT_A_TIME], strict=True)
                lines = [np.array([own[row] for row in some]) for own in found]
                predicted = [own[:, 1:] for own in lines]
                yield Units(np.array(weights), predicted=predicted, observed=lines[0][:, 0])

    def _columns(self, task: Task) -> dict[str, NDArray[Any]]:
        columns = {name: column_of(self.table, name) for name in sorted(task.columns)}
        for name, cells in columns.items():
            if len(cells) != len(self.ids):
                raise ValueError(f"ids and the column {name!r:.80} differ in length.")
        return columns
