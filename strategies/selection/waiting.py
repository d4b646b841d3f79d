"""Waiting for nodes before a round. It looks at who is connected, and never at a draw or reply."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

from fl_dpftrl.strategies.selection.contract import Pool

_POLL_SECONDS = 0.25
_FIRST_REPORT_SECONDS, _REPORT_SECONDS = 2.0, 60.0


class TooFewNodesError(RuntimeError):
    """Too few nodes were connected in time. The round was not sent, and its budget is not spent."""


@dataclass(frozen=True)
class Patience:
    """A round waits `timeout` for enough nodes, and of that `full_timeout` for all it wishes."""

    timeout: float
    full_timeout: float

    def wait(self, look: Callable[[], Pool], report: Callable[[str], None]) -> Pool:
        """The connected nodes, once they will do. `report` hears what is awaited."""
        began = time.monotonic()
        enough_since, next_report = math.inf, began + _FIRST_REPORT_SECONDS
        while True:
            pool, now = look(), time.monotonic()
            obstacle = pool.objection or pool.lack
            # With nobody connected, empty rounds would run through the budget at once.
            awaited = obstacle or pool.wish or (None if pool.nodes else "0 are connected.")
            enough_since = min(enough_since, now) if pool.nodes and not obstacle else math.inf
            left = min(began + self.timeout, enough_since + self.full_timeout) - now
            if not awaited or (left <= 0 and not obstacle):
                return pool
            if left <= 0 or (obstacle and pool.final):
                raise (RuntimeError if pool.objection else TooFewNodesError)(
                    f"{obstacle} The wait ended after {now - began:.0f} s. No budget was spent."
                )
            if now >= next_report:
                next_report = now + _REPORT_SECONDS
                report(awaited)
            time.sleep(min(left, _POLL_SECONDS))


def shortfall(demand: str, connected: int) -> str:
    return f"{demand} nodes, and {connected:,} are connected."
