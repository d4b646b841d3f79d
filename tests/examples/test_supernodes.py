"""Strategies on one real SuperLink with four real SuperNodes."""

import json
import re
import runpy
import shutil

import numpy as np
import pytest

from tests.servers import EXAMPLES, Servers

NODES = ["node0", "node1", "node2", "node3"]

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def federation(tmp_path_factory):
    with Servers(tmp_path_factory.mktemp("supernodes")) as servers:
        yield servers, servers.start_superlink(simulation=False)


@pytest.fixture
def servers(federation):
    """The servers with every node running, also after a test that killed one."""
    servers, superlink = federation
    for number, name in enumerate(NODES):
        if not servers.is_running(name):
            servers.start_supernode(name, superlink, {"partition-id": number, "data-seed": number})
    return servers


def released(servers, state):
    """The status of a state folder, and the one array of its last model."""
    status = json.loads(servers.call("fl-dpftrl", "status", state, "--json"))
    servers.call("fl-dpftrl", "export", state, "--out", state.with_name("model.npz"))
    with np.load(state.with_name("model.npz")) as model:
        (weights,) = model.values()
    return status, weights


def clipped(update, norm):
    return update * min(1, norm / np.linalg.norm(update))


def test_a_sampled_plan_draws_each_node_by_a_coin_in_its_groups_rounds(servers, tmp_path):
    app = shutil.copytree(EXAMPLES / "deployment", tmp_path / "app")
    head, table, _ = (app / "pyproject.toml").read_text().partition("config.dpftrl]\n")
    settings = f"""
        state-dir = "{tmp_path / "state"}"
        participation = "sampled"
        mechanism = "banded"
        bands = 2
        population = 4
        cohort = 1
        rounds = 8
        epsilon = 8.0
        delta = 1e-5
        min-available-nodes = 4
        clipping-norm = 0.5
    """
    (app / "pyproject.toml").write_text(head + table + settings)
    run = servers.run(app)

    assert run.status == "finished:completed", run.log
    turns = [re.findall(r"Training in round (\d+)", servers.log(node)) for node in NODES]
    assert all(len({int(number) % 2 for number in rounds}) <= 1 for rounds in turns), turns
    # Four nodes have four turns each, and take each with probability 1/2.
    assert 0 < sum(map(len, turns)) < 16
    assert len(re.findall(r"Round \d/8: ", run.log)) == 8
    assert "usable" not in run.log, "The log must not say how many were drawn."

    status, _ = released(servers, tmp_path / "state")
    assert status["finished"]
    assert 7.9 < status["epsilon_spent"] <= 8
    assert (status["statement"]["bands"], status["statement"]["sampling_probability"]) == (2, 0.5)


def test_secagg_sums_the_survivors_when_a_node_is_killed_in_the_round(servers, tmp_path):
    victim, *survivors = NODES
    received = servers.log(victim).count("Receiving: train message")
    settings = {
        "dpftrl.state-dir": str(tmp_path / "state"),
        "dpftrl.rounds": 1,
        "dpftrl.cohort": 4,
        "dpftrl.min-usable-replies": 3,
        "dpftrl.epsilon": 1e6,  # With next to no noise, the model shows whose updates it holds.
        "num-shares": 4,
    }
    name = servers.submit(EXAMPLES / "secagg", settings)

    # The third message asks for the masked update. By then the others mask theirs against this
    # node's key, so the server must rebuild that key from their shares.
    servers.wait_for_log(victim, "Receiving: train message", times=received + 3)
    servers.kill(victim)
    run = servers.finish(name)

    assert run.status == "finished:completed", run.log
    assert re.search(r"Round 1/1.* 3 usable", run.log), run.log
    status, weights = released(servers, tmp_path / "state")
    assert status["finished"]
    task = runpy.run_path(EXAMPLES / "secagg/secagg_app/task.py")
    updates = [
        clipped(task["train"](np.zeros(5), task["make_examples"](1 + NODES.index(node), 30)), 1.0)
        for node in survivors
    ]
    np.testing.assert_allclose(weights, sum(updates) / 4, atol=0.002)
