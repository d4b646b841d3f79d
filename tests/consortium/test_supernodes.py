"""Three guarded SuperNodes behind TLS, as docs/how-to/consortium.md and joining.md set them up."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

from fl_dpftrl.silos.folder.report import report_of
from fl_dpftrl.strategies.storage.public import read_status
from tests.examples.documented import Deployment, commands_of
from tests.servers import Servers, free_ports

pytestmark = pytest.mark.slow

APPS = Path(__file__).with_name("apps")
SILOS = ("leeds", "york", "hull")
STAFF, COORDINATOR = commands_of("joining.md"), commands_of("consortium.md")


class Sites:
    """Each silo works in a folder of its name. Short commands run in this process, to save time."""

    def __init__(self, servers, cli, monkeypatch):
        self.servers, self.root, self._cli, self._patch = servers, servers.folder, cli, monkeypatch
        self.server = server = Deployment(servers)
        server.follow("Copy the app")
        server.follow("Make certificates and keys")
        server.start_superlink()
        server.start_proxy()
        server.follow("Register the nodes")
        shutil.rmtree(self.root / "app")
        shutil.copytree(APPS / "wards", self.root / "app")
        servers.call("bash", "-euc", COORDINATOR["Hand out the app"])

        lines = [self._prepare(name, number) for number, name in enumerate(SILOS, 1)]
        (self.root / "consortium.toml").write_text("\n".join(["[silos]", *lines]))
        for name in SILOS:
            shutil.copy(self.root / "consortium.toml", self.root / name)
            self.follow(name, "Join")
            self.follow(name, "Read and approve the app")
            self.start(name)

    def _prepare(self, name, number):
        (here := self.root / name).mkdir()
        shutil.copy(next(self.root.glob("*.wards.*.fab")), here / "app.fab")
        shutil.copy(self.root / "keys/ca.crt", here)
        line = self.follow(name, "Make the folder").splitlines()[1]
        shutil.copy(self.root / f"keys/node{number}", here / "node")  # This one is registered.
        rng = np.random.default_rng(number)
        ward = rng.choice(["day", "intensive"], 1000, p=[0.7, 0.3])
        died = rng.random(1000) < np.where(ward == "day", 0.1, 0.7)
        rows = [f"{name}-patient-{n},{ward[n]},{died[n]:d}" for n in range(1000)]
        (here / "patients.csv").write_text("\n".join(["id,ward,died", *rows]))
        return line

    def follow(self, name, heading, **words):
        self._patch.chdir(self.root / name)
        printed = ""
        for line in STAFF[heading].replace("leeds", name).splitlines():
            program, *arguments = (words.get(word, word) for word in line.split())
            if program == "fl-dpftrl":
                finished = self._cli(*arguments)
                assert finished.status == 0, finished.stderr
                printed += finished.stdout
            else:
                self.servers.call("bash", "-euc", f"cd {name}; {line}")
        return printed

    def start(self, name):
        command = STAFF["Start the SuperNode"].replace("9094", str(*free_ports(1)))
        command = command.replace("coordinator.example:8443", f"127.0.0.1:{self.server.proxy_port}")
        self.servers.start(name, "bash", "-euc", f"cd {name}; exec {command}")

    def train(self, name):
        return self.servers.start(name, "bash", "-euc", COORDINATOR["Train"])

    def probe(self, name, *options):
        command = "flwr", "run", APPS / "probe", "private", "--stream", *options
        self.servers.start(name, *command)
        self.servers.wait_for_log(name, "Heard: ", times=2)
        return dict(re.findall(r"Heard: .*?'(\w+)'(.*)", self.servers.log(name)))

    def report(self, name):
        return report_of(self.root / name / "silo")


def only_an_approved_bundle_runs(sites, cli):
    def marks():
        return [path.parent.name for path in sites.root.glob("*/the probe ran")]

    heard = sites.probe("unapproved")
    assert heard.keys() == {"leeds", "hull"}
    assert all("has not approved the app" in reason for reason in heard.values())
    assert "refuses Flower's run" in sites.servers.log("hull")

    sites.servers.call("flwr", "build", "--app", APPS / "probe")
    (bundle,) = sites.root.glob("*.probe.*.fab")
    assert cli("silo", "approve", sites.root / "leeds/silo", bundle).status == 0
    heard = sites.probe("overridden", "--run-config", "column='name'")
    assert "--run-config changes 'column'" in heard["leeds"]
    assert not marks()
    assert not list(sites.root.glob("*/silo/flower/apps/*probe*"))

    heard = sites.probe("approved")
    assert marks() == ["leeds"]
    assert "has not approved the app" in heard["hull"]
    assert "own log says why" in heard["leeds"]
    assert "leeds-patient-0" in sites.servers.log("leeds")
    stored = b"".join(file.read_bytes() for file in sites.root.glob("superlink.db*"))
    assert b"own log says why" in stored
    assert b"leeds-patient-0" not in stored


def test_a_project_outlasts_a_killed_silo_and_server_and_other_apps_are_refused(
    tmp_path, cli, monkeypatch
):
    with Servers(tmp_path) as servers:
        sites, state = Sites(servers, cli, monkeypatch), tmp_path / "state"
        sites.train("first")
        servers.wait_for_log("first", "Round 1/4")
        (server_app,) = servers.named("flwr-serverapp")
        servers.kill("york")

        def awaits_york():
            return read_status(state)["waiting"] == "for york to answer"

        servers.wait_until(awaits_york, "the other silos to answer")
        only_an_approved_bundle_runs(sites, cli)  # The SuperLink needs a minute to miss a node.
        servers.wait_for_log("first", "Waiting to ask york again")
        servers.wait_until(awaits_york, "the server to wait for york's return")
        assert "Waiting: for york to answer" in cli("status", state).stdout
        sites.start("york")

        servers.wait_for_log("leeds", "answered round 3")
        server_app.kill()
        done = read_status(state)["rounds_done"]
        assert servers.wait_for_exit(sites.train("second")) == 0
        assert servers.outcome("private") == "finished:completed", servers.log("second")

        logs = servers.log("first"), servers.log("second")
        rounds = [re.findall(r"Round (\d)/4: .* 3 usable", log) for log in logs]
        assert rounds[1] == [str(t) for t in range(done + 1, 5)]
        assert rounds[0][:2] == ["1", "2"]
        assert "void" not in "".join(logs)
        for name in SILOS:
            (run,) = sites.report(name)["runs"]
            assert (run["state"], run["epsilon"]) == ("closed", pytest.approx(3, rel=1e-4))
            assert servers.log(name).count("charged run") == 1
            assert re.findall(r"answered round (\d)", servers.log(name)) == ["1", "2", "3", "4"]
        # A greeting from each server, and the end of training. Only round 3 can be asked twice.
        trips = re.findall(r"ROUND (\d)-.*\n.*Receiving: train", servers.log("hull"))
        assert [trips.count(t) for t in "12"] == [2, 1]
        assert len(trips) in (7, 8)

        assert cli("export", state, "--out", tmp_path / "model.npz").status == 0
        (scores,) = json.loads((tmp_path / "model.scores.json").read_text())
        assert scores["scores"]["auc"]["value"] == pytest.approx(0.8, abs=0.1)

        assert "NOT trusted" in sites.follow("hull", "The budget and the log")
        sites.follow("hull", "Backups")
        report = sites.report("hull")
        sites.follow("hull", "Leave", HASH=report["approved"][0][:8], RUN=report["runs"][0]["run"])
        assert sites.report("hull")["approved"] == []
