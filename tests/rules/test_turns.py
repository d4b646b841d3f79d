"""Fixed groups, and independent coins."""

import json
from dataclasses import asdict

import numpy as np
import pytest
from scipy.stats import binomtest, chi2_contingency, chisquare

from fl_dpftrl import make_plan
from fl_dpftrl.rules import turns as module
from fl_dpftrl.rules.turns import Turns

KEY, OTHER_KEY = bytes(32), bytes(range(32))


def groups_of(ids, key=KEY, groups=7):
    found = np.full(len(ids), -1)
    for group in range(groups):
        members = Turns(groups, 1.0).members(group + 1, ids, key)
        assert (found[members] == -1).all()
        found[members] = group
    assert (found >= 0).all()
    return found


def test_a_group_depends_on_nobody_else():
    ids = [*range(50), b"a patient", b"\x00key", b"x" * 10_000, b"", 2**70, -1]
    together = groups_of(ids)
    assert [groups_of([one])[0] for one in ids] == together.tolist()
    assert groups_of(ids[::-1]).tolist() == together[::-1].tolist()


def test_a_number_has_the_group_of_its_digits():
    assert groups_of([b"%d" % x for x in range(100)]).tolist() == groups_of(range(100)).tolist()


def test_groups_do_not_change_between_versions():
    # A silo may be upgraded during a run. These were computed with gzip's CRC and `openssl enc`.
    assert groups_of([17, b"patient-1", b"\x01\x02"], groups=1000).tolist() == [417, 436, 977]


def test_groups_are_even_and_another_key_makes_unrelated_ones():
    ids = np.arange(0, 7 * 20_000, 7)
    first, second = groups_of(ids), groups_of(ids, OTHER_KEY)
    assert chisquare(np.bincount(first)).pvalue > 1e-3
    assert chi2_contingency(np.bincount(7 * first + second).reshape(7, 7)).pvalue > 1e-3


def test_a_group_returns_after_exactly_as_many_rounds_as_there_are_groups():
    turns = Turns(3, 1.0)
    rounds = [turns.members(t, range(30), KEY).tolist() for t in range(1, 7)]
    assert rounds[:3] == rounds[3:]
    assert turns.members(1, [], KEY).size == turns.draw(KEY, 0).size == 0


def test_coins_are_independent_and_have_their_probability():
    taken = np.zeros((2, 100_000), bool)
    for row, key in zip(taken, (KEY, OTHER_KEY), strict=True):
        row[Turns(1, 0.3).draw(key, len(row))] = True
    assert binomtest(int(taken.sum()), taken.size, 0.3).pvalue > 1e-3
    for both in (taken[0] & taken[1], taken[0, ::2] & taken[0, 1::2]):
        assert binomtest(int(both.sum()), both.size, 0.09).pvalue > 1e-3


def test_the_chance_is_rounded_down(monkeypatch):
    # Words below 0.1·2⁶⁴ would come up with a chance of 0.1. The first one past it must not.
    limit = int(0.1 * 2**64)
    words = np.array([0, limit - 2**12, limit, 2**64 - 1], np.uint64)
    monkeypatch.setattr(module, "keystream", lambda key, count: words)
    assert Turns(1, 0.1).draw(KEY, 4).tolist() == [0, 1]
    assert Turns(1, 1.0).draw(KEY, 4).tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("fields", [(0, 1), (1.5, 1), (True, 1), (1, 0), (1, 1.1), (1, np.nan)])
def test_a_senseless_description_is_refused(fields):
    with pytest.raises(ValueError, match=r"groups|probability"):
        Turns(*fields)


@pytest.mark.parametrize(("rule", "turns"), [("sampled", (4, 0.4)), ("cyclic", (10, 1.0))])
def test_a_plans_turns_travel_as_two_numbers(rule, turns):
    sizes = {"rounds": 20, "unit": "record", "population": 100, "cohort": 10, "bands": 4}
    plan = make_plan(**sizes, participation=rule, mechanism="banded", noise_multiplier=1, delta=0.1)
    described = Turns(**json.loads(json.dumps(asdict(plan.rule.turns))))
    assert described == Turns(*turns)
