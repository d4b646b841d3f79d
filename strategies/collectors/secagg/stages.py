"""One run of Flower's SecAgg+ workflow, among the nodes that run our mod."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, cast

from flwr.app import Message
from flwr.common import FitRes
from flwr.server import LegacyContext
from flwr.server.client_proxy import ClientProxy
from flwr.server.strategy import FedAvg
from flwr.server.workflow import SecAggPlusWorkflow
from flwr.serverapp import Grid

from fl_dpftrl import flower_private
from fl_dpftrl.strategies.collectors.secagg.encoding import KEY, MARK
from fl_dpftrl.strategies.run.collector import Reply
from fl_dpftrl.strategies.run.operator_log import problems_of
from fl_dpftrl.strategies.transport.exchange import gather
from fl_dpftrl.strategies.transport.messages import senders
from fl_dpftrl.strategies.transport.older_types import Instructions, content_of


class NotTrainedError(Exception):
    """SecAgg+ gave up while it set up keys, so the round can run again at no cost."""


class _RefusedError(RuntimeError):
    """The round could not have succeeded, and no node has trained."""


def run_stages(
    workflow: SecAggPlusWorkflow, grid: Grid, context: LegacyContext, instructions: Instructions
) -> tuple[list[Reply], list[FitRes]]:
    """The round's replies, and a result for each node in the mean, which is the last reply.

    Once nodes have been asked to train, an abort leaves no mean.
    """
    relay, gate, state = _Relay(instructions), _Gate(grid), flower_private.WorkflowState()
    stage = (cast(Grid, gate), LegacyContext(context, strategy=relay), state)
    flower_private.require(state, "active_node_ids nid_to_neighbours sampled_node_ids threshold")
    setup, share_keys, collect, unmask = flower_private.secagg_stages(workflow)
    cause, asked_to_train = "too few nodes stayed for reconstruction_threshold", False
    try:
        going = setup(*stage)
        _check_setup(state, gate)
        if asked_to_train := going and share_keys(*stage):
            _forget_early_dropouts(state)
            if collect(*stage) and unmask(*stage):
                # Each result holds the same parameters.
                mean = replace(relay.results[0], metrics={"nodes": len(relay.results)})
                return [*gate.problems, Reply("all", content_of(mean))], relay.results
    except Exception as error:  # Flower reads replies unchecked, and so raises many kinds.
        if isinstance(error, _RefusedError) or gate.sending:
            raise
        cause = f"a reply was malformed: {error!r}"
    problems = [Reply("all", cause), *gate.problems]
    if not asked_to_train:
        raise NotTrainedError(problems_of([(node, str(text)) for node, text in problems[:3]]))
    return problems, []


def _check_setup(state: Any, gate: "_Gate") -> None:
    """Do not spend the budget on rounds that would all abort. Neither test looks at data."""
    neighbours = min(map(len, state.nid_to_neighbours.values()))
    if state.threshold > neighbours:
        raise _RefusedError(
            f"reconstruction_threshold asks for {state.threshold} shares of each key, and in this "
            f"cohort of {len(state.sampled_node_ids)} a key has {neighbours}. Lower it, or raise "
            "num_shares or min_cohort. The round was not spent."
        )
    if gate.turned_away and not state.active_node_ids:
        raise _RefusedError(
            "No node of the cohort runs secagg_dpftrl_mod of this version, as the first of its "
            f"mods. The round was not spent. One node's answer: {gate.turned_away[-300:]!a}"
        )


def _forget_early_dropouts(state: Any) -> None:
    """Nobody masks against a node that left before sharing its keys, so it needs no unmasking.

    Flower 1.42 would ask for its shares all the same, and abort because nobody has any.
    """
    stayed = state.sampled_node_ids = set(state.active_node_ids)
    state.nid_to_neighbours = {node: state.nid_to_neighbours[node] & stayed for node in stayed}


class _Relay(FedAvg):
    """Stands in for the strategy, so that the workflow can neither open nor release a round."""

    def __init__(self, instructions: Instructions) -> None:
        super().__init__()
        self._instructions = instructions
        self.results: list[FitRes] = []

    def configure_fit(self, *_: Any, **__: Any) -> Instructions:
        return self._instructions

    def aggregate_fit(
        self, server_round: int, results: list[tuple[ClientProxy, FitRes]], failures: Any
    ) -> tuple[None, dict[str, Any]]:
        self.results = [result for _, result in results]
        return None, {}


class _Gate:
    """The grid as the workflow sees it: one reply from each node that was asked and runs our mod.

    Any other node drops out. `sending` stays true if the grid itself raises.
    """

    def __init__(self, grid: Grid) -> None:
        self._grid = grid
        self.problems: list[Reply] = []
        self.sending = False
        self.turned_away = ""

    def send_and_receive(self, messages: Iterable[Message], timeout: float | None) -> list[Message]:
        messages = list(messages)
        self.sending = True
        replies = gather(self._grid, messages, timeout)
        self.sending = False

        awaited, passed = {message.metadata.dst_node_id for message in messages}, []
        sender = senders(messages)
        for reply in replies:
            node_id = sender(reply.metadata)
            if node_id not in awaited:
                continue
            awaited.remove(node_id)
            if reply.has_error():
                reason = f"error {reply.error.code}: {reply.error.reason}"
            elif reply.content.get(KEY) != MARK:
                reason = "it does not run secagg_dpftrl_mod of this version"
            else:
                passed.append(reply)
                continue
            self.problems.append(Reply(node_id, reason))
            if reply.metadata.src_node_id == node_id:  # Not the SuperLink's word for a dropout.
                self.turned_away = reason
        return passed
