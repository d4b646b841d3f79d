"""What a ServerApp trains with, in one form for both of Flower's APIs and for a loop of its own."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, RecordDict
from flwr.server import strategy as older
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg, Strategy

from fl_dpftrl.simulations.learners.apps.nodes import AppNodes, Form, as_sent
from fl_dpftrl.simulations.learners.folders.older_api import FromOlderApi
from fl_dpftrl.simulations.learners.folders.stand_in import Beginning, StandIn
from fl_dpftrl.simulations.user_functions import UnfitAppError
from fl_dpftrl.strategies.collectors.consortium.roll import Roll
from fl_dpftrl.strategies.message_api import MessageStrategy
from fl_dpftrl.strategies.older_api import OlderStrategy
from fl_dpftrl.strategies.transport.older_types import parameters_of

_NO_CLIPPING = {"clipping_norm": 1e30}  # The mods that go with Flower's DP strategies need one.


@dataclass(frozen=True)
class AppServer:
    """Its strategy has a state, so each use needs a new one of these."""

    strategy: Strategy
    name: str | None
    """The app's own strategy without privacy, or None where `strategy` only stands for it."""
    arrays: ArrayRecord
    train_config: ConfigRecord
    evaluate_config: ConfigRecord
    evaluate_fn: Callable[[int, ArrayRecord], Any] | None
    first_messages: list[Message]
    """Those of a loop that has no strategy."""
    further_config: dict[str, Any] = field(default_factory=dict)

    def ask(self, server_round: int, arrays: ArrayRecord, grid: Grid) -> list[Message]:
        messages = self.first_messages or list(
            self.strategy.configure_train(server_round, arrays, self.train_config, grid)
        )
        for message in messages if self.further_config else ():
            for config in message.content.config_records.values():
                config.update(self.further_config)
        return messages

    def training_forms(self, rounds: int, nodes: AppNodes) -> tuple[list[Form], int]:
        """What it sends in each round, and to how many nodes in the first."""
        forms: list[Form] = []
        cohort = 0
        for server_round in range(1, rounds + 1):
            messages = self.ask(server_round, self.arrays, StandIn(nodes))
            if not (messages or forms):
                raise UnfitAppError("The ServerApp sends no node a training message in round 1.")
            forms.append(Form.of(messages[0]) if messages else forms[-1])
            cohort = cohort or len(messages)
        return forms, cohort

    def evaluation_form(self, rounds: int, nodes: AppNodes, training: Form) -> Form:
        """Also where the app has switched its evaluation off."""
        config, grid = self.evaluate_config, StandIn(nodes)
        if not self.first_messages:
            for message in self.strategy.configure_evaluate(rounds, self.arrays, config, grid):
                return Form.of(message)
        names = (training.arrays_key, training.config_key)
        arrays_key, config_key = (name.replace("fitins.", "evaluateins.") for name in names)
        return Form(arrays_key, config_key, RecordDict({config_key: config}), MessageType.EVALUATE)


def server_of(found: Beginning, nodes: AppNodes) -> AppServer:
    strategy: Any = _ours_in(found.strategy) or found.strategy
    given, further = found.arguments, {}
    while _is_flowers_wrapper(strategy):
        strategy, further = strategy.strategy, _NO_CLIPPING
    arrays, evaluate_fn = given.get("initial_arrays"), given.get("evaluate_fn")
    name, messages = None, []
    if isinstance(strategy, OlderStrategy):
        strategy = older.FedAvg(
            initial_parameters=parameters_of(strategy._initial_model),
            on_fit_config_fn=strategy._fit_config,
            on_evaluate_config_fn=strategy._evaluate_config,
            evaluate_fn=strategy._evaluate_fn,
        )
    elif isinstance(strategy, MessageStrategy):
        keys = {key: getattr(strategy, key) for key in ("arrayrecord_key", "configrecord_key")}
        strategy = FedAvg(**keys, min_train_nodes=1, min_evaluate_nodes=1, min_available_nodes=1)
        further = _NO_CLIPPING
    elif isinstance(strategy, older.Strategy) or (strategy and arrays is not None):
        name = type(strategy).__name__
    else:
        strategy, messages = FedAvg(), found.messages
        arrays = messages[0].content[Form.of(messages[0]).arrays_key]
    if isinstance(strategy, older.Strategy):
        strategy = FromOlderApi(strategy)
        arrays, evaluate_fn = strategy.initial_arrays(StandIn(nodes)), strategy.evaluate
    if not isinstance(arrays, ArrayRecord) or not arrays:
        raise UnfitAppError(f"The ServerApp's first model holds no arrays: {arrays!r:.80}")
    configs = (
        ConfigRecord({**(given.get(f"{k}_config") or {}), **found.statistics})
        for k in ("train", "evaluate")
    )
    train_config, evaluate_config = configs
    return AppServer(
        strategy, name, arrays, train_config, evaluate_config, evaluate_fn, messages, further
    )


def _ours_in(strategy: object) -> MessageStrategy | OlderStrategy | None:
    """The strategy if it is one of ours, or one of ours that it wraps."""
    held = (strategy, *getattr(strategy, "__dict__", {}).values())
    return next((each for each in held if isinstance(each, MessageStrategy | OlderStrategy)), None)


def _is_flowers_wrapper(strategy: object) -> bool:
    names = (
        kind.__name__ for kind in type(strategy).__mro__ if kind.__module__.startswith("flwr.")
    )
    return any(name.startswith("DifferentialPrivacy") for name in names)


def settings_of(found: Beginning) -> dict[str, Any]:
    """The settings of a study that the app has made already. With a plan, that is most of them."""
    settings = {"rounds": found.arguments.get("num_rounds") or None}
    if ours := _ours_in(found.strategy):
        run = ours._run
        plan, cohort = run.plan, run.settings.cohort
        settings = {key: plan.arguments.get(key) for key in ("epsilon", "delta")}
        settings |= {"rounds": plan.rounds, "unit": plan.unit, "cohort": cohort}
        settings["population"] = plan.population or cohort * plan.min_separation
        settings["silos"] = getattr(run.selection, "silos", None)
        if plan.unit == "record":
            settings |= {"statistics": plan.statistics, "holdout": plan.holdout}
        if isinstance(roll := getattr(ours, "_courier", None), Roll):
            settings["colluders"] = roll.consortium.colluders
    return {name: value for name, value in settings.items() if value is not None}


class OwnTraining(Strategy):
    """The app's strategy, whose messages and replies pass as they are. It evaluates nothing."""

    def __init__(self, server: AppServer, nodes: AppNodes) -> None:
        self._server, self._nodes = server, nodes

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        messages = self._server.ask(server_round, arrays, StandIn(self._nodes, grid.get_node_ids()))
        return as_sent(messages, server_round)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, None]:
        return self._server.strategy.aggregate_train(server_round, replies)[0], None

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        return []

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> None:
        """There are no replies."""

    def summary(self) -> None:
        """A study shows no log."""
