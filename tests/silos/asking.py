"""The server's side of one round, without a strategy."""

from contextlib import nullcontext

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, Metadata, RecordDict

from fl_dpftrl.silos import answer, choosing
from fl_dpftrl.silos.computing.forms import Dense
from fl_dpftrl.silos.computing.predicting import predict
from fl_dpftrl.silos.computing.sources import Adapter, Source
from fl_dpftrl.silos.protocol import Request, read_rehearsal, read_sum
from fl_dpftrl.silos.sealing import Opener

OPENER = Opener()
# Every record in every round, and a norm that clips nothing.
EVERYONE = {
    "server_round": 1,
    "clipping_norm": 1e6,
    "groups": 1,
    "probability": 1.0,
    "group_key": bytes(range(32)),
    "epsilon": 2.0,
    "delta": 1e-5,
    "most_units": 100_000,
    "expected_units": 512,
    "reply_key": OPENER.public_key,
}


def request_of(keys=("w",), **options):
    return Request(**EVERYONE | options, keys=tuple(keys))


def message_with(arrays, config):
    if not isinstance(arrays, ArrayRecord):
        arrays = ArrayRecord({key: Array(np.asarray(x)) for key, x in arrays.items()})
    content = RecordDict({"arrays": arrays, "config": ConfigRecord(config)})
    return Message(content=content, metadata=Metadata(1, "m", 1, 10, "", "1", 0.0, 1e10, "train"))


def sum_of(arrays, ids, gradients, *, keys=None, silo=None, **options):
    """The flat sum that the server reads. `silo` has arguments of `answer`."""
    keys = list(keys or arrays)
    request = request_of(keys, **options)
    message = message_with(arrays, request.entries())
    size = sum(np.prod(message.content["arrays"][key].shape, dtype=int) for key in keys)
    reply = answer(message, ids=ids, gradients=gradients, **silo or {})
    return read_sum(reply.content, OPENER, size)


def rehearsal_of(arrays, ids, gradients, **options):
    message = message_with(arrays, request_of(arrays, rehearsal=True, **options).entries())
    return read_rehearsal(answer(message, ids=ids, gradients=gradients).content, OPENER)


def predicted_by(arrays, ids, predictions, task, **options):
    """By row, the observed value and then the predictions, when as good as everyone is held out."""
    held_out = {"kind": "scores", "task": task, "holdout": 1 - 1e-12, "holdout_key": bytes(32)}
    request, key = request_of((), **held_out | options), bytes(32)
    table = choosing.Table.of(ids, request)
    groups = list(choosing.rows_of(table, *choosing.draw(table, request, key), 64, key))
    arrays = {name: x.numpy() for name, x in message_with(arrays, {}).content["arrays"].items()}
    return predict(predictions, arrays, request, len(ids), groups, key)


def lines_of(arrays, predictions, task, rows):
    found = predicted_by(arrays, list(range(rows)), predictions, task)
    return np.array([found[row] for row in range(rows)])


def clipped_sum(gradients, ids, clipping_norm):
    """The expected sum, given one flat gradient for each row."""
    gradients, ids = np.asarray(gradients, np.float64), np.asarray(ids)
    means = [gradients[ids == person].mean(0) for person in np.unique(ids)]
    return sum(x * clipping_norm / max(clipping_norm, np.linalg.norm(x)) for x in means)


class Stored:
    """A `gradients` that looks each row's gradient up, and remembers what it was asked."""

    def __init__(self, values, raises=()):
        self.values, self.raises, self.calls = np.asarray(values), set(raises), []
        self.arrays = {"w": np.zeros(self.values.shape[1:], np.float32)}

    def __call__(self, arrays, rows):
        self.calls.append(rows.tolist())
        if self.raises & set(rows.tolist()):
            raise KeyError("Jane Doe")
        return {"w": self.values[rows]}

    def sum(self, ids=None, **options):
        self.calls.clear()
        return sum_of(self.arrays, range(len(self.values)) if ids is None else ids, self, **options)

    @property
    def asked(self):
        return {row for call in self.calls for row in call}


class Adapted(Adapter):
    """An adapter for one array, whose gradients are `function(rows)`."""

    def __init__(self, rows, function):
        self.rows, self.function = rows, function

    def __len__(self):
        return self.rows

    def open(self, arrays, keys, key):
        return nullcontext(Source(lambda call: {"w": Dense(self.function(call.rows))}, 8, 8))


def drawn(ids, **options):
    """The rows that one round asks for."""
    stored = Stored(np.ones((len(ids), 1)))
    stored.sum(ids, **options)
    return sorted(stored.asked)
