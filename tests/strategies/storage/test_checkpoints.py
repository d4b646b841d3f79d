"""A run with a state folder survives a restart, and never spends its budget twice."""

import json
import os
import resource
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

from fl_dpftrl.mechanisms import MECHANISMS
from tests.strategies.covariance import implied_mu, planned_mu
from tests.strategies.federation import (
    Nodes,
    configure,
    flat,
    learn,
    models_of,
    noiseless,
    plan_of,
    record,
    reply,
    strategy_of,
    train,
    zeros,
)
from tests.strategies.storage.folders import EVERYTHING, MIXED, contents, flip_a_bit

FILES = [
    *("run.json", "stored-plan.json", "rounds.jsonl", "commit.json"),
    *("trained.3.arrays", "noise_updates-0.3.arrays"),
]


@pytest.fixture
def folder(tmp_path):
    """Three of six rounds are done."""
    train(strategy_of(state_dir=tmp_path / "state"), Nodes(4, learn), num_rounds=3)
    return tmp_path / "state"


@pytest.mark.parametrize("mechanism", MECHANISMS)
@pytest.mark.parametrize("options", [{"server_momentum": 0.9}, EVERYTHING], ids=["sgd", "all"])
def test_a_restart_after_every_round_changes_no_bit(mechanism, options, tmp_path):
    plan = plan_of(6, 2, mechanism, participation="cyclic")
    model = MIXED if options is EVERYTHING else zeros()
    unbroken, broken = Nodes(7, learn), Nodes(7, learn)
    expected = train(strategy_of(plan, seed=1, **options), unbroken, model)
    for t in range(1, 7):
        strategy = strategy_of(plan, seed=1, state_dir=tmp_path, **options)
        assert (strategy.next_round, strategy.privacy_spent().num_releases) == (t, t - 1)
        result = train(strategy, broken, model, num_rounds=t)
    assert dict(result.arrays) == dict(expected.arrays)
    assert result.train_metrics_clientapp == expected.train_metrics_clientapp
    assert broken.sent == unbroken.sent
    assert strategy.privacy_spent().epsilon == plan.epsilon


@pytest.mark.parametrize("mechanism", ["blt", "dense"])
def test_without_a_seed_the_noise_still_cancels_across_restarts(mechanism, tmp_path):
    plan, model = plan_of(6, 2, mechanism, participation="cyclic"), zeros(100_000, np.float32)
    models = [flat(model)]
    for t in range(1, 7):
        strategy = strategy_of(plan, state_dir=tmp_path)
        models.append(flat(train(strategy, Nodes(4), model, num_rounds=t).arrays))
    noise = np.diff(np.array(models, float), axis=0) * 2
    assert implied_mu(noise, plan) == pytest.approx(planned_mu(plan), rel=0.02)


def test_a_restored_backup_gets_fresh_noise(folder, tmp_path):
    backup = shutil.copytree(folder, tmp_path / "backup")
    first, second = (models_of(strategy_of(state_dir=f), Nodes(4)) for f in (folder, backup))
    assert (first[0] == second[0]).all()
    assert (first[1:] != second[1:]).mean() > 0.7


def test_a_round_is_committed_before_its_model_is_seen(tmp_path):
    def check(t, arrays):
        reader = strategy_of(state_dir=tmp_path)
        assert (reader.next_round, dict(reader.arrays)) == (t + 1, dict(arrays))
        checked.append(t)

    checked = []
    train(strategy_of(state_dir=tmp_path), Nodes(4), evaluate_fn=check)
    assert checked == list(range(7))


def test_late_replies_to_a_round_that_was_cut_off_are_ignored(tmp_path):
    # Both grids number their messages from 0, so the message ids alone would match.
    late = [
        reply(m, 0.5) for m in configure(strategy_of(noiseless(), state_dir=tmp_path), Nodes(2))
    ]
    strategy = strategy_of(noiseless(), state_dir=tmp_path)
    timely = [reply(m, 0.25) for m in configure(strategy, Nodes(2))]
    assert flat(strategy.aggregate_train(1, late + timely)[0]).tolist() == [0.25] * 4


