import json
import logging
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from flwr.serverapp.strategy import DifferentialPrivacyServerSideFixedClipping, FedAvg

from fl_dpftrl.simulations.audit import audit
from fl_dpftrl.simulations.audit.canaries import measure_response
from fl_dpftrl.simulations.audit.schedule import find_limits
from fl_dpftrl.strategies import DPFTRL, AdaptiveClipping
from tests.simulations.audit.subjects import flowers, ours, plan_for, scouted, verdicts


@pytest.mark.parametrize(
    "arguments",
    [{"mechanism": "blt"}, {"mechanism": "tree-plain"}, {"mechanism": np.eye(6) - np.eye(6, k=-2)}],
    ids=["blt", "tree-plain", "negative entries"],
)
def test_the_response_found_from_outside_gives_the_plans_worst_case(arguments):
    """Momentum and a schedule hide nothing, and the canaries' rounds and signs are the worst."""
    plan = plan_for(rounds=6, min_separation=2, **arguments)
    rates = [1, 0.1, 3, 1, 0.5, 2]
    build = ours(plan, clipping_norm=0.01, server_momentum=0.9, server_learning_rate=rates)
    subject = scouted(build)
    response = measure_response(subject, find_limits(subject), np.random.default_rng(0))

    matrix = plan.noise_multiplier * plan.noising_matrix()
    precision = np.linalg.inv(matrix @ matrix.T)
    allowed = [(a, b, c) for a in (0, 1) for b in range(a + 2, 4) for c in range(b + 2, 6)]
    worst = max(np.sqrt(abs(precision[np.ix_(rounds, rounds)]).sum()) for rounds in allowed)
    assert np.sqrt(response.pattern @ precision @ response.pattern) > 0.99 * worst
    assert response.mu == pytest.approx(worst, rel=0.05)


@pytest.mark.slow
@pytest.mark.parametrize(
    "arguments",
    [
        {"server_momentum": 0.9, "server_learning_rate": lambda t: 1 / t, "frozen_keys": ["own"]},
        {"server_optimizer": "adam"},
        {"clipping_norm": AdaptiveClipping(), "cohort_timeout": 60.0},
        {"seed": 7},
    ],
    ids=["momentum", "adam", "adaptive clipping", "fixed seed"],
)
def test_the_estimate_meets_the_claim_however_the_strategy_is_configured(arguments):
    report = audit(ours(plan_for(rounds=6, min_separation=3, mechanism="blt"), **arguments), seed=0)
    assert report.estimated_epsilon == pytest.approx(8, rel=0.1)
    assert not report.refuted
    assert verdicts(report.probes) == ({"repeated-noise": "fail"} if "seed" in arguments else {})


@pytest.mark.slow
@pytest.mark.long
def test_flowers_strategy_measures_as_the_gaussian_mechanism_that_it_is():
    report = audit(flowers(cohort=100), rounds=1, seed=0)
    # One release with multiplier 1 is μ = 1. Flower's accountant claims a little more.
    assert report.estimated_epsilon == pytest.approx(4.377178, rel=0.1)
    assert report.epsilon_lower_bound < 4.377178 < report.claimed_epsilon


def test_an_infinite_claim_is_null_in_json():
    plan = plan_for(rounds=1, epsilon=None, noise_multiplier=0.0)
    document = json.loads(json.dumps(audit(ours(plan), seed=0).as_json(), allow_nan=False))
    assert (document["claimed_epsilon"], document["passed"]) == (None, False)
    assert document["epsilon_lower_bound"] > 6


