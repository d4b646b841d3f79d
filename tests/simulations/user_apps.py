"""Flower apps as users would write them, in NumPy."""

from pathlib import Path

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from fl_dpftrl.simulations import App

NUMPY_APP = Path(__file__).parent / "learners/folders/apps/numpy_app"
TARGET = np.array([1.0, -2.0, 0.5])


def model(values):
    return ArrayRecord({"w": Array(np.asarray(values, np.float32))})


def distance(server_round, arrays):
    error = float(np.linalg.norm(arrays["w"].numpy() - TARGET))
    return MetricRecord({"loss": error, "closeness": 1 / (1 + error), "each": [1.0, 2.0]})


def app_of(step, nodes=60, **others):
    """`step(weights, message, context)` gives a node's new weights."""
    client_app = ClientApp()

    @client_app.train()
    def train(message, context):
        weights = step(message.content["arrays"].pop("w").numpy(), message, context)
        metrics = MetricRecord({"num-examples": 1 + context.node_config["partition-id"] % 3})
        return Message(RecordDict({"mine": model(weights), "m": metrics}), reply_to=message)

    arguments = {"initial_arrays": model([0, 0, 0]), "evaluate_fn": distance} | others
    return App(client_app=client_app, nodes=nodes, **arguments)


def descending(**others):
    """Each node steps towards its own noisy copy of the target, and says so."""

    def step(weights, message, context):
        print("training")
        own = TARGET + 0.1 * np.random.standard_normal(3)  # noqa: NPY002
        return weights + message.content["config"]["lr"] * (own - weights)

    return app_of(step, train_config={"lr": 0.05}, **others)


def counting():
    """A node's step grows with the rounds that it has had, and node 0 always raises."""

    def step(weights, message, context):
        if context.node_config["partition-id"] == 0:
            raise OSError("no data here")
        memory = context.state.setdefault("memory", ConfigRecord({"rounds": 0}))
        memory["rounds"] += 1
        return weights + 0.01 * memory["rounds"]

    return app_of(step, nodes=4)


def not_an_app():
    return ClientApp()
