"""The deployment of docs/how-to/deployment.md: what its proxy lets through, what it survives."""

import json
import re
import time

import pytest
from flwr.common.constant import FLWR_PRIVATE_MAX_ARRAY_CHUNK_SIZE
from flwr.proto.message_pb2 import PushObjectRequest
from flwr.supercore.protobuf.translation import PROTOBUF_REQUEST_TYPES

from tests.examples.documented import EPSILON, Deployment
from tests.servers import Servers

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with Servers(tmp_path_factory.mktemp("deployment")) as servers:
        site = Deployment(servers)
        site.follow("Copy the app")
        site.follow("Make certificates and keys")
        site.start_superlink()
        site.start_proxy()
        yield site


def test_the_proxy_forwards_the_calls_of_a_registered_node_and_no_other(site):
    routes = {path for _, path in PROTOBUF_REQUEST_TYPES}
    assert {path.split("/")[2] for path in routes} == {"fleet", "control", "runtime"}
    answers = {path: site.request(site.proxy_port, path) for path in routes}

    for_nodes = {path for path in routes if "/fleet/" in path and "register" not in path}
    assert len(for_nodes) == 10
    # These requests are not signed, so the SuperLink turns them away in its turn.
    assert {answers[path] for path in for_nodes} == {(401, "superlink")}
    assert {answers[path] for path in routes - for_nodes} == {(404, "proxy")}


@pytest.mark.parametrize(
    ("method", "path"), [("POST", "/v1/control/list-runs"), ("GET", "/openapi.json")]
)
def test_what_the_superlink_gives_to_anyone_is_closed_at_the_proxy(site, method, path):
    assert site.request(site.link_port, path, method=method) == (200, "superlink")
    assert site.request(site.proxy_port, path, method=method) == (404, "proxy")


@pytest.mark.parametrize(
    "target",
    [
        "/v1/fleet/../control/list-runs",
        "/v1/fleet/get-run/../../control/list-runs",
        "/v1/fleet/%2e%2e/control/list-runs",
        "/v1/fleet/..%2fcontrol/list-runs",
        "/v1/control/list-runs/../../fleet/get-run",
        "/v1/control/list-runs%3f/../../fleet/get-run",
        "/v1/control/list-runs?/v1/fleet/get-run",
        "/v1/fleet/get-run%0a",
        "//v1/fleet/get-run",
        "/V1/FLEET/get-run",
        "https://localhost/v1/control/list-runs",
    ],
)
def test_a_path_that_only_resembles_a_nodes_call_stops_at_the_proxy(site, target):
    assert site.request(site.proxy_port, target) == (404, "proxy")


def test_the_proxy_takes_flowers_largest_piece_of_an_array_and_has_a_limit(site):
    path, piece = "/v1/fleet/push-object", bytes(FLWR_PRIVATE_MAX_ARRAY_CHUNK_SIZE)
    body = PushObjectRequest(object_content=piece).SerializeToString()
    assert site.request(site.proxy_port, path, body) == (401, "superlink")
    assert site.request(site.proxy_port, path, **{"Content-Length": 65 << 20}) == (413, "proxy")


def test_nodes_train_through_the_proxy_while_a_node_the_serverapp_and_the_superlink_stop(site):
    servers = site.servers
    site.follow("Register the nodes")

    assert {file.stat().st_mode & 0o077 for file in servers.folder.glob("superlink.db*")} == {0}

    # One node a round, three rounds apart: two nodes can do two rounds and no third.
    site.start_node(1)
    site.start_node(2)
    site.train("first-run")
    servers.wait_for_log("first-run", "Round 2/6")
    before = site.online()
    assert len(before) == 2

    site.stop_node(1)
    assert len(site.online()) == 1
    site.start_node(1)
    servers.wait_until(lambda: site.online() == before, "node 1 to come back")
    time.sleep(2)  # The strategy looks for nodes several times a second.

    # Had the restarted node passed for a new one, it would have been sent round 3 by now.
    site.start_node(3)
    servers.wait_until(lambda: 4 in site.rounds_sent(), "round 4 to be sent")
    assert site.rounds_of(3) == [3]

    (server_app,) = servers.named("flwr-serverapp")
    server_app.kill()
    assert 3 <= site.status()["rounds_done"] < 5

    # Only node 3 may take round 6, so the second run cannot end without it.
    site.stop_node(3)
    site.train("second-run")
    servers.wait_for_log("second-run", "Round 5/6")

    # The ServerApp outlives its SuperLink by some seconds, and holds the state folder meanwhile.
    # It is paused here, so that it still does when the next one starts, however slow that is.
    (server_app,) = servers.named("flwr-serverapp")
    server_app.suspend()
    site.superlink.kill()
    servers.wait_for_exit(site.superlink)
    site.start_superlink()
    third_run = site.train("third-run")
    servers.wait_for_log("third-run", "is in use by another process")
    server_app.resume()
    site.start_node(3)
    assert servers.wait_for_exit(third_run) == 0
    assert servers.outcome("private") == "finished:completed", servers.log("third-run")
    servers.wait_until(lambda: site.online() > before, "the other nodes to connect again")

    assert "6 of 6" in site.follow("Check the outcome")
    status = site.status()
    assert status["rounds_done"] == 6
    assert status["epsilon_spent"] == pytest.approx(EPSILON, rel=1e-4)
    assert status["epsilon_spent"] <= EPSILON
    turns = sorted(sorted(set(site.rounds_of(node))) for node in site.nodes)
    assert turns == [[1, 4], [2, 5], [3, 6]]
    assert "Round 3/6" not in servers.log("second-run")
    assert "Round 5/6" not in servers.log("third-run")
    (weights,) = re.findall(r"Final weights (\[.*\])", servers.log("third-run"))
    assert json.loads(weights) == pytest.approx([1.0, -1.0], abs=0.15)

    assert servers.wait_for_exit(site.train("rehearsal", "dpftrl.rehearse=true")) == 0
    assert servers.outcome("private") == "finished:completed"
    assert "every reply was usable" in servers.log("rehearsal")
    assert "Final weights" not in servers.log("rehearsal")
