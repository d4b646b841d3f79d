"""The numbers in the docs' snippets train the demo's digits as well as the docs say."""

import functools
import re
import tomllib
from pathlib import Path

import numpy as np
import pytest
from scipy.special import softmax

from fl_dpftrl import strategies
from fl_dpftrl.simulations.data import DataSource, load_federation
from tests.strategies.federation import Nodes, record, reply_with, train, values

ROOT = Path(__file__).parents[2]


@functools.cache
def digits():
    return load_federation(DataSource())


def accuracy_of(strategy):
    """A linear model, on which each node takes one step of SGD at a rate of 0.1."""
    data = digits()
    x, y = data.train.features.reshape(len(data.train.labels), -1), data.train.labels

    def step(message):
        node, (w, b) = message.metadata.dst_node_id - 10, values(message.content["arrays"]).values()
        rows = slice(*data.offsets[node : node + 2])
        errors = (softmax(x[rows] @ w + b, axis=1) - np.eye(10)[y[rows]]) * 0.1 / len(y[rows])
        return reply_with(message, record(w=w - x[rows].T @ errors, b=b - errors.sum(axis=0)))

    model = record(w=np.zeros((784, 10)), b=np.zeros(10))
    w, b = values(train(strategy, Nodes(data.population, step), model).arrays).values()
    scores = data.test.features.reshape(len(data.test.labels), -1) @ w + b
    return np.mean(scores.argmax(axis=1) == data.test.labels)


def first_block(page, language):
    return re.search(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)[1]


def from_the_readme(monkeypatch):
    monkeypatch.setattr(strategies, "DPFTRL", functools.partial(strategies.DPFTRL, seed=0))
    _, of_nodes = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    exec(of_nodes, names := {})
    return names["strategy"]


def from_the_run_config(monkeypatch):
    table = tomllib.loads(first_block("docs/reference/strategy.md", "toml"))["tool"]["flwr"]["app"][
        "config"
    ]
    keys = {f"dpftrl.{key}": value for key, value in table["dpftrl"].items()}
    return strategies.DPFTRL.from_run_config(keys, seed=1)


@pytest.mark.parametrize(
    "build", [from_the_readme, pytest.param(from_the_run_config, marks=pytest.mark.slow)]
)
def test_a_snippet_reaches_83_percent_and_is_not_told_to_change(build, monkeypatch, caplog):
    assert accuracy_of(build(monkeypatch)) >= 0.83
    assert "clipping_norm" not in caplog.text
