"""Whole audits of sampled plans."""

import numpy as np
import pytest

from fl_dpftrl.rules.turns import Turns
from fl_dpftrl.simulations.audit.canaries import measure_response, rehearse
from fl_dpftrl.simulations.audit.measuring import measure
from fl_dpftrl.simulations.audit.schedule import find_limits
from fl_dpftrl.simulations.audit.secret_samples import blind_lower_bound
from fl_dpftrl.strategies import DPFTRL
from tests.simulations.audit.subjects import ours, sampled_plan, scouted


def measured(actual, stated):
    class States(DPFTRL):
        plan = stated

    subject = scouted(ours(actual, States))
    rng, claim = np.random.default_rng(0), (stated.epsilon, stated.delta)
    return measure(subject, find_limits(subject), lambda _: claim, 5000, rng, lambda *_: None)


def test_the_estimate_meets_a_true_claim_that_the_unamplified_noise_would_not():
    plan = sampled_plan()
    found = measured(plan, plan)
    assert found.estimate_interval[0] < plan.epsilon < found.estimate_interval[1]
    assert found.estimate_interval[1] < plan.statement()["epsilon_if_sample_known"]
    assert 0 < found.epsilon_lower_bound < plan.epsilon


@pytest.mark.slow
def test_too_little_noise_is_refuted():
    stated = sampled_plan()
    actual = sampled_plan(epsilon=None, noise_multiplier=0.8 * stated.noise_multiplier)
    found = measured(actual, stated)
    assert found.refuted
    assert found.estimated_epsilon == pytest.approx(actual.epsilon, rel=0.12)


@pytest.mark.slow
def test_more_bands_than_groups_are_refuted_though_each_round_has_its_noise(monkeypatch):
    stated = sampled_plan(mechanism="independent", bands=None)
    wide = sampled_plan(bands=4, epsilon=None, noise_multiplier=stated.noise_multiplier)
    for name in ("members", "draw"):
        method = getattr(Turns, name)
        monkeypatch.setattr(Turns, name, lambda _, *a, f=method: f(stated.rule.turns, *a))
    assert measured(wide, stated).refuted


@pytest.mark.slow
def test_the_lower_bound_alone_refutes_a_sample_that_takes_everyone(monkeypatch):
    plan = sampled_plan(epsilon=0.8, population=1000, mechanism="independent", bands=None)
    subject, rng = scouted(ours(plan)), np.random.default_rng(0)
    response = measure_response(subject, find_limits(subject), rng)
    whitener, _ = rehearse(subject, response, rng)

    def bound():
        return blind_lower_bound(subject, subject.turns, response, whitener, 2000, 1e-5, rng)

    assert bound() < plan.epsilon
    monkeypatch.setattr(Turns, "draw", lambda turns, key, count: np.arange(count))
    assert bound() > plan.epsilon
