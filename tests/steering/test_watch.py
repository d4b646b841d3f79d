"""The watch, on counts with the plan's own noise."""

import math

import numpy as np
import pytest

from fl_dpftrl import make_plan
from fl_dpftrl.steering import watch as watching
from fl_dpftrl.steering.variances import Variances
from fl_dpftrl.steering.watch import Watch

SIZES = {"rounds": 100, "population": 2000, "cohort": 100, "epsilon": 2.0, "delta": 1e-5}


@pytest.fixture(scope="module")
def readme():
    return make_plan(**SIZES)


@pytest.fixture(scope="module")
def sampled():
    return make_plan(**SIZES, participation="sampled", mechanism="independent")


def stops(plan, contributing, runs):
    """The round after which each run stops, or infinity. `contributing` is a share a round."""
    rng, noising = np.random.default_rng(0), plan.noise_multiplier * plan.noising_matrix()
    first, found = Watch.after(0, plan, plan.cohort, 1.0), []
    for _ in range(runs):
        watch, variances, t = first, Variances(plan), 0
        noise = noising @ rng.normal(size=noising.shape[1])
        while watch.found is None and t < len(contributing):
            count = rng.poisson(contributing[t] * plan.cohort) * math.sqrt(watch.part(t + 1).share)
            count, t = (count + noise[t]) / plan.cohort, t + 1
            watch = watch.told(t, count, plan, plan.cohort, variances, 1.0)
        found.append(math.inf if watch.found is None else t)
    return np.array(found)


def test_a_dead_run_stops_within_20_rounds_or_10_if_it_is_sampled(readme, sampled):
    assert stops(readme, [0] * 100, 100).max() <= 20
    assert stops(sampled, [0] * 100, 100).max() <= 10


def test_a_run_that_dies_later_stops_before_its_end(readme):
    found = stops(readme, [1] * 30 + [0] * 70, 10)
    assert found.min() > 30
    assert found.max() <= 70


def test_half_a_cohort_is_never_stopped(readme, sampled):
    assert np.isinf([stops(plan, [0.5] * 100, 10) for plan in (readme, sampled)]).all()


def test_the_chance_of_a_false_alarm_is_within_the_stated_one(sampled, monkeypatch):
    """1 in 10,000 cannot be measured quickly. So each test may err once in 500 here."""
    tests, rounds = 100 * 41, 5
    monkeypatch.setattr(watching, "_FALSE_ALARMS", tests / 500)
    monkeypatch.setattr(watching, "_ALMOST_NOBODY", 0.5)
    alarms = np.isfinite(stops(sampled, [0.5] * rounds, 1500)).sum()
    assert 0 < alarms <= 1500 * rounds / 500


def test_the_count_takes_about_a_hundredth_of_a_healthy_runs_budget(readme):
    watch, variances, shares = Watch.after(0, readme, 100, 1.0), Variances(readme), []
    for t in range(1, 101):
        shares.append(watch.part(t).share)
        watch = watch.told(t, math.sqrt(shares[-1]), readme, 100, variances, 1.0)
    assert shares[0] > shares[-1]
    assert np.mean(shares) < 0.015
