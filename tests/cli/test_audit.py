import sys

import pytest

from fl_dpftrl.mechanisms import MECHANISMS

QUICK = ("audit", "--rounds", 1, "--epsilon", 8, "--seed", 0)

OWN_STRATEGY = """
import itertools
from fl_dpftrl import make_plan
from fl_dpftrl.strategies import DPFTRL

plan, seeds = make_plan(rounds=1, epsilon=8.0, delta=1e-6), itertools.count()
print("imported")

def build(**more):
    print("built")
    return DPFTRL(plan, clipping_norm=1.0, num_sampled_clients=250, seed=next(seeds), **more)

def durable():
    return build(state_dir="state")
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    (tmp_path / "audited.py").write_text(OWN_STRATEGY)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield tmp_path
    sys.modules.pop("audited", None)


def test_a_passed_audit_exits_0_and_says_what_it_cannot_do(cli):
    finished = cli(*QUICK, "--array", "kernel", "--array", "bias")
    assert finished.status == 0
    assert "claimed ε      8\n" in finished.stdout
    assert "spread over 2 arrays" in finished.stdout
    assert finished.stdout.endswith("An audit can refute a guarantee. It cannot prove one.\n")


def test_a_claim_that_is_too_low_exits_1_with_only_json_on_stdout(cli, project):
    finished = cli(
        "audit", "--strategy", "audited:build", "--claimed-epsilon", 6, "--seed", 0, "--json"
    )
    report = finished.json
    assert (finished.status, report["passed"]) == (1, False)
    assert (report["claimed_epsilon"], report["delta"], report["canaries"]) == (6, 1e-6, 5000)
    assert report["epsilon_lower_bound"] < 6 < report["estimate_interval"][0]
    assert report["estimated_epsilon"] == pytest.approx(8, rel=0.1)
    assert [probe["verdict"] for probe in report["probes"]] == ["pass"] * 14


def test_a_state_folder_is_refused(cli, project):
    finished = cli("audit", "--strategy", "audited:durable")
    assert (finished.status, finished.stdout) == (2, "")
    assert "state_dir" in finished.stderr
    assert not (project / "state").exists()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--strategy", "nowhere:build"], "No module named 'nowhere'"),
        (["--strategy", "a:b", "--epsilon", 2], "--epsilon sets up our own strategy"),
        (["--rounds", 100_000], "rounds must be a whole number from 1 to 2,048"),
        (["--mechanism", "missing.npy"], "No such file"),
        (["--cohort", 0], "cohort must be"),
        (["--consortium", 3], "goes with --unit record"),
        (["--colluders", 2], "goes with --consortium"),
        (["--strategy", "a:b", "--consortium", 3], "--consortium sets up our own strategy"),
        (["--canaries", 10], "canaries must be"),
        (["--seed", -1], "seed must be"),
        (["--epsilon", 1, "--noise-multiplier", 1], "exactly one"),
        (["--population", 100], "cohort=250 is more than population=100"),
    ],
)
def test_bad_input_exits_2_with_one_line(cli, arguments, cause):
    finished = cli("audit", *arguments)
    assert (finished.status, finished.stdout) == (2, "")
    assert cause in finished.stderr
    assert finished.stderr.count("\n") == 1


@pytest.mark.slow
@pytest.mark.parametrize("unit", ["node", "record"])
def test_a_sampled_plan_passes_and_its_estimate_meets_the_claim(cli, unit):
    finished = cli(
        *("audit", "--unit", unit, "--participation", "sampled", "--mechanism", "banded"),
        *("--bands", 2, "--rounds", 6, "--epsilon", 4, "--seed", 0, "--json"),
    )
    report = finished.json
    assert (finished.status, report["unit"], report["canary_rounds"] > 2.9) == (0, unit, True)
    assert report["estimate_interval"][0] < 4 < report["estimate_interval"][1] < 5
    assert 0 < report["epsilon_lower_bound"] < 4
    assert {probe["verdict"] for probe in report["probes"]} == {"pass"}


@pytest.mark.slow
@pytest.mark.parametrize("mechanism", MECHANISMS)
def test_every_mechanism_passes_with_nodes_that_return(cli, mechanism):
    participation = "cyclic" if mechanism == "dense" else "separated"
    finished = cli(
        *("audit", "--mechanism", mechanism, "--rounds", 8, "--min-separation", 4),
        *("--participation", participation, "--seed", 0, "--json"),
    )
    report = finished.json
    assert (finished.status, report["claimed_epsilon"], report["canary_rounds"]) == (0, 2, 2)
    assert 0 < report["epsilon_lower_bound"] < 2
    assert {probe["verdict"] for probe in report["probes"]} == {"pass"}
    # A tree is accounted as if all its nodes were released, and the models reveal less.
    if not mechanism.startswith("tree"):
        assert report["estimated_epsilon"] == pytest.approx(2, rel=0.1)
