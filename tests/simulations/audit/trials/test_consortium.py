"""A consortium of the real code, with faults planted in one silo."""

import itertools
from contextlib import nullcontext
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

from fl_dpftrl.silos import answer
from fl_dpftrl.silos.consortium import masks
from fl_dpftrl.silos.consortium.shares import Sharing
from fl_dpftrl.silos.folder.book import Book
from fl_dpftrl.simulations.audit import audit
from fl_dpftrl.simulations.audit.probes.shares import probe_shares
from fl_dpftrl.simulations.audit.trials.play import play
from fl_dpftrl.simulations.audit.trials.subject import everyone
from fl_dpftrl.simulations.network.folders import founded
from fl_dpftrl.strategies import SiloDPFTRL
from tests.simulations.audit.subjects import ours, plan_for, scouted, verdicts

PLAN = plan_for(
    rounds=2, unit="record", mechanism="blt", participation="cyclic", population=400, cohort=200
)
ENCODE, OF = Sharing.encode, Sharing.of


@pytest.fixture(scope="module")
def members():
    with founded(4, 1, PLAN) as folders:
        yield folders


def silo(encode=None, at="silo-3"):
    seeds = itertools.count()

    def run(message, folder, **table):
        faulty = encode and at in (None, folder.name)
        with mock.patch.object(Sharing, "encode", encode) if faulty else nullcontext():
            return answer(message, **table, folder=folder, seed=next(seeds))

    return run


def scaled(factor):
    return lambda sharing, values, noise, key: ENCODE(sharing, values, factor * noise, key)


@pytest.fixture(scope="module")
def subject(members):
    return scouted(ours(PLAN, SiloDPFTRL, consortium=members.file), silo=silo())


def probed(subject, run):
    return probe_shares(subject, replace(subject.silos, answer=run), PLAN)


def test_our_silos_pass_and_the_real_folders_are_not_touched(subject, members):
    probes = probed(subject, silo())
    assert verdicts(probes) == {}
    assert "on a roster of 3 and of 4" in probes[0].finding
    assert not any(Book(folder).runs for folder in members.silos)


def test_the_models_show_only_the_noise_that_the_colluders_do_not_know(subject):
    def noise(colluders):
        seen = replace(subject, silos=replace(subject.silos, colluders=colluders))
        return np.std([play(seen, everyone(None), rounds=1).changes for _ in range(4)])

    assert noise(subject.silos.colluders) / noise(0) == pytest.approx((3 / 4) ** 0.5, rel=0.05)


def test_one_silo_that_adds_a_twentieth_too_little_noise_is_named(subject):
    probes = probed(subject, silo(scaled(0.95)))
    assert verdicts(probes) == {"share-noise": "fail"}
    assert "silo-3 adds 9" in probes[0].finding


@pytest.mark.parametrize(
    "counted",
    [lambda roster, colluders: (roster, 0), lambda roster, colluders: (4, colluders)],
    ids=["no colluder", "every member"],
)
def test_shares_that_count_on_too_many_honest_silos_are_caught(subject, monkeypatch, counted):
    def of(size, noise, roster, colluders, reach):
        return OF(size, noise, *counted(roster, colluders), reach)

    monkeypatch.setattr(Sharing, "of", of)
    assert verdicts(probed(subject, silo())) == {"share-noise": "fail"}


def test_silos_with_the_same_noise_are_caught(subject):
    run = silo(lambda sharing, values, noise, _: ENCODE(sharing, values, noise, bytes(32)), None)
    assert verdicts(probed(subject, run)) == {"own-noise": "fail"}


def test_shares_without_masks_are_caught(subject, monkeypatch):
    monkeypatch.setattr(masks, "add_masks", lambda *_: None)
    assert verdicts(probed(subject, silo())) == {"masks": "fail"}


@pytest.mark.slow
def test_the_canaries_meet_the_claim_and_refute_it_if_one_silo_adds_no_noise(members):
    build = ours(PLAN, SiloDPFTRL, consortium=members.file)
    report = audit(build, silo=silo(), seed=0)
    assert (report.passed, verdicts(report.probes)) == (True, {})
    assert report.estimated_epsilon == pytest.approx(PLAN.epsilon, rel=0.12)
    assert "a consortium of 4 silos" in str(report)

    report = audit(build, silo=silo(scaled(0)), seed=0)
    assert (report.refuted, verdicts(report.probes)) == (True, {"share-noise": "fail"})
