"""Each held-out row's predictions, in the same slots that gradients get."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
from scipy import special

from fl_dpftrl.aggregation.randomness import derive
from fl_dpftrl.mechanisms.contract import Doubles
from fl_dpftrl.silos import generators
from fl_dpftrl.silos.choosing import People
from fl_dpftrl.silos.computing import slots, sources
from fl_dpftrl.silos.computing.sources import Arrays, Function, WrongSetupError
from fl_dpftrl.silos.own_log import NOT_COVERED, log
from fl_dpftrl.silos.protocol import Request

Scale: TypeAlias = Literal["logits", "probabilities", "unknown"]

_NEEDS = {
    "binary": "one or two values for each row",
    "classes": "a value for each class in each row",
    "regression": "one value for each row",
}


class Outputs(NamedTuple):
    """The first axis of both arrays is the rows."""

    predicted: Any
    observed: Any
    scale: Scale


@dataclass(frozen=True)
class Model:
    """Like a `sources.Source`. `made_up` is what it gives for a row that is nobody's."""

    outputs: Callable[[slots.Call], Outputs]
    chunk_rows: int = sources.CHUNK_ROWS
    overhead: float = sources.CALL_ROWS
    made_up: Outputs | None = None


class Predictor(ABC):
    """A framework's model and data set."""

    @abstractmethod
    def __len__(self) -> int:
        """The number of rows."""

    @abstractmethod
    def open(self, arrays: Arrays, key: bytes) -> AbstractContextManager[Model]:
        """As `Adapter.open`."""


Predictions: TypeAlias = Predictor | Function


@contextmanager
def model_of(
    predictions: Predictions, arrays: Arrays, request: Request, rows: int, key: bytes
) -> Iterator[Model]:
    """What entering this raises depends on no record."""
    with generators.restored(), _opened(predictions, arrays, rows, derive(key, "adapter")) as model:
        if model.made_up:
            _lines(model.made_up, 1, request.task)
        yield model


def predict(
    predictions: Predictions,
    arrays: Arrays,
    request: Request,
    rows: int,
    groups: Sequence[People],
    key: bytes,
) -> dict[int, Doubles]:
    """For each row, its observed value and then its predictions. A failure is NaN."""
    found, failures = dict[int, Doubles](), list[Exception]()
    failed = np.full(2, np.nan)
    with model_of(predictions, arrays, request, rows, key) as model, np.errstate(all="ignore"):
        # Probabilities are taken at the call's shape too, since NumPy also rounds by place.
        def lines(call: slots.Call) -> Doubles:
            return _lines(model.outputs(call), len(call.rows), request.task)

        def shared(each: int, call: slots.Call) -> tuple[Doubles, slots.Mask]:
            values = lines(call).reshape(len(call.rows) // each, each, -1)
            return values, np.asarray(np.isfinite(values[..., 1:]).all(axis=(1, 2)))

        def own(call: slots.Call) -> Doubles:
            try:
                return lines(call)
            except Exception as error:
                if len(call.rows) > 1:
                    raise
                failures[:] = failures or [error]
                return failed[None]

        width = slots.width(request.expected_units, model.overhead, model.chunk_rows)
        for people in groups:
            compute = partial(shared, people.rows.shape[1])
            for some, places, values in slots.together(people, width, compute, lambda _: None):
                if values is None:
                    for call, alone in slots.apart(some, model.chunk_rows, own, lambda _: None):
                        found.update(zip(call.rows.tolist(), alone, strict=True))
                else:
                    theirs = np.concatenate(values[places])
                    found.update(zip(some.rows.ravel().tolist(), theirs, strict=True))
    if unusable := sum(not _is_usable(line.tolist(), request.task) for line in found.values()):
        log.warning(
            "%s %d of %d held-out rows are not scored: they raised, hold NaN, or have a "
            "probability or a label that is out of range. Classes are numbered from 0.",
            *(NOT_COVERED, unusable, len(found)),
            exc_info=failures[0] if failures else None,
        )
    return found


def _opened(
    predictions: Predictions, arrays: Arrays, rows: int, key: bytes
) -> AbstractContextManager[Model]:
    if isinstance(predictions, Predictor):
        sources.check_length(predictions, rows)
        return predictions.open(arrays, key)
    ask = sources.guarded("predictions", predictions, arrays, key)

    def outputs(call: slots.Call) -> Outputs:
        pair = ask(call)
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise WrongSetupError("predictions must return the predicted and the observed values.")
        return Outputs(pair[0], pair[1], "probabilities")

    return nullcontext(Model(outputs))


def _lines(outputs: Outputs, rows: int, task: str) -> Doubles:
    predicted, observed = (np.array(x, float) for x in outputs[:2])
    if not predicted.shape[:1] == observed.shape[:1] == (rows,):
        raise WrongSetupError("predictions must give a predicted and an observed value a row.")
    is_a_line = sum(size != 1 for size in predicted.shape[1:]) <= 1
    predicted, observed = predicted.reshape(rows, -1), observed.reshape(rows, -1)
    width = predicted.shape[1]
    if not is_a_line or not 0 < width <= {"regression": 1, "binary": 2}.get(task, width):
        raise WrongSetupError(f"For the task {task!r}, the model must give {_NEEDS.get(task)}.")
    if observed.shape[1] == width > 1:  # One-hot. NaN makes it no label.
        observed = np.where(observed.max(1) > 0, observed.argmax(1), np.nan)[:, None]
    if observed.shape[1] != 1:
        raise WrongSetupError("A row's target must be one number, or one-hot.")
    if task != "regression":
        predicted = _probabilities(predicted, outputs.scale)
    return np.column_stack([observed, predicted[:, 1:] if task == "binary" else predicted])


def _probabilities(values: Doubles, scale: Scale) -> Any:
    """One for each class. A single value is that of the second of two."""
    if scale == "unknown":
        raise WrongSetupError(
            "The model's last operations do not show whether it gives logits or probabilities. "
            'Give the adapter\'s predictions outputs="logits" or outputs="probabilities".'
        )
    if values.shape[1] > 1:
        return special.softmax(values, axis=1) if scale == "logits" else values
    second = special.expit(values) if scale == "logits" else values
    return np.column_stack([1 - second, second])


def _is_usable(line: list[float], task: str) -> bool:
    if task == "regression":
        return all(map(math.isfinite, line))
    return line[0] in range(max(2, len(line) - 1)) and all(0 <= p <= 1 for p in line[1:])
