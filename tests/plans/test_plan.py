import json
import math
import pickle
import subprocess
import sys
from itertools import pairwise

import numpy as np
import pytest
from dp_accounting import get_epsilon_gaussian

from fl_dpftrl import make_plan
from fl_dpftrl.aggregation.precision import precision_of
from fl_dpftrl.mechanisms import MECHANISMS
from fl_dpftrl.plans.statement import format_statement


def independent(**options):
    return make_plan(**{"rounds": 8, "delta": 1e-5, "mechanism": "independent", **options})


def test_epsilon_so_far_counts_only_the_participations_that_fit():
    # At σ = 1, one participation is μ = 1 and four are μ = 2. The figures are dp-accounting's.
    plan = independent(noise_multiplier=1, min_separation=2)
    assert plan.epsilon_after(1) == plan.epsilon_after(2) == pytest.approx(4.377178, abs=1e-6)
    assert plan.epsilon_after(6) < plan.epsilon_after(7) == pytest.approx(9.997256, abs=1e-6)


@pytest.mark.parametrize("rounds", [-1, 9, 1.5])
def test_epsilon_after_refuses_rounds_outside_the_plan(rounds):
    with pytest.raises(ValueError, match="rounds"):
        independent(epsilon=1).epsilon_after(rounds)


@pytest.mark.parametrize("epsilon", [1e-6, 0.1, 1 / 3, 2, math.e, 500])
def test_the_plans_epsilon_is_never_above_the_request(epsilon):
    assert epsilon * (1 - 1e-6) < independent(epsilon=epsilon, min_separation=3).epsilon <= epsilon


@pytest.mark.parametrize("name", MECHANISMS)
def test_epsilon_falls_steadily_as_the_multiplier_grows(name):
    plans = (independent(mechanism=name, noise_multiplier=x) for x in np.geomspace(1e-3, 1e3, 19))
    assert all(math.inf > a.epsilon > b.epsilon > 0 for a, b in pairwise(plans))


def test_no_noise_is_an_infinite_epsilon_and_says_so():
    plan = independent(noise_multiplier=0)
    assert (plan.epsilon, plan.epsilon_after(1), plan.epsilon_after(0)) == (math.inf, math.inf, 0)
    assert json.loads(json.dumps(plan.statement(), allow_nan=False))["epsilon"] is None
    assert "NO privacy guarantee" in str(plan)


def test_the_statement_gives_what_a_reviewer_needs():
    plan = independent(noise_multiplier=1, min_separation=2, participation="cyclic")
    text = " ".join(str(plan).split())
    for part in ("ε = 9.9973 at δ = 1e-05", "ρ = 2", "one node", "zero-out", "server is trusted"):
        assert part in text
    assert "at most 4 times, a whole multiple of 2 rounds apart" in text
    assert str(plan) == format_statement(json.loads(json.dumps(plan.statement())))


@pytest.mark.parametrize(
    "gap",
    [
        "Whether a node was online",
        "Tuning on private data",
        "One person behind several nodes",
        "under a new identity",
        "stopped because of what its models showed: quote the plan's ε",
    ],
)
def test_the_statement_says_what_is_not_covered(gap):
    _, _, not_covered = " ".join(str(independent(epsilon=1)).split()).partition("Not covered")
    assert gap in not_covered


def test_the_printed_epsilon_is_rounded_up():
    assert "ε = 1.0001 " in str(independent(epsilon=1.00001))


def test_a_plan_cannot_be_changed():
    plan = make_plan(rounds=8, epsilon=1, delta=1e-5, mechanism="blt")
    for name in ("epsilon", "noise_multiplier", "rmse", "rounds"):
        with pytest.raises(AttributeError):
            setattr(plan, name, 5)
    with pytest.raises(ValueError, match="read-only"):
        plan.factorization.decays[0] = 0
    plan.statement()["assumptions"].clear()
    plan.arguments.clear()
    assert plan.statement()["assumptions"]
    assert plan.arguments
    assert {pickle.loads(pickle.dumps(plan))} == {plan}


def test_a_noising_matrix_too_large_for_memory_is_refused():
    with pytest.raises(ValueError, match="limited to 16,384 rounds"):
        independent(rounds=100_000, epsilon=1).noising_matrix()


def test_importing_the_package_loads_nothing_heavy():
    code = "import sys, fl_dpftrl; sys.exit(bool({'numpy', 'flwr'} & set(sys.modules)))"
    subprocess.run([sys.executable, "-c", code], check=True)


ROUNDED = [
    {"mechanism": "blt", "min_separation": 20},
    {"mechanism": "tree", "min_separation": 20},
    {"mechanism": "banded", "min_separation": 20},
    {"mechanism": "banded-inverse", "min_separation": 20},
    {"mechanism": "independent", "min_separation": 1},
    {"participation": "sampled", "population": 2000, "cohort": 100, "bands": 5},
]


@pytest.mark.parametrize("options", ROUNDED, ids=lambda o: o.get("mechanism", "sampled"))
@pytest.mark.parametrize("size", [10**4, 10**10])
def test_the_noise_pays_for_rounding_after_any_round(options, size):
    """Three steps, from the real run to the exact one and back, fit into the stated ε and δ."""
    plan = make_plan(rounds=60, epsilon=2, delta=1e-5, **options)
    paid, each = plan._multiplier_for(size), precision_of(plan.factorization).mu_of(1)
    assert 1 < paid / plan.noise_multiplier < (1.0001 if size < 10**6 else 1.005)
    for t in (1, 2, 7, 30, 60):
        small = 1e-6 * plan.delta
        slip = get_epsilon_gaussian(1 / (each * math.sqrt(size * t)), small)
        delta = (plan.delta - small * (1 + math.exp(plan.epsilon))) * math.exp(-slip)
        exact = plan.rule.epsilon(plan.factorization, paid, delta, t)
        assert exact + 2 * slip <= plan.epsilon_after(t)


def test_a_run_whose_rounding_cannot_be_paid_for_is_refused():
    with pytest.raises(ValueError, match="would cost too much"):
        make_plan(rounds=100, epsilon=1e-5, delta=1e-9, mechanism="tree")._multiplier_for(10**9)
