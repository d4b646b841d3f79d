"""How a run reaches its nodes through a grid."""

from collections.abc import Iterable, Iterator
from typing import Protocol

from flwr.app import Message
from flwr.serverapp import Grid

from fl_dpftrl.strategies.run.state import TrainingState
from fl_dpftrl.strategies.selection.history import Nodes
from fl_dpftrl.strategies.transport.exchange import exchange
from fl_dpftrl.strategies.transport.messages import Batch, Envelope, connected_nodes


class Courier(Protocol):
    def connected(self, grid: Grid, state: TrainingState, envelope: Envelope) -> Nodes:
        """The nodes that could be sent what the envelope is for."""

    def deliver(
        self, grid: Grid, messages: Iterable[Message], batch: Batch | None, timeout: float | None
    ) -> Iterator[Message]:
        """Send the messages, which are of `batch` if there is one, and give the replies."""

    def farewell(self, grid: Grid, state: TrainingState, envelope: Envelope) -> str | None:
        """Tell the nodes whatever has ended since they were last told, and return what that is."""


class DirectCourier:
    """Any connected node can be asked, and each is asked once."""

    def __init__(self, secret_cohort: bool) -> None:
        self._secret_cohort = secret_cohort

    def connected(self, grid: Grid, state: TrainingState, envelope: Envelope) -> Nodes:
        return connected_nodes(grid)

    def deliver(
        self, grid: Grid, messages: Iterable[Message], batch: Batch | None, timeout: float | None
    ) -> Iterator[Message]:
        return exchange(grid, messages, timeout, secret_cohort=self._secret_cohort)

    def farewell(self, grid: Grid, state: TrainingState, envelope: Envelope) -> None:
        return None
