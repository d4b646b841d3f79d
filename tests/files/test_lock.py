"""A run waits for a holder that is dying, and `status` sees the holder without being in its way."""

import multiprocessing
import os
import signal
import threading

import pytest
from filelock import FileLock

from fl_dpftrl.files import lock
from fl_dpftrl.strategies.storage.public import read_status
from tests.strategies.federation import Nodes, configure, learn, strategy_of, train
from tests.strategies.storage.folders import contents


def test_a_run_waits_for_a_holder_that_is_about_to_end(tmp_path, caplog):
    dying = strategy_of(state_dir=tmp_path)
    configure(dying, Nodes(4))

    def end():
        dying.aggregate_train(1, [])
        dying._run.order.detach()

    grid, timer = Nodes(4), threading.Timer(0.5, end)
    timer.start()
    train(strategy_of(state_dir=tmp_path), grid)
    timer.join()
    assert grid.sent[0][0] == 2
    assert f"(process {os.getpid()} on" in caplog.text
    assert "Waiting up to 20 s" in caplog.text


def test_a_killed_holder_is_not_reported(tmp_path):
    def hold():
        strategy = strategy_of(state_dir=tmp_path)
        configure(strategy, Nodes(4))
        strategy._run.store.waiting("3 more nodes")
        ready.set()
        signal.pause()

    context = multiprocessing.get_context("fork")
    ready, child = context.Event(), context.Process(target=hold)
    child.start()
    try:
        assert ready.wait(60)
        alive = read_status(tmp_path)
    finally:
        child.kill()
        child.join()
    dead = read_status(tmp_path)
    assert (alive["held"], alive["holder"]["pid"]) == (True, child.pid)
    assert alive["waiting"] == "3 more nodes"
    assert (dead["held"], dead["holder"], dead["waiting"]) == (False, None, None)


def test_a_status_that_is_stuck_in_its_probe_does_not_stop_a_run(tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "WAIT_SECONDS", 0)
    configure(strategy_of(state_dir=tmp_path), Nodes(4))  # Leaves its note behind.
    release, grid = FileLock.release, Nodes(4)

    def run_meanwhile(probe, **options):
        monkeypatch.setattr(FileLock, "release", release)
        assert probe.is_locked
        train(strategy_of(state_dir=tmp_path), grid)
        release(probe, **options)

    monkeypatch.setattr(FileLock, "release", run_meanwhile)
    read_status(tmp_path)
    assert len(grid.sent) == 12


@pytest.mark.parametrize("done", [0, 2])
def test_of_two_servers_that_a_deleted_lock_lets_in_only_one_releases_a_round(tmp_path, done):
    grid = Nodes(4, learn)
    train(strategy_of(state_dir=tmp_path), grid, num_rounds=done)
    first, second = (strategy_of(state_dir=tmp_path) for _ in range(2))
    waiting = [learn(message) for message in configure(first, grid)]
    (tmp_path / "lock").unlink()
    released = train(second, Nodes(4, learn), num_rounds=done + 1).arrays
    before = contents(tmp_path)
    with pytest.raises(RuntimeError, match="has moved on"):
        first.aggregate_train(done + 1, waiting)
    assert contents(tmp_path) == before
    assert first.arrays == released
    assert train(strategy_of(state_dir=tmp_path), Nodes(4, learn)).arrays != released