def test_a_users_loop_resumes_with_the_stored_model(folder):
    strategy = strategy_of(state_dir=folder)
    stored = flat(strategy.arrays).tolist()
    with pytest.raises(RuntimeError, match="min_cohort"):
        configure(strategy, Nodes(0), zeros())
    for _ in range(2):
        assert flat(configure(strategy, Nodes(4), zeros())[0].content["arrays"]).tolist() == stored
    strategy.aggregate_train(4, [])
    assert not flat(configure(strategy, Nodes(4), zeros())[0].content["arrays"]).any()


def test_reading_progress_in_the_middle_of_a_commit_disturbs_nothing(tmp_path, monkeypatch):
    """Another thread or a signal handler may ask at any moment, here at every fsync."""
    strategy, grid, seen = strategy_of(plan_of(3, 3), state_dir=tmp_path), Nodes(6), []
    train(strategy, grid, num_rounds=0)
    with monkeypatch.context() as patch:
        patch.setattr("os.fsync", lambda _: seen.append(strategy.privacy_spent().num_releases))
        train(strategy, grid, num_rounds=2)
    assert set(seen) == {0, 1}
    train(strategy_of(plan_of(3, 3), state_dir=tmp_path), grid)
    assert sorted(node for _, node in grid.sent) == list(range(10, 16))
    assert len((tmp_path / "rounds.jsonl").read_text().splitlines()) == 3


def test_it_resumes_with_the_stored_matrix(folder):
    elsewhere = plan_of(mechanism="independent")
    object.__setattr__(elsewhere, "_arguments", json.dumps(plan_of().arguments))
    strategy = strategy_of(elsewhere, state_dir=folder)
    train(strategy, Nodes(4))
    np.testing.assert_array_equal(strategy.plan.noising_matrix(), plan_of().noising_matrix())


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"plan": plan_of(epsilon=3.0)}, "epsilon was 2.0 and is now 3.0"),
        ({"plan": plan_of(rounds=8)}, "rounds was 6 and is now 8"),
        ({"plan": plan_of(mechanism="tree")}, "mechanism was 'blt' and is now 'tree'"),
        ({"clipping_norm": 2.0}, "clipping_norm was 1.0 and is now 2.0"),
        ({"num_sampled_clients": 1}, "num_sampled_clients was 2"),
        ({"seed": 1}, "seed is set was False"),
        ({"release_client_metrics": True}, "release_client_metrics was False"),
        ({"model": zeros(5)}, r"'w' is float64\[5\], and was float64\[4\]"),
        ({"model": zeros(4, np.float32)}, r"'w' is float32\[4\]"),
        ({"model": record(v=np.zeros(4))}, "'w' is absent"),
    ],
)
def test_other_arguments_are_refused_by_name_and_change_nothing(folder, change, cause):
    before, grid, options = contents(folder), Nodes(4), dict(change)
    model = options.pop("model", None)
    refused = strategy_of(state_dir=folder, **options)
    with pytest.raises(ValueError, match=cause):
        train(refused, grid, model)
    assert (contents(folder), grid.sent) == (before, [])
    assert len(models_of(strategy_of(state_dir=folder), grid)) == 4


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize(
    "damage",
    [
        flip_a_bit,
        Path.unlink,
        lambda p: p.write_bytes(p.read_bytes()[:-9]),
        lambda p: p.write_text(""),
    ],
    ids=["bit", "deleted", "cut", "emptied"],
)
def test_a_damaged_file_is_refused_by_name_and_nothing_changes(folder, name, damage):
    damage(folder / name)
    before = contents(folder)
    with pytest.raises(ValueError, match=f"damaged.*{name}"):
        train(strategy_of(state_dir=folder), Nodes(4))
    assert contents(folder) == before


def test_a_newer_format_is_refused(folder):
    (folder / "run.json").write_text(json.dumps({"format": 4}))
    before = contents(folder)
    with pytest.raises(ValueError, match="format 4, which is newer"):
        train(strategy_of(state_dir=folder), Nodes(4))
    assert contents(folder) == before


def test_a_folder_that_vanishes_under_a_strategy_does_not_restart_its_budget(tmp_path):
    strategy = strategy_of(state_dir=tmp_path / "state")
    train(strategy, Nodes(4), num_rounds=2)
    shutil.rmtree(tmp_path / "state")
    with pytest.raises(RuntimeError, match="no longer holds"):
        train(strategy, Nodes(4))


