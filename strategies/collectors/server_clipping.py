"""The server clips each node's update."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import ClassVar

import numpy as np
from flwr.app import RecordDict

from fl_dpftrl.aggregation.clipping import ClippedSum
from fl_dpftrl.mechanisms.contract import Floats
from fl_dpftrl.parts.contract import Units
from fl_dpftrl.parts.metric import Metric
from fl_dpftrl.parts.vote import was_clipped
from fl_dpftrl.strategies.model.layout import UnusableReplyError
from fl_dpftrl.strategies.run.caveats import Caveats
from fl_dpftrl.strategies.run.collector import Config, Question, Sums, Tally
from fl_dpftrl.strategies.run.state import TrainingState
from fl_dpftrl.strategies.selection.contract import Cohort
from fl_dpftrl.strategies.transport.messages import arrays_of, metrics_of

Replies = Iterable[tuple[int | str, RecordDict]]


@dataclass(frozen=True)
class ServerClipping:
    caveats: Caveats
    adds_noise: ClassVar[bool] = True

    def working_bytes(self, state: TrainingState) -> int:
        """The sum and the replies that are being added to it."""
        return (4 + (not state.layout.lossless)) * state.weights.nbytes

    def open(
        self, state: TrainingState, cohort: Cohort, config: Config, question: Question | None = None
    ) -> "_Collection | _Scores":
        if question:
            return _Scores(question, {**config, "server-round": state.round}, cohort.node_ids)
        # Flower's clipping mods read `clipping_norm`.
        ours = {"server-round": state.round + 1, "clipping_norm": state.clipping_norm}
        return _Collection(state, cohort.most, {**config, **ours}, cohort.node_ids)


@dataclass(frozen=True, repr=False)
class _Scores:
    """The server clamps what each held-out node's own evaluate handler reports."""

    question: Question
    config: Config
    node_ids: Sequence[int]

    def collect(self, replies: Replies, tally: Tally) -> Sums:
        total = np.zeros(self.question.vector.size)
        for _, content in replies:
            total += self.question.vector.sum_of(Units(np.ones(1), metrics=[metrics_of(content)]))
            tally.usable += 1
        return Sums(np.zeros(0), total)


@dataclass(frozen=True, repr=False)
class _Collection:
    state: TrainingState
    most_replies: int
    config: Config
    node_ids: Sequence[int]

    def collect(self, replies: Replies, tally: Tally) -> Sums:
        state, limit, vector = self.state, self.state.clipping_norm, self.state.vector
        updates = ClippedSum(state.sent_weights(), limit, self.most_replies)
        parts, models, tally.clipped = np.zeros(vector.size), self._read(replies, tally), 0
        names = [part.name for part in vector.parts if isinstance(part, Metric)]
        while batch := list(islice(models, updates.batch_size)):
            norms, reported = [], []
            measured = updates.add_all([model for _, model, _ in batch])
            for (node, _, metrics), norm in zip(batch, measured, strict=True):
                if math.isnan(norm):
                    tally.reject(node, "the update holds NaN or infinity")
                    continue
                norms.append(norm / limit)
                reported.append(metrics)
                tally.usable += 1
                tally.clipped += was_clipped(norm / limit, metrics)
                tally.clipped_norms += min(norm, limit)
                tally.not_numbers |= {
                    x for x in names if not isinstance(metrics.get(x), int | float)
                }
                if tally.on_usable:
                    tally.on_usable(node, metrics)
            if vector.parts:
                parts += vector.sum_of(Units.of_updates(norms, reported))
            del batch, _  # Before the next replies arrive.
        return Sums(updates.total, parts)

    def _read(
        self, replies: Replies, tally: Tally
    ) -> Iterator[tuple[int | str, list[Floats], Mapping[str, object]]]:
        wanted = self.state.vector.parts or tally.on_usable
        for node, content in replies:
            try:
                metrics = metrics_of(content) if wanted else {}
                yield node, self.state.layout.read(arrays_of(content)), metrics
            except UnusableReplyError as error:
                tally.reject(node, str(error))
