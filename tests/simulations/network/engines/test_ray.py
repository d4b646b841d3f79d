import json
import re
import sys
import tempfile

import numpy as np
import pytest

from tests.servers import EXAMPLES, Servers

PROGRAMS = "tests.simulations.network.engines.programs"

pytestmark = pytest.mark.slow


@pytest.fixture
def servers(tmp_path):
    # A cluster leaves its address in Ray's folder, where later runs would try to join it.
    # `tmp_path` is too long for Ray's sockets.
    with tempfile.TemporaryDirectory() as folder, Servers(tmp_path) as servers:
        servers.environment |= {"PYTHONPATH": str(EXAMPLES.parent), "RAY_TMPDIR": folder}
        yield servers


def test_both_engines_give_the_same_model(servers, tmp_path):
    program = servers.start("program", sys.executable, "-m", PROGRAMS, "both_engines")
    assert servers.wait_for_exit(program) == 0, servers.log("program")

    error = (tmp_path / "error.txt").read_text()
    assert "A Ray worker failed" in error
    assert "'arrays'" in error
    for name in ("non-private", "flower-dp", "blt"):
        local = [np.load(tmp_path / f"local-{name}-{seed}.npy") for seed in (0, 1)]
        on_ray = [np.load(tmp_path / f"ray-{name}-{seed}.npy") for seed in (0, 1)]
        np.testing.assert_allclose(on_ray, local, rtol=0, atol=1e-5)
        assert np.abs(local[0] - local[1]).max() > 0.1
    assert servers.sockets
    servers.wait_until(lambda: not servers.named("raylet"), "Ray to stop")


def test_an_app_keeps_its_state_and_its_errors_on_ray(servers, tmp_path):
    program = servers.start("program", sys.executable, "-m", PROGRAMS, "an_app_on_both_engines")
    assert servers.wait_for_exit(program) == 0, servers.log("program")
    local, on_ray = (json.loads((tmp_path / f"{e}.json").read_text()) for e in ("local", "ray"))
    assert on_ray == local
    assert all(errors["count"] for errors in local["client_errors"].values())
    local, on_ray = ((tmp_path / f"{e}-folder.json").read_text() for e in ("local", "ray"))
    assert on_ray == local


@pytest.mark.long
def test_a_study_uses_both_nodes_of_an_existing_cluster(servers, tmp_path, cli):
    witnesses = tmp_path / "witnesses"
    witnesses.mkdir()
    servers.environment["WITNESSES"] = str(witnesses)
    cluster = servers.start("cluster", sys.executable, "-m", PROGRAMS, "two_node_cluster")
    servers.wait_until(
        lambda: "is up" in servers.log("cluster") or cluster.poll() is not None, "the cluster"
    )
    assert cluster.poll() is None, servers.log("cluster")
    (servers.environment["RAY_ADDRESS"],) = re.findall(r"at (\S+) is up", servers.log("cluster"))

    command = ["simulate", "--model", f"{PROGRAMS}:witnessed_model", "--rounds", "10", "--json"]
    (on_ray,) = json.loads(servers.call("fl-dpftrl", *command, "--engine", "ray"))["runs"]
    (local,) = cli(*command).json["runs"]

    assert (on_ray["failure"], local["failure"]) == (None, None)
    assert on_ray["accuracy"] > 0.5
    np.testing.assert_allclose(on_ray["accuracy_by_round"], local["accuracy_by_round"], atol=0.0015)
    assert len(list(witnesses.iterdir())) == 2
    assert len(servers.named("raylet")) == 2, "A cluster that was joined must be left running."
