import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fl_dpftrl import make_plan
from fl_dpftrl.privacy.participation import Participation
from fl_dpftrl.privacy.sensitivity.tree import level_bound, tree_sensitivity
from tests.mechanisms.oracles import largest_sum, rules, tree_matrix


def tree(rounds, b, k, **options):
    options = {"noise_multiplier": 7, "delta": 1e-10, "mechanism": "tree", **options}
    return make_plan(rounds=rounds, min_separation=b, max_participations=k, **options)


def enumerated(rounds, period, limits):
    matrix = tree_matrix(rounds, period)
    return largest_sum(matrix.T @ matrix, limits)


@pytest.mark.parametrize(
    ("setting", "squared"), [((1600, 1600, 1), 11), ((24, 3, 8), 88), ((2000, 314, 6), 79)]
)
def test_sensitivity_is_tensorflow_privacys(setting, squared):
    plan = tree(*setting)
    assert plan.sensitivity**2 == pytest.approx(squared, rel=1e-9)
    assert plan.statement()["sensitivity_is_exact"]


def test_the_gboard_run_has_its_published_rho_and_a_smaller_epsilon_than_rdp_gives():
    plan = tree(2000, 314, 6)
    assert plan.statement()["rho"] == pytest.approx(0.80612, abs=1e-5)
    assert plan.epsilon == pytest.approx(8.5261, abs=1e-4)


@settings(max_examples=150)
@given(data=st.data())
def test_the_recursion_equals_enumeration_after_every_round_with_restarts(data):
    rounds = data.draw(st.integers(1, 13))
    period, limits = data.draw(st.integers(1, rounds)), data.draw(rules(rounds))
    for t in range(1, rounds + 1):
        truth = enumerated(t, period, limits)
        assert tree_sensitivity(rounds, period, limits, t).squared == truth
        assert level_bound(t, period, limits) >= truth


@pytest.mark.parametrize("cyclic", [False, True])
@pytest.mark.parametrize(
    ("rounds", "period", "b", "k"),
    [
        (24, 24, 3, 8),
        (37, 37, 7, 4),
        (45, 45, 6, 3),
        (40, 11, 7, 6),
        (50, 16, 13, 4),
        (35, 21, 5, 3),
    ],
)
def test_the_recursion_equals_enumeration_on_deeper_trees(rounds, period, b, k, cyclic):
    limits = Participation(b, k, cyclic)
    for t in (rounds - 9, rounds - 1, rounds):
        assert tree_sensitivity(rounds, period, limits, t).squared == enumerated(t, period, limits)


def test_past_the_limit_on_work_the_statement_names_an_upper_bound(monkeypatch):
    monkeypatch.setattr("fl_dpftrl.privacy.sensitivity.tree._WORK_LIMIT", 0)
    plan = tree(2001, 314, 6)
    assert 79 < plan.sensitivity**2 < 1.1 * 79
    assert "an upper bound" in str(plan)
    spent = [plan.epsilon_after(t) for t in range(1, 2002, 50)]
    assert spent == sorted(spent)


def test_a_bound_that_evenly_spaced_rounds_attain_is_called_exact():
    plan = tree(2**16, 1, 2**16)
    assert plan.sensitivity**2 == pytest.approx(sum(2**16 * 2**h for h in range(17)))
    assert plan.statement()["sensitivity_is_exact"]


@pytest.mark.slow
def test_ten_thousand_rounds_are_still_exact():
    assert tree(10_000, 50, 200).statement()["sensitivity_is_exact"]
