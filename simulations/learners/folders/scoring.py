"""Scores a model with the ClientApp's own `evaluate` handler."""

from collections import defaultdict
from numbers import Real
from typing import Any

from flwr.app import ArrayRecord, Error, RecordDict

from fl_dpftrl.simulations.learners.apps.nodes import COUNTS, AppNodes, Form
from fl_dpftrl.simulations.learners.contract import Scores
from fl_dpftrl.simulations.network.nodes import Node
from fl_dpftrl.simulations.user_functions import BrokenAppError, harmless

_NODES_FOR_A_CURVE = 50


class NodeScores:
    """The mean of the nodes' metrics, weighed by their examples, as FedAvg takes it.

    Every model is scored by the same nodes: those that could score the `first` one.
    """

    def __init__(self, nodes: AppNodes, form: Form, first: ArrayRecord, count_key: str) -> None:
        self._nodes, self._form, self._counts = nodes, form, (count_key, *COUNTS)
        reports = {each: self._report(each, 0, first) for each in range(nodes.count)}
        errors = [report for report in reports.values() if isinstance(report, str)]
        self._scorers = [each for each, report in reports.items() if not isinstance(report, str)]
        if not self._scorers:
            raise BrokenAppError(
                "The ServerApp has no evaluate_fn that gives a score, and every call of the "
                "ClientApp's evaluate handler failed. A study needs one of the two. The first "
                f"error: {errors[0]}"
            )
        self.note = (
            f"The scores are those of the app's evaluate handler on {len(self._scorers):,} nodes, "
            "weighed by their examples."
        )
        if errors:
            self.note += f" The other {len(errors):,} gave no scores. The first: {errors[0]}"

    def __call__(self, server_round: int, arrays: ArrayRecord, roughly: bool) -> Scores:
        step = -(-len(self._scorers) // _NODES_FOR_A_CURVE) if roughly else 1
        sums: Scores = defaultdict(float)
        weights: Scores = defaultdict(float)
        for partition in self._scorers[::step]:
            report = self._report(partition, server_round, arrays)
            if isinstance(report, str):
                raise ValueError(f"The evaluate handler of node {partition} failed: {report}")
            weight, scores = report
            for name, value in scores.items():
                sums[name] += weight * value
                weights[name] += weight
        return {name: total / weights[name] for name, total in sums.items()}

    def _report(
        self, partition: int, server_round: int, arrays: ArrayRecord
    ) -> tuple[float, Scores] | str:
        """A node's weight and its scores, or why it has none."""
        content = self._form.filled(arrays, {"server-round": server_round})
        reply = self._nodes.call(Node(partition, seed=0), content, self._form.message_type)
        if isinstance(reply, Error):
            return harmless(str(reply.reason))
        scores = _numbers_in(reply)
        counts = [scores.pop(key) for key in self._counts if key in scores]
        weight = counts[0] if counts else 1.0
        return (weight, scores) if scores and weight > 0 else "it scored no example."


def _numbers_in(reply: RecordDict) -> Scores:
    """The older API keeps a node's metrics in a ConfigRecord."""
    records: list[Any] = [*reply.metric_records.values(), reply.get("evaluateres.metrics", {})]
    pairs = (pair for record in records for pair in record.items())
    return {harmless(name): float(value) for name, value in pairs if isinstance(value, Real)}
