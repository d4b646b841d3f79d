"""Survival in ten silos, with a discrete-time hazard, against a Cox model of the pooled records.

Both are linear in the same scaled features, and are judged by Harrell's concordance on a fifth of
the table that neither has seen. Ours finds its own norm and step, and is the mean of three seeds.
"""

import logging
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from flwr.app import Message
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from benchmarks.harness import Row
from benchmarks.settings.data import survival
from fl_dpftrl import make_plan
from fl_dpftrl.frameworks import pytorch
from fl_dpftrl.silos import answer
from fl_dpftrl.simulations.network.grid import LocalGrid
from fl_dpftrl.strategies import SiloDPFTRL

ROUNDS = 50
# In days, from what is known of each study's length and of its patients.
EDGES = {
    "support2": [0, 7, 30, 90, 365, 1095, 2190],
    "flchain": [0, 730, 1460, 2190, 2920, 3650, 5475],
}


class Hazards(nn.Module):  # type: ignore[misc]
    def __init__(self, features: int, periods: int) -> None:
        super().__init__()
        self.risk = nn.Linear(features, 1, bias=False)
        self.baseline = nn.Parameter(torch.full((periods,), -2.0))

    def forward(self, x: Tensor) -> Any:
        return self.risk(x) + self.baseline


def hazard_loss(edges: Tensor, logits: Tensor, outcomes: Tensor) -> Any:
    time, event, starts, ends = outcomes[:, :1], outcomes[:, 1:], edges[:-1], edges[1:]
    happened = event * (time >= starts) * (time < ends)
    at_risk = torch.maximum(happened, (time >= (starts + ends) / 2).float())
    losses = nn.functional.binary_cross_entropy_with_logits(logits, happened, reduction="none")
    return (at_risk * losses).sum(1).mean()


def split(name: str) -> tuple[TensorDataset, TensorDataset]:
    rows = survival(name)
    parts = (rows[len(rows) // 5 :], rows[: len(rows) // 5])
    train, test = (TensorDataset(torch.tensor(x.features), torch.tensor(x.targets)) for x in parts)
    return train, test


def concordance(risk: nn.Module, test: TensorDataset) -> float:
    """Of the pairs in which one is known to have had the event first, the share ranked so."""
    risks, (time, event) = risk(test.tensors[0]).detach(), test.tensors[1].T
    known = (event[:, None] == 1) & (time[:, None] < time)
    return float((1 + (risks - risks.T).sign()[known].mean()) / 2)


def pooled_cox(train: TensorDataset) -> nn.Module:
    """The maximum of Breslow's partial likelihood."""
    x, outcomes = train[train.tensors[1][:, 0].argsort(descending=True)]
    (time, event), risk = outcomes.T.contiguous(), nn.Linear(x.shape[1], 1, bias=False)
    last_at_risk = torch.searchsorted(-time, -time, right=True) - 1
    optimizer = torch.optim.LBFGS(risk.parameters(), max_iter=200, line_search_fn="strong_wolfe")

    def loss() -> Any:
        optimizer.zero_grad()
        risks = risk(x)[:, 0]
        value = ((risks.logcumsumexp(0)[last_at_risk] - risks) * event).mean()
        value.backward()
        return value

    optimizer.step(loss)
    return risk


def train_in_silos(
    model: nn.Module,
    handler: Callable[[Message, TensorDataset, Any, int], Message],
    train: TensorDataset,
    *,
    epsilon: float,
    seed: int = 0,
    silos: int = 10,
) -> None:
    """`handler` is given a silo's rows, their ids and the silo's seed."""
    sizes: dict[str, Any] = {"population": len(train), "cohort": len(train) // 5}
    plan = make_plan(rounds=ROUNDS, unit="record", epsilon=epsilon, delta=1e-5, **sizes)

    def reply(message: Message) -> Message:
        silo = message.metadata.dst_node_id - 10
        ids = np.arange(silo, len(train), silos)  # The patients' numbers never change.
        return handler(message, TensorDataset(*train[ids]), ids, seed * silos + silo)

    grid = LocalGrid(range(10, 10 + silos), lambda sent: list(map(reply, sent)))
    strategy = SiloDPFTRL(plan, min_available_nodes=silos, seed=seed)
    pytorch.load(model, strategy.start(grid, pytorch.arrays(model)).arrays)


def private(name: str, epsilon: float, seed: int) -> float:
    torch.manual_seed(seed)
    (train, test), edges = split(name), torch.tensor(EDGES[name])
    model = Hazards(train.tensors[0].shape[1], len(edges) - 1)

    def handler(message: Message, rows: TensorDataset, ids: Any, seed: int) -> Message:
        gradients = pytorch.gradients(model, partial(hazard_loss, edges), rows)
        return answer(message, ids=ids, gradients=gradients, seed=seed)

    train_in_silos(model, handler, train, epsilon=epsilon, seed=seed)
    return concordance(model.risk, test)


def run() -> Iterator[Row]:
    logging.disable(logging.WARNING)
    torch.manual_seed(0)
    for name in EDGES:
        train, test = split(name)
        cox = concordance(pooled_cox(train), test)
        for epsilon in (1, 8):
            found = [private(name, epsilon, seed) for seed in range(3)]
            mean = statistics.mean(found)
            work = f"{name}, {len(train):,} patients, ε = {epsilon}"
            ours = f"{mean:.3f} ± {statistics.stdev(found):.3f}"
            yield Row(work, ours, f"pooled Cox: {cox:.3f}", f"{mean - cox:+.3f}")
