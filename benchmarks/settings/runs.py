"""One run of a task under the real strategies, with its silo or nodes in this process.

With a trusted server, the number of silos changes nothing, so there is one.
"""

import sys
from functools import partial
from typing import Any

import numpy as np
from flwr.app import Array, ArrayRecord, Message, RecordDict

from benchmarks.settings.layers import Arrays, Values
from benchmarks.settings.tasks import Task
from fl_dpftrl import Plan
from fl_dpftrl.silos import answer
from fl_dpftrl.simulations.network.grid import LocalGrid
from fl_dpftrl.strategies import DPFTRL, CannotLearnError, SiloDPFTRL

_FIRST_NODE = 10


def trained(task: Task, plan: Plan, seed: int, **settings: Any) -> dict[str, Values]:
    """The model that a run returns, or the initial one if it is stopped.

    `settings` are arguments of the strategy.
    """
    initial = _record(task.initial(seed))
    strategy: DPFTRL | SiloDPFTRL
    if task.local:
        grid = _grid(task.population, partial(_nodes, task))
        strategy = DPFTRL(plan, seed=seed, **settings)
    else:
        grid = _grid(1, lambda sent: [_silo(task, seed, message) for message in sent])
        strategy = SiloDPFTRL(plan, min_available_nodes=1, seed=seed, **settings)
    try:
        return _arrays(strategy.start(grid, initial).arrays)
    except CannotLearnError as error:
        print(error, file=sys.stderr)
        return _arrays(initial)


def _grid(nodes: int, respond: Any) -> LocalGrid:
    return LocalGrid(range(_FIRST_NODE, _FIRST_NODE + nodes), respond)


def _silo(task: Task, seed: int, message: Message) -> Message:
    return answer(message, ids=np.arange(task.population), gradients=task.gradients, seed=seed)


def _nodes(task: Task, sent: list[Message]) -> list[Message]:
    nodes = np.array([message.metadata.dst_node_id - _FIRST_NODE for message in sent])
    models = task.train(_arrays(sent[0].content.array_records["arrays"]), nodes)
    records = (_record({key: models[key][i] for key in models}) for i in range(len(sent)))
    return [
        Message(RecordDict({"arrays": record}), reply_to=message)
        for message, record in zip(sent, records, strict=True)
    ]


def _record(arrays: Arrays) -> ArrayRecord:
    return ArrayRecord({key: Array(values) for key, values in arrays.items()})


def _arrays(record: ArrayRecord) -> dict[str, Values]:
    return {key: array.numpy() for key, array in record.items()}
