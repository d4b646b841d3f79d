"""Calls a user's ClientApp for each node, as a SuperNode would."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any, Self, cast

from flwr.app import ArrayRecord, ConfigRecord, Context, Error, Message, MessageType, RecordDict
from flwr.clientapp import ClientApp

from fl_dpftrl import flower_private as flower
from fl_dpftrl.silos import generators
from fl_dpftrl.simulations.learners.seeding import seed_generators
from fl_dpftrl.simulations.network.folders import FOLDER_KEY, lent
from fl_dpftrl.simulations.network.nodes import Node, train_message, weighing
from fl_dpftrl.simulations.user_functions import UnfitAppError, described

COUNTS = ("num-examples", "num_examples")
_AS_SENT = "study-as-sent"


@dataclass(frozen=True)
class Form:
    """An app's message without its model: the names of its records, and what else they hold."""

    arrays_key: str = "arrays"
    config_key: str = "config"
    records: RecordDict = field(default_factory=RecordDict)
    message_type: str = MessageType.TRAIN

    @classmethod
    def of(cls, message: Message) -> Self:
        content = message.content
        if len(models := list(content.array_records)) != 1:
            raise UnfitAppError(
                f"A message must hold one ArrayRecord, and the ServerApp's hold {len(models)}."
            )
        configs = sorted(content.config_records, key=lambda name: not name.endswith("config"))
        others = {key: copy.deepcopy(each) for key, each in content.items() if key not in models}
        kind = message.metadata.message_type
        return cls(models[0], next(iter(configs), "config"), RecordDict(others), kind)

    def filled(self, arrays: ArrayRecord, config: Mapping[str, Any]) -> RecordDict:
        own: Any = self.records.get(self.config_key, {})
        merged = ConfigRecord({**own, **config})
        return RecordDict({**self.records, self.arrays_key: arrays, self.config_key: merged})


def as_sent(messages: list[Message], server_round: int) -> list[Message]:
    """Mark messages that the app's own strategy made, so that `AppNodes.train` changes nothing."""
    marked: dict[int, tuple[RecordDict, RecordDict]] = {}  # Holding the first keeps its id apart.
    for message in messages:
        if id(content := message.content) not in marked:
            mark = ConfigRecord({"round": server_round, "type": message.metadata.message_type})
            marked[id(content)] = content, RecordDict({**content, _AS_SENT: mark})
        message.content = marked[id(content)][1]
    return messages


@dataclass(frozen=True)
class AppNodes:
    """`silos` says that replies are the silo protocol's, and must pass as they are.

    `forms` are those of the app's ServerApp, one for each round, where that is known.
    """

    client_app: ClientApp
    run_config: Mapping[str, Any]
    count: int
    silos: bool = False
    forms: tuple[Form, ...] = ()

    def train(self, request: RecordDict, nodes: Sequence[Node]) -> Iterator[RecordDict | Error]:
        if _AS_SENT in request:
            content = RecordDict({key: each for key, each in request.items() if key != _AS_SENT})
            mark: Any = request[_AS_SENT]
            yield from (self.call(node, content, mark["type"], mark["round"]) for node in nodes)
            return
        arrays, config = cast(ArrayRecord, request["arrays"]), request["config"]
        server_round = cast(int, config["server-round"])
        older_api = self.client_app._call is not None  # Made from a `client_fn`.
        usual = Form("fitins.parameters", "fitins.config") if older_api else Form()
        form = self.forms[server_round - 1] if self.forms else usual
        content = form.filled(arrays, config)
        for node in nodes:
            reply = self.call(node, content, form.message_type, server_round)
            if isinstance(reply, RecordDict) and not self.silos:
                reply = _for_any_strategy(reply, list(arrays) if older_api else None)
            yield reply

    def call(
        self, node: Node, content: RecordDict, message_type: str, server_round: int = 0
    ) -> RecordDict | Error:
        context = Context(
            run_id=1,
            node_id=node.node_id,
            node_config={
                "partition-id": node.partition,
                "num-partitions": self.count,
                "study-seed": node.own_seed,
            },
            state=RecordDict() if node.state is None else node.state,
            run_config=dict(self.run_config),
        )
        message = train_message(_own_records(content), node.node_id, name="simulated")
        message.metadata.message_type = message_type
        with generators.restored(), lent(node.folder) if self.silos else nullcontext() as folder:
            if folder:
                context.node_config[FOLDER_KEY] = str(folder)
            seed_generators((node.own_seed + server_round) % 2**32)
            try:
                reply = self.client_app(message, context)
            # As on a SuperNode, this becomes an error reply.
            except (Exception, SystemExit) as error:
                return _error(error)
        node.state = context.state
        if not isinstance(reply, Message):
            return _error(TypeError(f"the handler returned {type(reply).__name__}, not a Message"))
        return reply.error if reply.has_error() else _own_records(reply.content)


def _own_records(content: RecordDict) -> RecordDict:
    """As if they had travelled: whoever gets them may empty or change them."""
    return RecordDict({key: record.copy() for key, record in content.items()})


def _error(error: BaseException) -> Error:
    return Error(flower.ErrorCode.CLIENT_APP_RAISED_EXCEPTION, described(error))


def _for_any_strategy(reply: RecordDict, keys: list[str] | None) -> RecordDict | Error:
    """The reply's arrays, with the weights that Flower's strategies ask for.

    The older API knows arrays by position, so they are given the model's `keys` again.
    """
    if (count := len(reply.array_records)) != 1:
        return _error(ValueError(f"a reply must hold one ArrayRecord, and holds {count}"))
    (arrays,) = reply.array_records.values()
    if keys is not None:
        if len(arrays) != len(keys):
            return _error(ValueError(f"the reply has {len(arrays)} of {len(keys)} arrays"))
        arrays = ArrayRecord(dict(zip(keys, arrays.values(), strict=True)))
    counts = (each[key] for each in reply.metric_records.values() for key in COUNTS if key in each)
    if isinstance(examples := next(counts, 1), list):
        return _error(ValueError("num-examples must be one number, and is a list"))
    return RecordDict({"arrays": arrays, "metrics": weighing(examples)})
