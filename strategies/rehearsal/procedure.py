"""Asks a few nodes as a round would, and gathers the findings."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Protocol

import numpy as np
from flwr.app import Message, MessageType, RecordDict
from flwr.serverapp import Grid
from rich.filesize import decimal

from fl_dpftrl.aggregation.randomness import new_key, sample
from fl_dpftrl.strategies.config.settings import Settings
from fl_dpftrl.strategies.rehearsal.report import Finding, Rehearsal
from fl_dpftrl.strategies.replies.exchange import exchange
from fl_dpftrl.strategies.replies.messages import Batch, connected_nodes
from fl_dpftrl.strategies.rounds.operator_log import log, model_advice, shortened
from fl_dpftrl.strategies.rounds.roster import Pool
from fl_dpftrl.strategies.rounds.training_state import TrainingState
from fl_dpftrl.strategies.storage.encoding import untrained_arrays
from fl_dpftrl.strategies.storage.footprint import footprint

_ERRORS_SHOWN = 5


class Inspector(Protocol):
    """Looks at one kind of reply: a node's model, or a silo's word on its gradients."""

    def inspect(self, reply: Message) -> list[str]:
        """Why a round could not use this reply, and what to do. It keeps no array of it."""

    def findings(self) -> Iterator[Finding]:
        """What the usable replies show together."""


def rehearse(
    grid: Grid,
    content: RecordDict,
    inspector: Inspector,
    state: TrainingState,
    settings: Settings,
    nodes: int,
    timeout: float | None,
) -> Rehearsal:
    findings = list(_of_the_model(state, settings))
    try:
        asked = _choose(grid, settings, nodes)
        batch = Batch(state.round + 1, content, asked, MessageType.TRAIN)
        replies = exchange(grid, batch.messages, timeout)
    except RuntimeError as error:
        return Rehearsal(0, (Finding("error", str(error)), *findings))

    errors: dict[int, list[str]] = {node: [] for node in asked}
    lost: dict[int, str] = {}
    for reply in batch.first_replies(replies, lost.__setitem__):
        problems = [_failed(reply.error.reason)] if reply.has_error() else inspector.inspect(reply)
        errors[reply.metadata.src_node_id] = problems
        asked.remove(reply.metadata.src_node_id)
    for node in asked:
        cause = shortened(lost[node]) if node in lost else "none came before the timeout"
        errors[node] = [f"There was no reply: {cause}. Check the node's log, or raise timeout."]
    return Rehearsal(len(errors), (*_grouped(errors), *inspector.findings(), *findings))


def _choose(grid: Grid, settings: Settings, count: int) -> list[int]:
    """At random, and apart from every key of the run: a rehearsal foretells no cohort."""
    quorum = replace(settings.quorum, wanted=count, fewest=0, before_round_1=1)
    connected, waiting = partial(connected_nodes, grid), partial(log.warning, "Waiting. %s")
    pool = quorum.wait(1, connected, lambda t, n: Pool(t, n, np.arange(len(n))), waiting)
    node_ids = list(pool.nodes.values())
    return [node_ids[i] for i in sample(new_key(None), len(node_ids), min(count, len(node_ids)))]


def _failed(reason: str | None) -> str:
    return f"The ClientApp failed: {shortened(str(reason))}. The node's log has the traceback."


def _grouped(errors: dict[int, list[str]]) -> Iterator[Finding]:
    nodes_by_text = defaultdict(list)
    for node, texts in errors.items():
        for text in texts:
            nodes_by_text[text].append(node)
    for text, nodes in list(nodes_by_text.items())[:_ERRORS_SHOWN]:
        others = f" and {len(nodes) - 1:,} more" if len(nodes) > 1 else ""
        yield Finding("error", f"Node {nodes[0]}{others}: {text}")
    if len(nodes_by_text) > _ERRORS_SHOWN:
        yield Finding("error", f"There are {len(nodes_by_text) - _ERRORS_SHOWN:,} more errors.")


def _of_the_model(state: TrainingState, settings: Settings) -> Iterator[Finding]:
    yield from (Finding("warning", text) for text in model_advice(state, settings))
    sent = sum(len(array.data) for array in state.model.values())
    if (untrained := sum(map(len, untrained_arrays(state).values()))) > max(sent / 2, 1e6):
        yield Finding(
            "warning",
            f"Of the {decimal(sent)} that go to every node in every round, {decimal(untrained)} "
            "never change. Let nodes load those themselves, and send only the trainable weights, "
            "as arrays(model) in fl_dpftrl.frameworks does.",
        )
    needs = footprint(state).describe(with_folder=True)
    yield Finding("note", f"{needs} The disk is needed only with state_dir.")
