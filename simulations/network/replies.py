"""Which of a run's replies were of no use, and why. A study is the operator, and may know."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from logging.handlers import BufferingHandler
from typing import Any

import numpy as np
from flwr.app import ConfigRecord, Error, RecordDict

from fl_dpftrl.silos.own_log import log as silo_log
from fl_dpftrl.simulations.network.nodes import Node, Train
from fl_dpftrl.simulations.user_functions import harmless
from fl_dpftrl.strategies.model.layout import Layout, UnusableReplyError
from fl_dpftrl.strategies.run.collector import Tally
from fl_dpftrl.strategies.transport.messages import arrays_of

_REASONS_KEPT = 3
_SILO_LOG = "silo-log"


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
    _reasons: dict[int | str, str | None] = field(default_factory=dict)
    _empty_sums: int = 0

    @property
    def first_reason(self) -> str | None:
        return self.rounds[0]["reasons"][0] if self.rounds else None

    def add(self, node_id: int, reply: RecordDict | Error) -> None:
        """Note a reply, and take out of it what `WatchedSilos` put in."""
        reason = None
        if isinstance(reply, Error):
            reason = str(reply.reason)
        elif _SILO_LOG in reply:
            reason = str(reply.pop(_SILO_LOG)["error"])
            self._empty_sums += 1
        if reason is not None:
            self.errors += 1
            self.first_error = self.first_error or harmless(reason)
        elif isinstance(reply, RecordDict) and not self.sealed:
            reason = _fault_in(reply, self.layout)
        self._reasons[node_id] = reason

    def end_round(self, server_round: int, tally: Tally | None = None) -> None:
        """With the `tally` of one of our strategies, what that one used is what counts."""
        reasons, self._reasons = self._reasons, {}
        usable = sum(reason is None for reason in reasons.values())
        if tally is not None:
            usable = max(0, tally.usable - self._empty_sums)
            reasons |= {
                node: reasons[node] or why for node, why in tally.problems if node in reasons
            }
        unusable, self._empty_sums = len(reasons) - usable, 0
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
    """A silo whose every gradient fails sends zeros, sealed, and says why only in its own log.

    This adds that line of the log to the reply, since the silo may run in another process.
    """

    train: Train

    def __call__(self, request: RecordDict, nodes: Sequence[Node]) -> Iterator[RecordDict | Error]:
        with _silo_errors() as errors:
            for reply in self.train(request, nodes):
                if errors and isinstance(reply, RecordDict):
                    summary, *traceback = errors[0].getMessage().strip().splitlines()
                    reply[_SILO_LOG] = ConfigRecord({"error": " ".join([summary, *traceback[-1:]])})
                errors.clear()
                yield reply


@contextmanager
def _silo_errors() -> Iterator[list[logging.LogRecord]]:
    errors, level = BufferingHandler(100), silo_log.level
    silo_log.addHandler(errors)
    silo_log.setLevel(logging.ERROR)
    silo_log.propagate = False
    try:
        yield errors.buffer
    finally:
        silo_log.propagate = True
        silo_log.setLevel(level)
        silo_log.removeHandler(errors)
