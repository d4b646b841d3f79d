"""Each held-out row's predictions, in the same slots that gradients get."""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from fl_dpftrl.aggregation.randomness import derive
from fl_dpftrl.mechanisms.contract import Doubles
from fl_dpftrl.silos import generators
from fl_dpftrl.silos.choosing import People
from fl_dpftrl.silos.computing import slots
from fl_dpftrl.silos.computing.sources import CHUNK_ROWS, Arrays, Function, guarded
from fl_dpftrl.silos.own_log import NOT_COVERED, log
from fl_dpftrl.silos.protocol import Request

Predictions: TypeAlias = Function

_CALL_ROWS = 32


def predict(
    predictions: Predictions,
    arrays: Arrays,
    request: Request,
    groups: Sequence[People],
    key: bytes,
) -> dict[int, Doubles]:
    """For each row, its observed value and then its predictions. A failure is NaN."""
    ask = guarded(predictions, arrays, key)
    found, errors = dict[int, Doubles](), list[Exception]()

    def lines(call: slots.Call) -> Doubles:
        if not call.shared:
            generators.seed(derive(key, "call", call.tags[0], len(call.tags)))
        predicted, observed = ask(call)
        if not len(predicted) == len(observed) == len(call.rows):
            raise ValueError(
                "predictions must return a predicted and an observed value for each row."
            )
        predicted = np.asarray(predicted, float).reshape(len(call.rows), -1)
        return np.column_stack([np.asarray(observed, float).reshape(len(call.rows)), predicted])

    with generators.restored(), np.errstate(all="ignore"):
        for people in groups:
            each = people.rows.shape[1]

            def shared(call: slots.Call, each: int = each) -> tuple[Doubles, slots.Mask]:
                values = lines(call)
                values = values.reshape(len(values) // each, each, -1)
                return values, np.asarray(np.isfinite(values).all(axis=(1, 2)))

            width = slots.width(request.expected_units, _CALL_ROWS, CHUNK_ROWS)
            for some, places, values in slots.together(people, width, shared, lambda _: None):
                try:
                    if values is not None:
                        own = np.concatenate(values[places])
                        found.update(zip(some.rows.ravel().tolist(), own, strict=True))
                        continue
                    for call, own in slots.apart(some, CHUNK_ROWS, lines, lambda _: None):
                        found.update(zip(call.rows.tolist(), own, strict=True))
                except Exception as error:
                    errors.append(error.with_traceback(None) if errors else error)
    if errors:
        log.warning(
            "%s predictions failed for %d people.", NOT_COVERED, len(errors), exc_info=errors[0]
        )
    failed = np.full(2, np.nan)
    return {
        row: found.get(row, failed) for people in groups for row in people.rows.ravel().tolist()
    }
