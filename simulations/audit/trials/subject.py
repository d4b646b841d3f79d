"""The strategy under audit, and what its scripted nodes answer.

Under a plan that protects records, what the audit says of a node holds for a person in a silo.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from typing import TypeAlias

import numpy as np
from flwr.app import ArrayRecord, Error, Message, MetricRecord, RecordDict
from flwr.serverapp.strategy import Strategy
from scipy import stats

from fl_dpftrl.rules.turns import Turns
from fl_dpftrl.simulations.audit.trials.stand_in import StandInModel, Values

MAX_ROUNDS, MAX_COHORT, MAX_POPULATION = 2048, 10_000, 1_000_000
FIRST_ID = 2  # 1 is the SuperLink.
OVERSIZED = 1e9
MOST_SEATS = 1000  # Each needs a direction of its own, so memory grows with their square.


@dataclass(frozen=True, eq=False)
class Reply:
    """What a node answers: the model that it was sent plus `update`, `copies` times over."""

    update: Values | float = 0.0
    num_examples: int = 1
    copies: int = 1
    raises: bool = False


Answer: TypeAlias = Callable[[int, int, int], Reply | None]
"""From the round, a node's place among those asked and its id, to its reply. None is silence."""


def everyone(reply: Reply | None) -> Answer:
    return lambda t, place, node: reply


@dataclass(frozen=True)
class Silos:
    answer: Callable[..., Message]
    """Called as `fl_dpftrl.silos.answer` is, with a message, `ids` and `gradients`."""
    count: int
    rows: int = 1
    """For each person."""
    in_consortium: bool = False
    colluders: int = 0
    """How many of them side with the server."""


@dataclass(frozen=True)
class Subject:
    """The strategy under audit, and what scouting has found out about it."""

    build: Callable[[], Strategy]
    model: StandInModel
    metrics: Mapping[str, float]
    population: int
    """The nodes connected in the first round."""
    crowd: int
    """The nodes connected in each later round."""
    rounds: int = 0
    """0 leaves the number of rounds to the strategy."""
    cohort: int = 0
    first_step: int = 0
    """The first round that moves the model."""
    looks: int = 0
    """The most calls to the grid between two batches of messages, when nothing is lacking."""
    absent: Reply | None = None
    """How a node contributes nothing: with no reply, or else with a zero update."""
    size: float = OVERSIZED
    """The norm of the update that moves the model most."""
    turns: Turns | None = None
    """The groups and coins that the strategy's plan states, if it has such a plan."""
    holdout: float = 0.0
    """The share of the units that such a plan keeps from training."""
    silos: Silos | None = None

    @property
    def secret(self) -> bool:
        return self.turns is not None and self.turns.probability < 1

    @cached_property
    def seats(self) -> int:
        """The canaries in one run. A draw on coins nearly always fills them."""
        filled = int(stats.poisson.ppf(0.01, self.cohort)) if self.secret else self.cohort
        return min(max(filled, 1), MOST_SEATS)

    @property
    def steerable(self) -> bool:
        """Whether the strategy runs with just a cohort connected, which leaves it no choice."""
        return self.crowd == self.cohort

    def evaluation(self) -> RecordDict:
        return RecordDict({"metrics": MetricRecord({**self.metrics, "num-examples": 1})})

    def contents(self, sent: Values) -> Callable[[Reply], RecordDict | Error]:
        """What a node that was sent this model returns. Equal replies share their records."""

        @cache
        def records(reply: Reply) -> dict[str, ArrayRecord | MetricRecord]:
            values = (sent + reply.update).astype(np.float32)
            if values[0] == sent[0]:  # Flower's clipping divides by the norm, so avoid exactly 0.
                values[0] += max(abs(np.spacing(values[0])), 1e-15)
            metrics = MetricRecord({**self.metrics, "num-examples": reply.num_examples})
            return {"arrays": self.model.record(values), "metrics": metrics}

        return lambda reply: (
            Error(0, "scripted") if reply.raises else RecordDict({**records(reply)})
        )
