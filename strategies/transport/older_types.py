"""The types of Flower's older API, as the round reads them: named arrays and numbered nodes."""

import hashlib
from collections.abc import Mapping
from typing import Any, TypeAlias

from flwr.app import Array, ArrayRecord, MetricRecord, RecordDict
from flwr.common import FitIns, FitRes, Parameters, parameters_to_ndarrays
from flwr.server.client_proxy import ClientProxy

from fl_dpftrl import flower_private
from fl_dpftrl.strategies.model.npy import STYPE
from fl_dpftrl.strategies.selection.history import Nodes
from fl_dpftrl.strategies.transport.messages import connected_nodes

Instructions: TypeAlias = list[tuple[ClientProxy, FitIns]]


def model_of(parameters: Parameters) -> dict[str, Array]:
    """The server's own model. An array's key is its place: "0", "1" and so on."""
    model = {}
    for place, values in enumerate(parameters_to_ndarrays(parameters)):
        model[str(place)] = array = Array(values)
        if values.dtype == "V2":  # NumPy's format does not keep this type's name.
            array.dtype = "bfloat16"
    return model


def unparsed(parameters: Parameters) -> dict[str, Array]:
    """A client's arrays, as bytes that are yet to be checked."""
    tensors = enumerate(parameters.tensors)
    return {str(place): Array("unknown", (), STYPE, data) for place, data in tensors}


def content_of(result: FitRes) -> RecordDict:
    """A result as the message API would give it. Adding 0 makes a number of a boolean."""
    numbers = {name: x + 0 for name, x in result.metrics.items() if isinstance(x, int | float)}
    arrays = ArrayRecord(unparsed(result.parameters))
    return RecordDict({"arrays": arrays, "metrics": MetricRecord({**numbers})})


def parameters_of(model: Mapping[str, Array]) -> Parameters:
    return Parameters([array.data for array in model.values()], STYPE)


def node_id_of(proxy: ClientProxy) -> int:
    """The deprecated `start_server` gives its clients a name, and no node id."""
    if hasattr(proxy, "node_id"):
        return proxy.node_id
    return int.from_bytes(hashlib.sha256(proxy.cid.encode()).digest()[:8])


def identities_of(proxies: Mapping[int, ClientProxy]) -> Nodes:
    """Public keys where the proxies' grid gives them, as in the message API."""
    proxy: Any = next(iter(proxies.values()), None)
    if not isinstance(proxy, flower_private.GridClientProxy):
        return {node_id: node_id for node_id in proxies}
    nodes = connected_nodes(proxy.grid)
    return {identity: node_id for identity, node_id in nodes.items() if node_id in proxies}
