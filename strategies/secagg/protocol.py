"""One run of Flower's SecAgg+ workflow, among the nodes that run our mod."""

import inspect
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, cast

import numpy as np
from flwr.app import Message
from flwr.common import FitRes, parameters_to_ndarrays
from flwr.server import LegacyContext
from flwr.server.client_proxy import ClientProxy
from flwr.server.strategy import FedAvg
from flwr.server.workflow import SecAggPlusWorkflow
from flwr.server.workflow.secure_aggregation.secaggplus_workflow import WorkflowState
from flwr.serverapp import Grid

from fl_dpftrl.mechanisms.contract import Doubles
from fl_dpftrl.strategies.legacy.strategy import Instructions
from fl_dpftrl.strategies.replies.exchange import gather
from fl_dpftrl.strategies.replies.layout import Layout
from fl_dpftrl.strategies.replies.messages import senders
from fl_dpftrl.strategies.rounds.operator_log import problems_of
from fl_dpftrl.strategies.rounds.summation import Tally
from fl_dpftrl.strategies.secagg.encoding import KEY, MARK, Encoding

_STAGES = ("setup_stage", "share_keys_stage", "collect_masked_vectors_stage", "unmask_stage")
_STATE_FIELDS = ("active_node_ids", "nid_to_neighbours", "sampled_node_ids", "threshold")


class NotTrainedError(Exception):
    """SecAgg+ gave up while it set up keys, so the round can run again at no cost."""


class _RefusedError(RuntimeError):
    """The round could not have succeeded, and no node has trained."""


def _check_private_names(workflow: SecAggPlusWorkflow) -> None:
    """Inside a round, a name that Flower has changed would pass for a node's malformed reply."""
    missing = [name for name in _STATE_FIELDS if not hasattr(WorkflowState(), name)]
    for name in _STAGES:
        try:
            inspect.signature(getattr(workflow, name)).bind("grid", "context", "state")
        except (AttributeError, TypeError):
            missing.append(name)
    if missing:
        raise RuntimeError(
            f"This version of Flower's SecAgg+ has changed {', '.join(missing)}, which "
            "SecAggDPFTRL needs. Nothing was sent. Install Flower 1.42, or a newer fl-dpftrl."
        )


class SecureSum:
    """The summation under SecAgg+: nodes clip, and the server sees only their sum."""

    def __init__(self, layout: Layout, encoding: Encoding) -> None:
        self.tally = Tally()
        self._layout, self._encoding = layout, encoding
        self._sums: tuple[Doubles, Doubles] | None = None

    def collect(
        self,
        workflow: SecAggPlusWorkflow,
        grid: Grid,
        context: LegacyContext,
        instructions: Instructions,
    ) -> list[FitRes]:
        """Run the four stages, and return a result for each node in the sum.

        Once nodes have been asked to train, an abort leaves the sum at zero.
        """
        _check_private_names(workflow)
        terms = self._encoding.dumps()
        for _, instruction in instructions:
            instruction.config[KEY] = terms
        relay, gate, state = _Relay(instructions), _Gate(grid, self.tally), WorkflowState()
        stage = (cast(Grid, gate), LegacyContext(context, strategy=relay), state)
        cause, asked_to_train = "too few nodes stayed for reconstruction_threshold", False
        try:
            going = workflow.setup_stage(*stage)
            _check_setup(state, gate)
            if asked_to_train := going and workflow.share_keys_stage(*stage):
                _forget_early_dropouts(state)
                if workflow.collect_masked_vectors_stage(*stage) and workflow.unmask_stage(*stage):
                    self._read(relay.results)
                    return relay.results
        except Exception as error:  # Flower reads replies unchecked, and so raises many kinds.
            if isinstance(error, _RefusedError) or gate.sending:
                raise
            cause = f"a reply was malformed: {error!r}"
        self.tally.problems.insert(0, ("all", cause))
        if not asked_to_train:
            raise NotTrainedError(problems_of(self.tally))
        return []

    def close(self) -> tuple[Doubles, Doubles]:
        sums, self._sums = self._sums, None
        return sums or (np.zeros(self._layout.size), np.zeros(len(self._encoding.extras.shares)))

    def _read(self, results: list[FitRes]) -> None:
        """Each result holds the same parameters: the mean."""
        mean = parameters_to_ndarrays(results[0].parameters)
        updates, extras, tally = self._encoding.decode(self._layout, mean, len(results))
        self._sums, self.tally = (updates, extras), replace(tally, problems=self.tally.problems)


def _check_setup(state: WorkflowState, gate: "_Gate") -> None:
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


def _forget_early_dropouts(state: WorkflowState) -> None:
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

    def __init__(self, grid: Grid, tally: Tally) -> None:
        self._grid, self._tally = grid, tally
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
            self._tally.reject(node_id, reason)
            if reply.metadata.src_node_id == node_id:  # Not the SuperLink's word for a dropout.
                self.turned_away = reason
        return passed
