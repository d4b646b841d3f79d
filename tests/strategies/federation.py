"""Small federations whose nodes answer as a test tells them to."""

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict

from fl_dpftrl import make_plan
from fl_dpftrl.simulations.network.grid import LocalGrid
from fl_dpftrl.strategies import DPFTRL
from fl_dpftrl.strategies.transport import grids


def record(**arrays):
    return ArrayRecord({key: Array(np.asarray(value)) for key, value in arrays.items()})


def zeros(size=4, dtype=np.float64):
    return record(w=np.zeros(size, dtype))


def values(arrays):
    return {key: array.numpy() for key, array in arrays.items()}


def flat(arrays):
    return np.concatenate([array.numpy().ravel() for array in arrays.values()])


def reply_with(message, arrays, **metrics):
    content = {"arrays": arrays, "metrics": MetricRecord({"num-examples": 1, **metrics})}
    return Message(RecordDict(content), reply_to=message)


def reply(message, update=0.0, **metrics):
    """Answer with what was sent plus `update`: one value for all arrays, or one for each key."""
    sent = values(message.content["arrays"])
    updates = update if isinstance(update, dict) else dict.fromkeys(sent, update)
    arrays = {key: (x + updates.get(key, 0)).astype(x.dtype) for key, x in sent.items()}
    return reply_with(message, record(**arrays), **metrics)


def round_of(message):
    return message.content["config"]["server-round"]


def learn(message):
    """An update that depends on the node and on the model."""
    node = message.metadata.dst_node_id
    target = {
        key: np.random.default_rng(node).normal(size=x.shape) - x
        for key, x in values(message.content["arrays"]).items()
        if x.dtype.kind == "f"
    }
    return reply(message, {key: 0.3 * step for key, step in target.items()}, loss=node % 5)


class Nodes(LocalGrid):
    """Nodes 10, 11 and so on. `answer` returns a reply, a list of them, or None."""

    def __init__(self, count, answer=reply):
        super().__init__(range(10, 10 + count), self._respond_all)
        self.answer = answer
        self.sent = []
        setattr(self, grids._FOUND, None)  # Looking for a SuperLink scans the whole heap.

    def _respond_all(self, messages):
        self.sent += [(round_of(m), m.metadata.dst_node_id) for m in messages]
        for message in messages:
            answers = self.answer(message)
            yield from answers if isinstance(answers, list) else filter(None, [answers])

    def rounds_of(self, node):
        return [t for t, other in self.sent if other == node]


def plan_of(rounds=6, min_separation=2, mechanism="blt", **options):
    budget = {} if "noise_multiplier" in options else {"epsilon": 2.0}
    return make_plan(
        rounds=rounds,
        min_separation=min_separation,
        mechanism=mechanism,
        delta=1e-5,
        **(budget | options),
    )


def noiseless(rounds=1, min_separation=1):
    return plan_of(rounds, min_separation, "independent", noise_multiplier=0)


def strategy_of(plan=None, kind=DPFTRL, **options):
    defaults = {"clipping_norm": 1.0, "num_sampled_clients": 2, "cohort_timeout": 0}
    defaults["safeguards"] = False  # So few nodes, with such updates, would not be let train.
    return kind(plan or plan_of(), **(defaults | options))


def train(strategy, grid, arrays=None, **options):
    return strategy.start(grid, arrays or zeros(), timeout=0, **options)


def models_of(strategy, grid, arrays=None, **options):
    """The model at the start and after each round, one flat row each."""
    seen = []
    train(strategy, grid, arrays, evaluate_fn=lambda _, a: seen.append(flat(a)), **options)
    return np.array(seen, np.float64)


def configure(strategy, grid, arrays=None):
    """Open the next round as a user's own loop would, and return its pushed messages."""
    arrays = arrays or strategy.arrays or zeros()
    messages = strategy.configure_train(strategy.next_round, arrays, ConfigRecord(), grid)
    grid.push_messages(messages)
    return messages
