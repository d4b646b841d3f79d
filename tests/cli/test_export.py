import hashlib
import json

import numpy as np
import pytest

from tests.strategies.federation import Nodes, learn, record, strategy_of, train, values
from tests.strategies.storage.folders import MIXED, contents, sample, sample_strategy


def assert_holds(path, arrays):
    with np.load(path) as exported:
        assert list(exported) == list(arrays)
        for key, expected in values(arrays).items():
            np.testing.assert_array_equal(exported[key], expected, strict=True)


def test_each_released_model_is_exported_while_the_run_goes_on(cli, tmp_path):
    strategy, out, seen = sample_strategy(tmp_path / "state"), tmp_path / "new" / "model.npz", []

    def export(t, arrays):
        if t == 0:
            strategy._run.order.remember("not_covered", "A remark.")
        printed = cli("export", tmp_path / "state", "--out", out, "--json").json
        assert_holds(out, arrays)
        assert printed == json.loads((out.parent / "model.statement.json").read_bytes())
        assert printed["model_sha256"] == hashlib.sha256(out.read_bytes()).hexdigest()
        assert printed["statement"]["not_covered"].count("A remark.") == 1
        assert "last_commit" not in printed  # A round's duration can betray a sample.
        seen.append((printed["rounds_done"], printed["epsilon_spent"]))

    train(strategy, Nodes(4, learn), MIXED, evaluate_fn=export)
    assert seen == [(t, strategy.plan.epsilon_after(t)) for t in range(7)]


@pytest.mark.parametrize("version", [1, 2])
def test_both_formats_are_exported_without_a_secret_or_a_change(version, cli, tmp_path):
    folder, out = sample(version, tmp_path / "state"), tmp_path / "out" / "model.npz"
    before = contents(folder)
    assert "after round 3 of 6" in cli("export", folder, "--out", out).stdout
    assert contents(folder) == before
    assert_holds(out, sample_strategy(folder).arrays)
    assert set(contents(out.parent)) == {"model.npz", "model.statement.json", "model.card.html"}
    state = sample_strategy(folder)._run.order.attach(MIXED)
    secrets = [state.cohort_key.hex().encode(), state.noise["updates"].buffers.tobytes()]
    assert not any(secret in data for secret in secrets for data in contents(out.parent).values())


def test_any_key_comes_back(cli, tmp_path):
    keys = ["file", "allow_pickle", "dense/kernel:0", "/root", "../up", "a\\b", "", "层", "x.npy"]
    model = record(**{key: np.full((2, 1), place, np.float32) for place, key in enumerate(keys)})
    result = train(strategy_of(state_dir=tmp_path), Nodes(4), model)
    assert cli("export", tmp_path, "--out", tmp_path / "model").status == 0
    assert_holds(tmp_path / "model", result.arrays)


@pytest.mark.parametrize("keys", [["a", "a.npy"], ["a\0b"]])
def test_keys_that_numpy_would_mix_up_are_refused(keys, cli, tmp_path):
    train(strategy_of(state_dir=tmp_path), Nodes(4), record(**dict.fromkeys(keys, 0.0)))
    assert "could not read the key" in cli("export", tmp_path, "--out", tmp_path / "m.npz").stderr
    assert not list(tmp_path.glob("m.*"))


@pytest.mark.parametrize(
    ("folder", "out", "cause"),
    [
        ("nowhere", "model.npz", "holds no run"),
        ("state/run.json", "model.npz", "holds no run"),
        ("state", "state", "is a folder"),
        ("state", "state/commit.npz", "own files"),
        ("state", "state/lock", "own files"),
    ],
)
def test_bad_input_is_refused_and_nothing_is_lost(folder, out, cause, cli, tmp_path):
    before = contents(sample(1, tmp_path / "state"))
    finished = cli("export", tmp_path / folder, "--out", tmp_path / out)
    assert (finished.status, cause in finished.stderr) == (2, True)
    assert (contents(tmp_path / "state"), len(list(tmp_path.iterdir()))) == (before, 1)


def test_each_exported_model_has_a_statement_of_its_own(cli, tmp_path):
    folder = sample(2, tmp_path / "state")
    for name in ("model-v1.2", "model-v1.3", "model.bin", "model.npz"):
        assert cli("export", folder, "--out", tmp_path / name).status == 0
        assert (tmp_path / f"{name.removesuffix('.npz')}.statement.json").exists()
    assert "share its statement" in cli("export", folder, "--out", tmp_path / "model").stderr
