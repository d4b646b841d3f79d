"""The short form of benchmarks/consortium/kills.py, and proof that it notices what it looks for."""

from benchmarks.consortium.kills import FAULTS, crash
from fl_dpftrl.silos.folder.open_runs import OpenRun


def test_kills_lose_no_round_and_no_silo_gives_two_answers():
    tally = crash(kills=6, rounds=4)
    assert tally["server"] > 0
    assert tally["silo"] + tally["server"] >= 6
    assert {fault: tally[fault] for fault in FAULTS} == dict.fromkeys(FAULTS, 0)


def test_a_silo_that_does_not_commit_its_rounds_is_noticed(monkeypatch):
    commit = OpenRun.commit
    monkeypatch.setattr(OpenRun, "commit", lambda run, *new: len(new) > 1 or commit(run, *new))
    tally = crash(kills=1, rounds=3)
    assert tally["two answers"] > 0
    assert tally["wrong end"] > 0
