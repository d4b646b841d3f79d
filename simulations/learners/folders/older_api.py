"""A strategy of Flower's older API, behind the methods of the message API."""

from collections.abc import Iterable
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType
from flwr.common import Code, GetParametersIns, ndarrays_to_parameters, parameters_to_ndarrays
from flwr.server import SimpleClientManager
from flwr.server.strategy import Strategy as OlderStrategy
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy

from fl_dpftrl import flower_private as flower
from fl_dpftrl.simulations.learners.folders.stand_in import too_few


class _Clients(SimpleClientManager):
    def __init__(self, grid: Grid) -> None:
        super().__init__()
        for node_id in grid.get_node_ids():
            self.register(flower.GridClientProxy(node_id, grid, grid.run.run_id))

    def wait_for(self, num_clients: int, timeout: int = 0) -> bool:
        return len(self) >= num_clients or too_few(len(self))


class FromOlderApi(Strategy):
    """Flower's own loop for it uses threads, and adds up the replies in the order that they end."""

    arrayrecord_key, configrecord_key = "fitins.parameters", "fitins.config"

    def __init__(self, strategy: OlderStrategy) -> None:
        self.older = strategy
        self._asked: dict[int, Any] = {}

    def initial_arrays(self, grid: Grid) -> ArrayRecord:
        clients = _Clients(grid)
        if (parameters := self.older.initialize_parameters(clients)) is None:
            (client,) = clients.sample(1)
            parameters = client.get_parameters(GetParametersIns({}), None, 0).parameters
        return ArrayRecord(parameters_to_ndarrays(parameters))

    def evaluate(self, server_round: int, arrays: ArrayRecord) -> dict[str, Any] | None:
        result = self.older.evaluate(server_round, _parameters(arrays))
        return None if result is None else {"loss": result[0], **result[1]}

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        asked = self.older.configure_fit(server_round, _parameters(arrays), _Clients(grid))
        self._asked = {client.node_id: client for client, _ in asked}
        return _messages(asked, flower.fitins_to_recorddict, MessageType.TRAIN)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, None]:
        results: list[Any] = []
        failures: list[Any] = []
        for reply in replies:
            if reply.has_error():
                failures.append(ValueError(reply.error.reason))
                continue
            result = flower.recorddict_to_fitres(reply.content, keep_input=True)
            pair = (self._asked[reply.metadata.src_node_id], result)
            (results if result.status.code == Code.OK else failures).append(pair)
        parameters, _ = self.older.aggregate_fit(server_round, results, failures)
        return (ArrayRecord(parameters_to_ndarrays(parameters)) if parameters else None), None

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        asked = self.older.configure_evaluate(server_round, _parameters(arrays), _Clients(grid))
        return _messages(asked, flower.evaluateins_to_recorddict, MessageType.EVALUATE)

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> None:
        """A study takes the mean of the nodes' scores itself."""

    def summary(self) -> None:
        """A study shows no log."""


def _parameters(arrays: ArrayRecord) -> Any:
    return ndarrays_to_parameters(arrays.to_numpy_ndarrays())


def _messages(asked: list[tuple[Any, Any]], convert: Any, message_type: str) -> list[Message]:
    instructions = {id(each): each for _, each in asked}  # Most strategies send all the same one.
    contents = {key: convert(each, keep_input=True) for key, each in instructions.items()}
    return [Message(contents[id(each)], client.node_id, message_type) for client, each in asked]
