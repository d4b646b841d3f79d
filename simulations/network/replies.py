"""Which of a run's replies were of no use, and why. A study is the operator, and may know."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
from flwr.app import ConfigRecord, Error, RecordDict

from fl_dpftrl.silos import findings
from fl_dpftrl.silos.choosing import Table
from fl_dpftrl.silos.computing.summing import GradientSum
from fl_dpftrl.silos.protocol import MARK
from fl_dpftrl.simulations.network.nodes import Node, Train
from fl_dpftrl.simulations.user_functions import harmless
from fl_dpftrl.strategies.model.layout import Layout, UnusableReplyError
from fl_dpftrl.strategies.run.collector import Tally
from fl_dpftrl.strategies.transport.messages import arrays_of

_REASONS_KEPT = 3
_FINDING = "silo-finding"
_ONLY_ZEROS = "every gradient of the silo has been zero so far"


class _Fault(NamedTuple):
    reason: str
    is_error: bool = False
    """The node's own code failed."""
    hidden: bool = False
    """The reply is a silo's sum of nothing, which a strategy takes for usable."""


@dataclass
class Replies:
    """Counts them round by round. A node that drops out sends none.

    Flower's strategies keep no count, so each update is also checked here: against `layout`, or
    without one only for its values. Silos' replies are `sealed`, and cannot be.
    """

    layout: Layout | None = None
    sealed: bool = False
    usable: int = 0
    unusable: int = 0
    rounds: list[dict[str, Any]] = field(default_factory=list)
    """The rounds that had an unusable reply."""
    errors: int = 0
    """The replies for which the node's own code failed."""
    first_error: str | None = None
    _faults: dict[int | str, _Fault | None] = field(default_factory=dict)
    _latest: dict[int, _Fault | None] = field(default_factory=dict)
    """Of each silo, from the last round in which it drew someone."""
    _moving: set[int] = field(default_factory=set)

    @property
    def first_reason(self) -> str | None:
        return self.rounds[0]["reasons"][0] if self.rounds else None

    def add(self, node_id: int, reply: RecordDict | Error) -> None:
        """Note a reply, and take out of it what `WatchedSilos` put in."""
        fault = None
        if isinstance(reply, Error):
            fault = _Fault(str(reply.reason), is_error=True)
        elif not self.sealed:
            fault = _Fault(reason) if (reason := _fault_in(reply, self.layout)) else None
        elif MARK in reply and reply[MARK].get("kind") in ("greeting", "ended"):
            return
        else:
            if _FINDING in reply:
                self._latest[node_id] = self._judge(node_id, reply.pop(_FINDING))
            fault = self._latest.get(node_id)
        self._faults[node_id] = fault

    def _judge(self, silo: int, finding: Any) -> _Fault | None:
        """Zeros are no fault in a silo that has had other gradients: its records may be fitted."""
        if finding["error"]:
            return _Fault(finding["error"], is_error=True, hidden=True)
        if finding["moves"]:
            self._moving.add(silo)
        return None if silo in self._moving else _Fault(_ONLY_ZEROS, hidden=True)

    def end_round(self, server_round: int, tally: Tally | None = None) -> None:
        """With the `tally` of one of our strategies, what that one used is what counts."""
        reasons = {node: fault.reason if fault else None for node, fault in self._faults.items()}
        faults, self._faults = list(filter(None, self._faults.values())), {}
        errors = [harmless(fault.reason) for fault in faults if fault.is_error]
        self.errors += len(errors)
        self.first_error = self.first_error or next(iter(errors), None)
        usable = len(reasons) - len(faults)
        if tally is not None:
            usable = min(usable, max(0, tally.usable - sum(fault.hidden for fault in faults)))
            reasons |= {
                node: reasons[node] or why for node, why in tally.problems if node in reasons
            }
        unusable = len(reasons) - usable
        self.usable += usable
        self.unusable += unusable
        if unusable:
            kinds = list(dict.fromkeys(filter(None, reasons.values())))[:_REASONS_KEPT]
            texts = [harmless(kind) for kind in kinds] or ["the strategy kept no reason"]
            self.rounds.append(
                {"round": server_round, "usable": usable, "unusable": unusable, "reasons": texts}
            )


def _fault_in(reply: RecordDict, layout: Layout | None) -> str | None:
    try:
        arrays = arrays_of(reply)
        values = layout.read(arrays) if layout else arrays.to_numpy_ndarrays()
    except UnusableReplyError as error:
        return str(error)
    return None if all_finite(values) else "the update holds NaN or infinity"


def all_finite(arrays: Sequence[Any]) -> bool:
    return all(np.isfinite(array).all() for array in arrays if array.dtype.kind == "f")


@dataclass(frozen=True)
class WatchedSilos:
    """A silo that has nothing to add sends zeros, sealed or masked, and tells only its own log.

    This adds what it would log to the reply, since the silo may run in another process.
    """

    train: Train

    def __call__(self, request: RecordDict, nodes: Sequence[Node]) -> Iterator[RecordDict | Error]:
        found: list[ConfigRecord] = []

        def note(table: Table, total: GradientSum) -> None:
            if (error := _error_in(table, total)) or total.people:
                found.append(ConfigRecord({"error": error, "moves": bool(total.flat().any())}))

        with mock.patch.object(findings, "log_failures", note):
            for reply in self.train(request, nodes):
                if found and isinstance(reply, RecordDict):
                    reply[_FINDING] = found[0]
                found.clear()
                yield reply


def _error_in(table: Table, total: GradientSum) -> str:
    if not len(table.people):
        return "The silo has no row with a valid id."
    if total.first_failure and total.failed == total.people:
        kind, traceback = total.first_failure
        said = f"All the people that the silo drew count as zero. For the first, {kind}."
        return " ".join([said, *traceback.strip().splitlines()[-1:]])
    return ""
