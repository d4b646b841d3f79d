"""Faults planted in the turns that a sampled DPFTRL draws by."""

import numpy as np
import pytest

from fl_dpftrl.rules.turns import Turns
from fl_dpftrl.simulations.audit.probes.draws import probe_draws
from tests.simulations.audit.subjects import ours, sampled_plan, scouted, verdicts

COINS, COHORT = Turns.draw, sampled_plan().cohort


def probed(plan=None, **arguments):
    plan = plan or sampled_plan()
    subject = scouted(ours(plan, num_sampled_clients=plan.cohort, **arguments))
    return verdicts(probe_draws(subject, subject.turns, np.random.default_rng(0)))


def capped(turns, key, candidates):
    return COINS(turns, key, candidates)[: 2 * COHORT]


def filled(turns, key, candidates):
    drawn = COINS(turns, key, candidates)
    rest = shuffled(key, np.setdiff1d(np.arange(candidates), drawn))
    return np.append(drawn, rest[: max(0, COHORT - len(drawn))])


def of_a_fixed_size(turns, key, candidates):
    """As many on average as the coins would take."""
    return shuffled(key, candidates)[: round(turns.probability * candidates)]


def twenty_on_one_coin(turns, key, candidates):
    lucky = COINS(turns, key, candidates)
    return np.flatnonzero(np.isin(shuffled(key, candidates) // 20, lucky))


def shuffled(key, places):
    return np.random.default_rng(list(key)).permutation(places)


def test_our_draws_pass():
    assert probed() == {}


@pytest.mark.parametrize(
    "draw",
    [
        capped,
        filled,
        pytest.param(of_a_fixed_size, marks=pytest.mark.slow),
        pytest.param(twenty_on_one_coin, marks=pytest.mark.slow),
    ],
)
def test_a_draw_that_is_not_on_independent_coins_fails(monkeypatch, draw):
    monkeypatch.setattr(Turns, "draw", draw)
    plan = sampled_plan(mechanism="independent", bands=None, population=500)
    assert probed(plan)["draw-size"] == "fail"


def test_groups_that_follow_the_roster_fail(monkeypatch):
    def by_rank(turns, server_round, units, *history):
        ranked = np.argsort(list(units))
        return ranked[(server_round - 1) % turns.groups :: turns.groups]

    monkeypatch.setattr(Turns, "members", by_rank)
    assert probed()["fixed-groups"] == "fail"


@pytest.mark.slow
def test_a_coin_that_is_thrown_once_for_all_of_a_nodes_turns_fails(monkeypatch):
    members = Turns.members

    def lucky_for_good(turns, server_round, units, group_key, *history):
        places = members(turns, server_round, units, group_key, *history)
        coins = np.random.default_rng(list(group_key)).random(10**5)
        return places[coins[np.array(list(units))[places] % 10**5] < turns.probability]

    monkeypatch.setattr(Turns, "members", lucky_for_good)
    monkeypatch.setattr(Turns, "draw", lambda turns, key, count: np.arange(count))
    assert probed()["fresh-coins"] == "fail"


@pytest.mark.slow
@pytest.mark.long
def test_samples_that_are_often_empty_pass():
    assert probed(sampled_plan(population=20, cohort=2, rounds=40)) == {}


@pytest.mark.slow
def test_a_strategy_that_waits_in_a_lull_passes_on_the_rest():
    assert probed(min_cohort=100, cohort_timeout=None) == {}
