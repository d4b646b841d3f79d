"""A folder of each format resumes. One of format 1 is migrated, wherever that is cut off."""

import json

import numpy as np
import pytest

from fl_dpftrl.strategies.run.settings import Settings
from fl_dpftrl.strategies.storage.public import read_plan, read_status
from tests.strategies.federation import Nodes, flat, train, zeros
from tests.strategies.storage.folders import (
    MIXED,
    SAMPLES,
    assert_ends_as_under_format_1,
    contents,
    every_step_copied,
    flip_a_bit,
    sample,
    sample_strategy,
)


@pytest.fixture
def folder(tmp_path):
    folder = sample(1, tmp_path / "state")
    (folder / "lock").touch()
    return folder


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_sample_is_read_unchanged_and_resumes(version, tmp_path):
    folder = sample(version, tmp_path / "state")
    before, strategy = contents(folder), sample_strategy(folder)
    assert json.loads(before["run.json"])["format"] == version
    assert (strategy.next_round, list(strategy.arrays)) == (4, list(MIXED))
    plan, done = read_plan(folder)
    assert (plan.rounds, done) == (6, 3)
    assert read_status(folder)["held"] == {1: None, 2: False}[version]
    assert contents(folder) == before
    assert_ends_as_under_format_1(folder)


def test_a_migration_keeps_every_bit_of_the_state(folder):
    train(sample_strategy(folder), Nodes(4), MIXED, num_rounds=3)
    state = sample_strategy(folder)._run.order.attach(MIXED)
    arrays = {f"model_{place}": array.numpy() for place, array in enumerate(state.model.values())}
    arrays |= {f"noise_{part}": noise.buffers for part, noise in state.noise.items()}
    arrays |= {"weights": state.weights, "moments": state.moments}
    with np.load(SAMPLES / "state-v1" / "commit.npz") as stored:
        assert set(stored) == {"header", *arrays}
        for name, array in arrays.items():
            np.testing.assert_array_equal(array, stored[name], strict=True)
        header = json.loads(stored["header"].tobytes())
    assert state.cohort_key.hex() == header["cohort_key"]
    assert state.clipping_norm == header["clipping_norm"]


@pytest.mark.parametrize(("version", "steps"), [(1, 6), (2, 2)])
def test_a_migration_that_is_killed_at_any_step_resumes(version, steps, tmp_path):
    folder = sample(version, tmp_path / "state")
    model = flat(sample_strategy(folder).arrays).tolist()
    with every_step_copied(folder) as copies:
        train(sample_strategy(folder), Nodes(4), MIXED, num_rounds=3)
    formats = [json.loads((copy / "run.json").read_bytes())["format"] for copy in copies]
    assert formats.count(version) > steps
    assert formats.count(3) > 1
    for copy in copies:
        assert flat(sample_strategy(copy).arrays).tolist() == model
        assert_ends_as_under_format_1(copy)
        assert not [name for name in contents(copy) if "noise" in name or "npz" in name]


def test_a_migrated_folder_tells_older_versions_to_keep_out(folder):
    """They refuse by `format` in run.json, before they look at anything else."""
    train(sample_strategy(folder), Nodes(4), MIXED, num_rounds=3)
    assert json.loads((folder / "run.json").read_bytes())["format"] == 3


@pytest.mark.parametrize("version", [1, 2])
def test_rounds_that_were_released_without_the_grid_stay_in_the_statement(version, tmp_path):
    folder = sample(version, tmp_path / "state")
    for last in (4, 6):
        train(sample_strategy(folder), Nodes(4), MIXED, num_rounds=last)
    assert str(read_status(folder)["statement"]).count("last digits of the models up to round") == 1
    assert "up to round 3 " in str(sample_strategy(folder).statement())


def test_a_refused_run_is_not_migrated(folder):
    before = contents(folder)
    with pytest.raises(ValueError, match="layout"):
        train(sample_strategy(folder), Nodes(4), zeros())
    with pytest.raises(ValueError, match="other arguments"):
        train(sample_strategy(folder, num_sampled_clients=3), Nodes(4), MIXED)
    assert contents(folder) == before


@pytest.mark.parametrize("name", ["run.json", "stored-plan.json", "rounds.jsonl", "commit.npz"])
@pytest.mark.parametrize(
    "damage",
    [flip_a_bit, lambda p: p.unlink(), lambda p: p.write_bytes(p.read_bytes()[:-9])],
    ids=["bit", "deleted", "cut"],
)
def test_a_damaged_folder_is_not_migrated(folder, name, damage):
    damage(folder / name)
    before = contents(folder)
    with pytest.raises(ValueError, match=f"damaged.*{name}"):
        train(sample_strategy(folder), Nodes(4), MIXED)
    assert contents(folder) == before


def test_status_has_the_statement_of_the_process_that_last_ran(folder):
    before, strategy = read_status(folder), sample_strategy(folder)
    train(strategy, Nodes(4), MIXED, num_rounds=3)
    after = read_status(folder)
    assert before["statement"] != after["statement"] == strategy.statement()
    assert after["last_commit"] == before["last_commit"]


def with_arguments(monkeypatch, change):
    fixed = Settings.fixed
    monkeypatch.setattr(Settings, "fixed", lambda *given: change(fixed(*given)))


def test_an_argument_that_is_newer_than_the_run_must_have_its_default(folder, monkeypatch):
    with monkeypatch.context() as patch:
        with_arguments(patch, lambda fixed: fixed | {"later": None})
        assert sample_strategy(folder).next_round == 4
    with_arguments(monkeypatch, lambda fixed: fixed | {"later": 3})
    with pytest.raises(ValueError, match="later was None and is now 3"):
        train(sample_strategy(folder), Nodes(4), MIXED)


def test_a_default_of_make_plan_that_a_run_did_not_store_is_no_difference(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        with_arguments(patch, lambda fixed: {k: v for k, v in fixed.items() if k != "objective"})
        train(sample_strategy(tmp_path), Nodes(4), MIXED, num_rounds=1)
    assert sample_strategy(tmp_path).next_round == 2
    with_arguments(monkeypatch, lambda fixed: fixed | {"objective": "max"})
    with pytest.raises(ValueError, match="objective"):
        train(sample_strategy(tmp_path), Nodes(4), MIXED)


def test_a_clipping_rate_that_is_left_open_is_the_stored_one(folder, monkeypatch):
    def with_rate(rate):
        with_arguments(
            monkeypatch,
            lambda fixed: (
                fixed | {"clipping_norm": fixed["clipping_norm"] | {"learning_rate": rate}}
            ),
        )
        return sample_strategy(folder)

    assert (
        with_rate(None)._run.order.attach(MIXED).arguments["clipping_norm"]["learning_rate"] == 0.5
    )
    with pytest.raises(ValueError, match="clipping_norm was"):
        train(with_rate(0.1), Nodes(4), MIXED)