def test_a_strategy_catches_up_with_what_another_did_between_its_starts(tmp_path):
    first, grid = strategy_of(state_dir=tmp_path), Nodes(4)
    train(first, grid, num_rounds=2)
    train(strategy_of(state_dir=tmp_path), grid, num_rounds=4)
    assert first.privacy_spent().epsilon == plan_of().epsilon_after(4)
    train(first, grid)
    assert [t for t, _ in grid.sent] == sorted([*range(1, 7)] * 2)


def test_a_refused_model_leaves_the_folder_free(tmp_path):
    first = strategy_of(state_dir=tmp_path)
    train(first, Nodes(4), num_rounds=0)
    with pytest.raises(ValueError, match="NaN"):
        train(first, Nodes(4), record(w=np.full(4, np.nan)))
    assert len(models_of(strategy_of(state_dir=tmp_path), Nodes(4))) == 7


def test_a_second_process_is_refused(folder):
    holder = strategy_of(state_dir=folder)
    configure(holder, Nodes(4))
    before = contents(folder)
    program = (
        "import sys; from tests.strategies.federation import *\n"
        "from fl_dpftrl.files import lock; lock.WAIT_SECONDS = 0.1\n"
        "train(strategy_of(state_dir=sys.argv[1]), Nodes(4))"
    )
    second = subprocess.run(
        [sys.executable, "-c", program, folder],
        cwd=Path(__file__).parents[3],
        capture_output=True,
        text=True,
    )
    refusal = second.stderr.splitlines()[-1]
    assert f"is in use by another process or strategy (process {os.getpid()} on" in refusal
    assert contents(folder) == before


@contextmanager
def files_limited_to(size):
    """The operating system refuses to write past `size`, as it does on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


@pytest.mark.parametrize(
    ("size", "room"),
    [(9000, 50_000), (9000, 72_120), (4, 150), (4, 1000)],
    ids=["in the arrays", "in their last bytes", "in arrays of one block", "in the header"],
)
def test_a_full_disk_stops_the_run_with_the_last_commit_and_releases_nothing(size, room, tmp_path):
    strategy, grid, model = strategy_of(state_dir=tmp_path, seed=1), Nodes(4, learn), zeros(size)
    committed = train(strategy, grid, model, num_rounds=2).arrays
    before = set(contents(tmp_path))
    replies = [learn(message) for message in configure(strategy, grid)]
    with pytest.raises(OSError, match=r"Round 3 .* not released"), files_limited_to(room):
        strategy.aggregate_train(3, replies)
    assert (strategy.next_round, dict(strategy.arrays)) == (3, dict(committed))
    train(strategy, grid, model, num_rounds=2)
    assert set(contents(tmp_path)) == before
    unbroken = train(strategy_of(seed=1), Nodes(4, learn), model)
    assert dict(train(strategy, Nodes(4, learn), model).arrays) == dict(unbroken.arrays)
    assert strategy_of(state_dir=tmp_path, seed=1).next_round == 7


@pytest.mark.parametrize("mechanism", ["blt", "banded-inverse"])
def test_secrets_are_the_owners_alone_and_go_with_the_last_round(mechanism, tmp_path):
    folder = tmp_path / "state"
    strategy = strategy_of(plan_of(mechanism=mechanism), state_dir=folder)
    train(strategy, Nodes(4), num_rounds=5)
    assert not any(path.stat().st_mode & 0o077 for path in [folder, *folder.iterdir()])
    state = strategy._run.order._state
    noise = state.noise["updates"]
    secrets = [key.hex().encode() for key in (state.cohort_key, *noise.keys)]
    secrets += [row.tobytes() for row in noise.buffers]
    assert len(secrets) > 1
    before = contents(folder)
    assert all(secret in b"".join(before.values()) for secret in secrets)
    shutil.copy(folder / "commit.json", folder / "commit.json.partial")  # As a kill would leave it.

    train(strategy, Nodes(4))
    assert not any(secret in data for secret in secrets for data in contents(folder).values())
    assert not list(folder.glob("noise*"))
    assert json.loads((folder / "commit.json").read_bytes())["header"]["noise_keys"] == {}


def test_a_finished_folder_returns_its_model_and_sends_nothing(folder):
    final = train(strategy_of(state_dir=folder), Nodes(4, learn)).arrays
    strategy, grid, before = strategy_of(state_dir=folder), Nodes(0), contents(folder)
    assert dict(train(strategy, grid).arrays) == dict(final)
    assert (grid.sent, contents(folder)) == ([], before)
    assert json.loads(before["run.json"])["statement"] == strategy.statement()
