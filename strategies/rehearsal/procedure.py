"""Asks a few nodes as a round would, and gathers the findings."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import Any, Protocol

from flwr.app import MessageType, RecordDict
from flwr.serverapp import Grid
from rich.filesize import decimal

from fl_dpftrl.aggregation.randomness import new_key, sample
from fl_dpftrl.strategies.rehearsal.report import Finding, Rehearsal
from fl_dpftrl.strategies.run.footprint import footprint
from fl_dpftrl.strategies.run.operator_log import log, model_advice, shortened
from fl_dpftrl.strategies.run.run import Run
from fl_dpftrl.strategies.run.safeguards import hopeless
from fl_dpftrl.strategies.run.state import TrainingState
from fl_dpftrl.strategies.selection.contract import Pool
from fl_dpftrl.strategies.selection.waiting import shortfall
from fl_dpftrl.strategies.transport.exchange import exchange
from fl_dpftrl.strategies.transport.messages import Batch, connected_nodes

_ERRORS_SHOWN = 5


class Inspector(Protocol):
    """Looks at one kind of reply: a node's model, or a silo's word on its gradients."""

    nodes: int
    """How many to ask, unless the user says."""
    needs_all: bool
    config: dict[str, Any]
    """Our entries in the request."""

    def inspect(self, node: int | str, reply: RecordDict) -> list[str]:
        """Why a round could not use this reply, and what to do. It keeps no array of it."""

    def findings(self) -> Iterator[Finding]:
        """What the usable replies show together."""


def rehearse(
    grid: Grid,
    content: RecordDict,
    inspector: Inspector,
    state: TrainingState,
    run: Run,
    nodes: int,
    timeout: float | None,
) -> Rehearsal:
    findings = list(_of_the_model(state, run))
    try:
        asked = _choose(grid, state, run, nodes)
        batch = Batch(state.round + 1, content, asked, MessageType.TRAIN)
        replies = exchange(grid, batch.messages, timeout)
    except RuntimeError as error:
        return Rehearsal(0, (Finding("error", str(error)), *findings))

    errors: dict[int | str, list[str]] = {}
    for node, reply in batch.first_replies(replies):
        if not isinstance(reply, str):
            errors[node] = inspector.inspect(node, reply)
        elif node in asked:
            errors.setdefault(node, [f"It failed: {shortened(reply)}. The node's log has more."])
    silent = ["There was no reply before the timeout. Check the node's log, or raise timeout."]
    errors = {node: errors.get(node, silent) for node in asked}
    if inspector.needs_all and len(asked) < min(nodes, inspector.nodes):
        lack = shortfall(f"The run needs {inspector.nodes:,}", len(asked))
        findings.insert(0, Finding("error", f"{lack} Connect the other silos."))
    return Rehearsal(len(errors), (*_grouped(errors), *inspector.findings(), *findings))


def _choose(grid: Grid, state: TrainingState, run: Run, count: int) -> list[int]:
    """At random, and apart from every key of the run: a rehearsal foretells no cohort."""

    def look() -> Pool:
        nodes = connected_nodes(grid)
        short = shortfall(f"A rehearsal would like {count:,}", len(nodes))
        objection = run.selection.look(1, nodes, state.history, state.cohort).objection
        return Pool(1, nodes, None if nodes else short, short * (len(nodes) < count), objection)

    pool = run.settings.patience.wait(look, partial(log.warning, "Waiting. %s"))
    node_ids = list(pool.nodes.values())
    return [node_ids[i] for i in sample(new_key(None), len(node_ids), min(count, len(node_ids)))]


def _grouped(errors: dict[int | str, list[str]]) -> Iterator[Finding]:
    nodes_by_text = defaultdict(list)
    for node, texts in errors.items():
        for text in texts:
            nodes_by_text[text].append(node)
    for text, nodes in list(nodes_by_text.items())[:_ERRORS_SHOWN]:
        others = f" and {len(nodes) - 1:,} more" if len(nodes) > 1 else ""
        yield Finding("error", f"Node {nodes[0]}{others}: {text}")
    if len(nodes_by_text) > _ERRORS_SHOWN:
        yield Finding("error", f"There are {len(nodes_by_text) - _ERRORS_SHOWN:,} more errors.")


def _of_the_model(state: TrainingState, run: Run) -> Iterator[Finding]:
    yield from (Finding("warning", text) for text in model_advice(state, run.settings))
    if run.settings.safeguards and (reason := hopeless(state)):
        yield Finding("error", reason)
    sent = sum(len(array.data) for array in state.model.values())
    if (untrained := sum(map(len, state.layout.untrained(state.model).values()))) > max(
        sent / 2, 1e6
    ):
        yield Finding(
            "warning",
            f"Of the {decimal(sent)} that go to every node in every round, {decimal(untrained)} "
            "never change. Let nodes load those themselves, and send only the trainable weights, "
            "as arrays(model) in fl_dpftrl.frameworks does.",
        )
    needs = footprint(state, run.collector).describe(with_folder=True)
    yield Finding("note", f"{needs} The disk is needed only with state_dir.")
