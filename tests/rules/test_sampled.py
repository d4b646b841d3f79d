"""The ε of a sampled plan, against computations that share nothing with it."""

import math
from itertools import pairwise, product

import mpmath
import numpy as np
import pytest
from scipy.special import logsumexp

from fl_dpftrl import Plan, make_plan
from fl_dpftrl.mechanisms.matrix import Matrix
from fl_dpftrl.mechanisms.prefix import Prefix
from tests.privacy.oracles import epsilon_between


def sampled(**changes):
    sizes = {"rounds": 24, "population": 1000, "cohort": 50, "delta": 1e-5}
    return make_plan(**{**sizes, "participation": "sampled", "mechanism": "banded", **changes})


def test_the_published_setting_has_its_epsilon():
    # From dp-accounting's PLD on its default grid: 228 releases of probability 0.026279.
    sizes = {"population": 1_000_000, "cohort": 26_279, "rounds": 228, "delta": 1e-6}
    plan = sampled(**sizes, mechanism="independent", noise_multiplier=1)
    assert 3.0415 <= plan.epsilon <= 3.042 * 1.002


@pytest.mark.parametrize(("rounds", "bands", "epsilon"), [(24, 1, 1), (25, 4, 2), (30, 7, 8)])
def test_epsilon_follows_from_the_dense_matrix(rounds, bands, epsilon):
    plan = sampled(rounds=rounds, bands=bands, epsilon=epsilon)
    matrix = np.linalg.inv(plan.noise_multiplier * plan.noising_matrix())
    assert abs(np.tril(matrix, -bands)).max() < 1e-12
    mus = np.linalg.norm(matrix, axis=0)
    for done in (bands, rounds // 2, rounds):
        low, high = epsilon_between([(mus.max(), bands / 20, math.ceil(done / bands))], 1e-5)
        assert low <= plan.epsilon_after(done) <= 1.003 * high
    assert 0.9999 * epsilon <= plan.epsilon <= epsilon


def measured_deltas(plan, epsilon, group, draws=200_000):
    """δ in both directions, from the exact likelihood ratio of whole runs of one coordinate.

    This knows the noise's covariance and which sets of rounds the rule's coins can give. It knows
    nothing of bands, of columns or of composition.
    """
    noising = plan.noise_multiplier * plan.noising_matrix()
    turns = np.arange(group, plan.rounds, plan.rule.turns.groups)
    coins = np.array(list(product([0, 1], repeat=len(turns))))
    chances = np.where(coins, q := plan.rule.turns.probability, 1 - q).prod(axis=1)
    updates = np.zeros((len(coins), plan.rounds))
    updates[:, turns] = coins
    pulls = np.linalg.solve(noising @ noising.T, updates.T)
    offsets = np.log(chances) - np.einsum("st,ts->s", updates, pulls) / 2
    rng = np.random.default_rng(group)
    absent = rng.standard_normal((draws, plan.rounds)) @ noising.T
    present = absent + updates[rng.choice(len(coins), draws, p=chances)]
    losses = [
        sign * logsumexp(runs @ pulls + offsets, 1) for sign, runs in [(1, present), (-1, absent)]
    ]
    return [float(np.mean(-np.expm1(np.minimum(epsilon - loss, 0)))) for loss in losses]


def test_a_likelihood_ratio_experiment_finds_the_plans_delta_and_no_more():
    plan = sampled(rounds=9, cohort=100, bands=3, epsilon=1.5, delta=0.02)
    for group in range(3):
        # Each figure has a standard error of about 1% of δ.
        assert max(measured_deltas(plan, plan.epsilon, group)) == pytest.approx(0.02, rel=0.04)


def test_the_experiment_catches_more_bands_than_groups_and_so_does_the_rule():
    honest = sampled(rounds=9, cohort=100, bands=3, epsilon=1.5, delta=0.02)
    wide = make_plan(rounds=9, mechanism="banded", noise_multiplier=1, delta=0.02).factorization
    broken = Plan("banded", honest.noise_multiplier, 0.02, wide, honest.rule, "{}")
    assert max(measured_deltas(broken, honest.epsilon, 0, draws=50_000)) > 0.03
    for matrix in (wide, Matrix(np.tri(9) - np.tri(9, k=-4)), Prefix(9)):
        with pytest.raises(ValueError, match="at most 3 bands"):
            _ = Plan("banded", 1.0, 0.02, matrix, honest.rule, "{}").epsilon


def test_epsilon_so_far_rises_once_a_cycle_and_ends_at_the_plans():
    plan = sampled(rounds=10, bands=3, epsilon=2)
    spent = [plan.epsilon_after(t) for t in range(11)]
    assert [t for t, (a, b) in enumerate(pairwise(spent), 1) if b > a] == [1, 4, 7, 10]
    assert (sorted(spent), spent[0], spent[-1]) == (spent, 0, plan.epsilon)


def test_a_long_run_rounds_its_count_of_releases_up():
    options = {"mechanism": "independent", "noise_multiplier": 2}
    exact = sampled(rounds=1025, **options).epsilon
    assert 1.001 * exact < sampled(rounds=2000, **options).epsilon_after(1025) < 1.01 * exact


def test_a_probability_of_one_gives_the_gaussian_epsilon():
    # Four releases at σ = 1 are μ = 2, whose ε is from dp-accounting.
    plan = sampled(rounds=8, cohort=500, bands=2, noise_multiplier=1)
    assert plan.epsilon == pytest.approx(9.997256, abs=1e-5)


def test_the_statement_says_what_is_secret_and_what_holds_without_it():
    plan = sampled(rounds=8, bands=2, noise_multiplier=1)
    statement, text = plan.statement(), " ".join(str(plan).split())
    assert (statement["mu"], statement["rho"], statement["bands"]) == (None, None, 2)
    assert statement["epsilon_if_sample_known"] == pytest.approx(9.997256, abs=1e-5)
    for part in ("probability 0.1,", "2 bands", "secret from everyone", "only ε = 9.9973", "logs"):
        assert part in text
    assert "No amplification" not in text


def test_no_noise_is_an_infinite_epsilon():
    plan = sampled(bands=2, noise_multiplier=0)
    assert plan.epsilon == plan.epsilon_after(1) == math.inf
    assert plan.statement()["epsilon_if_sample_known"] is None
    assert "NO privacy guarantee" in str(plan)


@pytest.mark.parametrize(
    ("epsilon", "delta", "population"),
    [
        *[(1e-4, 1e-7, 1000), (2, 1e-12, 1000), (100, 1e-5, 1000)],
        *[(1e6, 1e-5, 1000), (2, 1e-5, 51), (2, 1e-10, 10**9)],
        pytest.param(2, 0.9, 1000, marks=pytest.mark.slow),
    ],
)
def test_one_release_at_an_extreme_is_never_understated(epsilon, delta, population):
    options = {"epsilon": epsilon, "delta": delta, "population": population}
    plan = sampled(rounds=1, mechanism="independent", **options)
    assert plan.epsilon <= epsilon
    assert exact_delta(plan.epsilon, 1 / plan.noise_multiplier, 50 / population) <= delta


def exact_delta(epsilon, mu, q):
    """Of one release: q times the Gaussian curve at log(1 + (e^ε − 1) / q)."""
    with mpmath.workdps(60):
        inner, mu = mpmath.log1p(mpmath.expm1(epsilon) / q), mpmath.mpf(mu)
        above, below = mpmath.ncdf(mu / 2 - inner / mu), mpmath.ncdf(-mu / 2 - inner / mu)
        return q * (above - mpmath.exp(inner) * below)
