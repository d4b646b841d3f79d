"""What runs in each hospital. `answer` charges the run, and sends a masked sum with its noise."""

from typing import Any

import pandas as pd
import torch
from flwr.app import Context, Message
from flwr.clientapp import ClientApp
from torch import nn
from torch.utils.data import TensorDataset

from fl_dpftrl.frameworks import pytorch
from fl_dpftrl.silos import answer, statistics
from hospitals.task import COLUMNS, make_model

app = ClientApp()


@app.query()
def query(message: Message, context: Context) -> Message:
    table, folder = own(context)
    return answer(message, ids=table["id"], table=table[list(COLUMNS)], folder=folder)


@app.train()
def train(message: Message, context: Context) -> Message:
    table, folder = own(context)
    model, dataset = prepared(message, table)
    gradients = pytorch.gradients(model, nn.BCEWithLogitsLoss(), dataset)
    return answer(message, ids=table["id"], gradients=gradients, folder=folder)


@app.evaluate()
def evaluate(message: Message, context: Context) -> Message:
    table, folder = own(context)
    predictions = pytorch.predictions(*prepared(message, table))
    return answer(message, ids=table["id"], predictions=predictions, folder=folder)


def own(context: Context) -> tuple[Any, str]:
    """The hospital's table and its folder. As text, no cell changes how another is read."""
    node = context.node_config
    if "dpftrl-folder" in node:
        return pd.read_csv(node["table"], dtype=str), str(node["dpftrl-folder"])
    folder = f"{context.run_config['simulation']}/hospital-{node['partition-id']}"
    return pd.read_csv(f"{folder}.csv", dtype=str), folder


def prepared(message: Message, table: Any) -> tuple[nn.Module, TensorDataset]:
    facts = statistics(message)
    died = torch.tensor((table["died"] == "1").to_numpy(), dtype=torch.float32)[:, None]
    return make_model(facts.feature_count), TensorDataset(torch.tensor(facts.encode(table)), died)
