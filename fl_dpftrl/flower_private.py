"""Every name that we use and Flower does not promise to keep.

Each is an attribute of this module, and is looked up on use. So one that Flower has changed breaks
only what needs it, and says so.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from importlib.metadata import version
from inspect import signature
from typing import Any

_NAMES = {
    "app.message": "make_message remove_content_from_message",
    "common.config": "flatten_dict parse_config_args",
    "common.constant": "ErrorCode NOOP_ACCOUNT_NAME NOOP_FLWR_AID SUPERLINK_NODE_ID SubStatus",
    "common.serde_utils": "metadata_from_proto",
    "compat.common.recorddict_compat": "arrayrecord_to_parameters evaluateins_to_recorddict "
    "fitins_to_recorddict fitres_to_recorddict parameters_to_arrayrecord recorddict_to_fitins "
    "recorddict_to_fitres",
    "proto.message_pb2": "ConfirmMessageReceivedRequest ObjectTree PullObjectRequest "
    "PullObjectResponse",
    "proto.runtime_pb2": "PullAppMessagesRequest PullAppMessagesResponse",
    "proto.task_pb2": "Task",
    "server.compat.grid_client_proxy": "GridClientProxy",
    "server.superlink.linkstate.in_memory_linkstate": "InMemoryLinkState",
    "server.workflow.constant": "Key MAIN_CONFIGS_RECORD MAIN_PARAMS_RECORD",
    "server.workflow.secure_aggregation.secaggplus_workflow": "WorkflowState",
    "supercore": "telemetry",
    "supercore.constant": "NOOP_FEDERATION_ID TaskType",
    "supercore.exit": "ExitCode flwr_exit",
    "supercore.exit.exit_handler": "registered_exit_handlers",
    "supercore.fab": "Fab",
    "supercore.inflatable.inflatable_object": "get_all_nested_objects get_object_tree",
    "supercore.inflatable.inflatable_utils": "inflate_object_from_contents pull_objects",
    "supercore.object_store.in_memory_object_store": "InMemoryObjectStore",
    "supercore.run": "Run",
    "supercore.task_identity": "TaskIdentity",
    "superlink.federation": "NoOpFederationManager",
    "superlink.grid.http_grid": "HttpGrid",
    "superlink.servicer.runtime.runtime_handlers": "confirm_message_received get_nodes "
    "pull_messages pull_object push_messages push_object",
    "supernode.cli.flower_supernode": "_parse_supernode_lifespan_config flower_supernode",
    "supernode.start_client_internal": "_init_connection",
}
_HOMES = {name: f"flwr.{home}" for home, names in _NAMES.items() for name in names.split()}


class FlowerChangedError(RuntimeError):
    def __init__(self, name: str) -> None:
        super().__init__(
            f"This version of Flower lacks a private name that fl-dpftrl needs: {name}. Nothing "
            "was spent. Install Flower 1.42, or a newer fl-dpftrl."
        )


def require(owner: object, names: str) -> None:
    """Check before the first message. Inside a round, the error could pass for a node's."""
    for name in names.split():
        if not hasattr(owner, name):
            raise FlowerChangedError(name)


def secagg_stages(workflow: object) -> list[Any]:
    names = [f"{x}_stage" for x in ("setup", "share_keys", "collect_masked_vectors", "unmask")]
    for name in names:
        if not hasattr(workflow, name) or len(signature(getattr(workflow, name)).parameters) != 3:
            raise FlowerChangedError(name)
    return [getattr(workflow, name) for name in names]


def client_of(grid: Any) -> Any:
    """What a SuperLink's grid makes its calls with."""
    require(grid, "_runtime_client node")
    return grid._runtime_client


def set_client(grid: Any, client: object) -> None:
    grid._client = client
    if client_of(grid) is not client:
        raise FlowerChangedError("_client")


def act_as_server(run_id: int) -> None:
    """Outside a Flower runtime, nothing else sets what `Message(...)` reads from here."""
    identity = __getattr__("TaskIdentity")
    identity.run_id, identity.node_id, identity.task_id = (
        run_id,
        __getattr__("SUPERLINK_NODE_ID"),
        1,
    )


def set_message_id(message: Any, message_id: str) -> None:
    """As Flower's own grids do it: the id has no setter."""
    message.metadata.__dict__["_message_id"] = message_id


def supernode_config(arguments: Sequence[str]) -> Any:
    """What `flower-supernode` makes of its arguments."""
    # Another version could keep every name, and have a new way to bring code to a node.
    if not (found := version("flwr")).startswith("1.42."):
        raise ValueError(f"A silo's guard was checked with Flower 1.42 alone, and this is {found}.")
    sys.argv = ["flower-supernode", *arguments]
    return __getattr__("_parse_supernode_lifespan_config")()


def run_supernode(config: Any, wrap: Callable[[Any], Any]) -> None:
    """Be that SuperNode, whose connection to the SuperLink is what `wrap` makes of it."""
    connect = __getattr__("_init_connection")

    @contextmanager
    def wrapped(**arguments: Any) -> Iterator[Any]:
        with connect(**arguments) as connection:
            yield wrap(connection)

    ours = {"_init_connection": wrapped, "_parse_supernode_lifespan_config": lambda: config}
    for name, function in ours.items():
        setattr(import_module(_HOMES[name]), name, function)
    __getattr__("flower_supernode")()


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(name)
    try:
        return getattr(import_module(_HOMES[name]), name)
    except (ImportError, AttributeError) as error:
        raise FlowerChangedError(name) from error
