"""`describe` and `score` on the real silos and server, with faults planted in them."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

from fl_dpftrl import Plan
from fl_dpftrl.parts.moments import Moments
from fl_dpftrl.silos import answer
from fl_dpftrl.simulations.audit.probes.answers import probe_answers
from fl_dpftrl.simulations.audit.probes.draws import probe_draws
from fl_dpftrl.simulations.audit.procedure import _builder
from fl_dpftrl.simulations.network.folders import founded
from fl_dpftrl.strategies import SiloDPFTRL
from tests.simulations.audit.subjects import ours, plan_for, scouted, verdicts

SIZES = {"rounds": 2, "population": 400, "cohort": 100, "participation": "cyclic"}
PLAN = plan_for(**SIZES, unit="record", mechanism="independent", statistics=0.3, holdout=0.4)
BOTH_FAIL = {"describe": "fail", "score": "fail"}


def honest():
    seeds = itertools.count()
    return lambda message, **table: answer(message, **table, seed=next(seeds))


@pytest.fixture(scope="module")
def subject():
    return scouted(ours(PLAN, SiloDPFTRL, min_available_nodes=1), silo=honest())


def probed(subject, silo=None, **silos):
    subject = replace(subject, silos=replace(subject.silos, answer=silo or honest(), **silos))
    return list(probe_answers(subject, PLAN, np.random.default_rng(0)))


def test_our_answers_pass_and_the_extreme_people_reach_the_bound(subject):
    probes = probed(subject)
    assert [(probe.name, probe.verdict) for probe in probes] == [
        ("describe", "pass"),
        ("score", "pass"),
    ]
    assert all(float(probe.finding.split("up to ")[1][:4]) > 0.95 for probe in probes)


@pytest.mark.slow
def test_a_consortiums_answers_pass(subject):
    with founded(3, 1, PLAN) as folders:
        build = _builder(ours(PLAN, SiloDPFTRL, consortium=folders.file))
        probes = probed(replace(subject, build=build), count=3, in_consortium=True, colluders=1)
    assert [probe.verdict for probe in probes] == ["pass", "pass"]


def test_taking_each_row_for_a_person_is_caught(subject):
    silo = honest()

    def by_row(message, ids, **table):
        return silo(message, ids=[f"{person}/{row}" for row, person in enumerate(ids)], **table)

    probes = probed(subject, by_row)
    assert verdicts(probes) == BOTH_FAIL
    assert "with 4 equal rows moves describe 4 times" in probes[0].finding


def test_a_part_that_is_longer_than_planned_is_caught(subject, monkeypatch):
    monkeypatch.setattr(Moments, "total", lambda *a, total=Moments.total: 1.5 * total(*a))
    assert verdicts(probed(subject)) == BOTH_FAIL


def test_too_little_noise_is_caught(subject, monkeypatch):
    noise = Plan._question_noise
    monkeypatch.setattr(Plan, "_question_noise", lambda *arguments: 0.85 * noise(*arguments))
    probes = probed(subject)
    assert verdicts(probes) == BOTH_FAIL
    assert all("of the planned noise" in probe.finding for probe in probes)


def test_people_who_are_held_out_are_no_fault_of_the_draw(subject):
    assert verdicts(probe_draws(subject, subject.turns, np.random.default_rng(0))) == {}
