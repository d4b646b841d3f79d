"""One ε covers statistics, training and scores. The expected values are dp-accounting's."""

import math

import pytest
from dp_accounting import dp_event as events
from dp_accounting.pld import PLDAccountant

from fl_dpftrl import Plan, make_plan, total_epsilon
from fl_dpftrl.rules.turns import Holdout

SIZES = {"rounds": 40, "unit": "record", "population": 5000, "cohort": 200, "delta": 1e-5}
QUESTIONS = {"statistics": 0.15, "holdout": 0.2}
SAMPLED = {"participation": "sampled", "mechanism": "banded", "bands": 4}
CYCLIC = {"participation": "cyclic", "mechanism": "independent"}


def epsilon_of(*parts):
    accountant = PLDAccountant(value_discretization_interval=1e-3)
    return accountant.compose(events.ComposedDpEvent(list(parts))).get_epsilon(1e-5)


def question(plan, kind):
    return events.GaussianDpEvent(1 / plan.statement()[f"{kind}_mu"])


def training(plan):
    """Columns have length 1. There are four groups with ten turns, or twenty with two."""
    one = events.GaussianDpEvent(plan.noise_multiplier)
    if plan.participation == "cyclic":
        return events.SelfComposedDpEvent(one, 2)
    return events.SelfComposedDpEvent(events.PoissonSampledDpEvent(4 * 200 / 4000, one), 10)


@pytest.mark.parametrize("rule", [SAMPLED, CYCLIC], ids=["sampled", "cyclic"])
@pytest.mark.parametrize("budget", [{"epsilon": 1.0}, {"noise_multiplier": 3.0}], ids=str)
def test_trained_and_held_out_people_both_spend_the_plans_epsilon(rule, budget, tmp_path):
    plan = make_plan(**SIZES, **QUESTIONS, **rule, **budget)
    assert plan.epsilon == pytest.approx(budget.get("epsilon", plan.epsilon), rel=1e-4)
    for fate in (training(plan), question(plan, "scores")):
        assert epsilon_of(question(plan, "statistics"), fate) == pytest.approx(
            plan.epsilon, rel=3e-3
        )
    assert plan.epsilon_after(0) == pytest.approx(
        epsilon_of(question(plan, "statistics")), rel=3e-3
    )
    plan.save(tmp_path / "plan.json")
    assert Plan.load(tmp_path / "plan.json").statement() == plan.statement()
    assert all(word in str(plan) for word in ("Statistics", "20% out"))


def test_statistics_take_their_share_of_mu_squared():
    statement = make_plan(**SIZES, **QUESTIONS, **CYCLIC, epsilon=1).statement()
    assert (statement["statistics_mu"] / statement["mu"]) ** 2 == pytest.approx(0.15)


def test_a_total_covers_someone_who_trains_in_one_run_and_is_scored_in_another():
    plans = [make_plan(**SIZES, holdout=0.2, **SAMPLED, epsilon=epsilon) for epsilon in (1, 3)]
    fates = [[training(plan), question(plan, "scores")] for plan in plans]
    each = [epsilon_of(first, second) for first in fates[0] for second in fates[1]]
    assert max(each) > 1.005 * each[0]  # Training twice is not the worst.
    assert total_epsilon(plans, delta=1e-5) == pytest.approx(max(each), rel=3e-3)


def test_a_plan_without_noise_asks_without_noise():
    plan = make_plan(**SIZES, **QUESTIONS, **CYCLIC, noise_multiplier=0)
    assert (plan.epsilon, plan._question_noise("scores", 1, 10)) == (math.inf, 0)


def test_nodes_that_are_held_out_do_not_count_toward_the_separation():
    plan = make_plan(rounds=20, population=1000, cohort=100, holdout=0.3, epsilon=1, delta=1e-5)
    assert plan.min_separation == 7


def test_a_unit_is_held_out_by_its_id_and_the_key_alone():
    ids = [f"p{number}" for number in range(20_000)]
    held, other = (Holdout(0.2, key).holds(ids) for key in (bytes(32), b"1" * 32))
    assert (held.mean(), (held & other).mean()) == pytest.approx((0.2, 0.04), abs=0.01)
    assert Holdout(0.2, bytes(32)).holds(ids[::-3]).tolist() == held[::-3].tolist()


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"statistics": 1}, "statistics must be"),
        ({"holdout": -0.1}, "holdout must be"),
        ({"holdout": 0.99}, "leaves 50 of the population"),
        ({"unit": "node", "statistics": 0.1}, 'statistics needs unit="record"'),
    ],
)
def test_senseless_shares_are_refused(changes, cause):
    with pytest.raises(ValueError, match=cause):
        make_plan(**SIZES | changes, epsilon=1)