class Delegating(FedAvg):
    def __init__(self, inner):
        self.inner, inner.outer = inner, self

    def start(self, *args, **kwargs):
        return self.inner.start(*args, **kwargs)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda strategy: strategy,
        lambda strategy: DifferentialPrivacyServerSideFixedClipping(strategy, 1.0, 1.0, 100),
        lambda strategy: Delegating(Delegating(strategy)),
        lambda strategy: type("Shared", (FedAvg,), {"strategy": strategy})(),
        lambda strategy: DifferentialPrivacyServerSideFixedClipping(
            SimpleNamespace(strategy=strategy), 1.0, 1.0, 100
        ),
    ],
    ids=["bare", "in Flower's wrapper", "in wrappers of one's own", "on a class", "in a proxy"],
)
def test_a_state_folder_is_refused_before_it_is_touched(tmp_path, wrap):
    build = ours(plan_for(), state_dir=tmp_path / "state")
    with pytest.raises(ValueError, match="state_dir, so an audit would spend its real budget"):
        audit(lambda: wrap(build()))
    assert list(tmp_path.iterdir()) == []


def test_a_wrapper_that_is_known_to_what_it_wraps_is_run():
    with pytest.raises(ValueError, match="no privacy_spent"):
        audit(lambda: Delegating(ours(plan_for())()))


def test_a_function_that_does_not_build_a_fresh_strategy_is_refused():
    shared = FedAvg()
    for build, cause in [
        (shared, "must be a function"),
        (lambda: shared, "a new strategy at each call"),
        (dict, "and returned dict"),
        (lambda: 1 / 0, "Building the strategy raised ZeroDivisionError"),
    ]:
        with pytest.raises(ValueError, match=cause):
            audit(build)


def test_a_claim_is_needed_and_its_delta_cannot_be_changed():
    logging.getLogger("flwr").setLevel(logging.ERROR)
    with pytest.raises(ValueError, match="Give claimed_epsilon"):
        audit(flowers(accounted=False, cohort=4), rounds=1)
    with pytest.raises(ValueError, match="claim is at δ = 1e-05"):
        audit(ours(plan_for(rounds=1)), delta=1e-3)
    assert logging.getLogger("flwr").level == logging.ERROR


def test_a_claim_of_nan_is_refused_since_nothing_could_exceed_it():
    class ClaimsNan(DPFTRL):
        def privacy_spent(self):
            return replace(super().privacy_spent(), epsilon=float("nan"))

    with pytest.raises(ValueError, match="Give claimed_epsilon"):
        audit(ours(plan_for(rounds=1), ClaimsNan))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("rounds", 2049),
        ("claimed_epsilon", float("nan")),
        ("delta", 0),
        ("population", 0),
        ("canaries", 4999),
        ("arrays", "weight"),
        ("metrics", []),
        ("seed", -1),
    ],
)
def test_a_bad_argument_is_named(name, value):
    with pytest.raises(ValueError, match=f"^{name} must be"):
        audit(FedAvg, **{name: value})


@pytest.mark.slow
@pytest.mark.parametrize("unit", ["node", "record"])
def test_an_audit_runs_on_the_plain_install(unit):
    program = f"""
import sys
class Without:
    def find_spec(name, *_):
        if name in ("tensorflow", "keras", "torch", "ray", "pandas", "matplotlib", "numba"):
            raise ModuleNotFoundError(name, name=name)
sys.meta_path.insert(0, Without)
from fl_dpftrl.cli.app import main
main(["audit", "--rounds", "2", "--epsilon", "8", "--unit", "{unit}", "--seed", "0"])
"""
    finished = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    assert "PASSED" in finished.stdout


def test_the_stops_are_off_and_their_count_stays_in_the_vector():
    """No run could learn from a cohort of 4, and nobody contributes."""
    plan = plan_for(rounds=12, epsilon=0.1)
    built = []

    def build():
        built.append(DPFTRL(plan, clipping_norm=1.0, num_sampled_clients=4))
        return Delegating(built[-1])

    with pytest.raises(ValueError, match="no privacy_spent"):
        audit(build, rounds=12)
    assert built[1].next_round == 13
    assert built[1]._run.order.released.notes["watch"]["marks"][0][3] > 0


def test_a_strategy_that_finds_its_own_norm_is_refused_with_what_to_do():
    with pytest.raises(ValueError, match=r"no clipping_norm.* Audit it with clipping_norm=1\.0"):
        audit(ours(plan_for(), clipping_norm=None))
