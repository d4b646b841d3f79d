import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from fl_dpftrl.simulations import run_study
from fl_dpftrl.simulations.learners.contract import Metric
from fl_dpftrl.simulations.network.world import World
from fl_dpftrl.simulations.studies import study, tuning
from fl_dpftrl.simulations.studies.saved_runs import SavedRuns
from fl_dpftrl.simulations.studies.settings import Study, make_study, read_settings
from fl_dpftrl.simulations.studies.training import Trainer
from tests.simulations.small import save_blobs

STORED_RUNS = Path(__file__).parent / "runs_format_1"


@pytest.fixture
def small(tmp_path):
    return {
        "data": save_blobs(tmp_path / "blobs.npz"),
        "label_column": "label",
        "population": 40,
        "cohort": 10,
        "rounds": 4,
        "strategy": ["non-private", "flower-dp", "blt"],
    }


@pytest.fixture
def trained(monkeypatch):
    """The arguments of each run that really trains."""
    calls, real = [], Trainer.run
    monkeypatch.setattr(Trainer, "run", lambda *a: calls.append(a) or real(*a))
    return calls


def test_the_python_api_gives_a_row_for_each_run(small, tmp_path):
    file = tmp_path / "study.toml"
    file.write_text("epsilon = [1, 4]\nseeds = 5\nserver-momentum = 0.5\n")
    table = run_study(file, seeds=2, seed=7, **small)
    assert list(table.strategy) == ["non-private"] * 2 + (["flower-dp"] * 2 + ["blt"] * 2) * 2
    assert list(table.target_epsilon[2:]) == [1] * 4 + [4] * 4
    assert list(table.seed) == [7, 8] * 5
    assert set(table.query("strategy == 'blt'").server_momentum) == {0.5}
    assert table.attrs["settings"]["rounds"] == 4


def test_tuning_gives_each_row_its_budget_and_never_sees_the_test_data(small, trained):
    settings = Study(**small, tune=4)
    results = study.run(settings)
    trials, finals = trained[:12], trained[12:]
    assert [row.name for _, row, *_ in trials] == list(np.repeat(small["strategy"], 4))
    test_rows = {row.tobytes() for row in study.learner_of(settings).federation.test.features}
    for trainer, *_ in trials:
        federation = trainer.learner.federation
        seen = np.concatenate([federation.train.features, federation.test.features])
        assert test_rows.isdisjoint(row.tobytes() for row in seen)
    assert len(finals) == 3
    for (*_, chosen, seed, _), first in zip(finals, range(0, 12, 4), strict=True):
        assert chosen in [trial[2] for trial in trials[first : first + 4]]
        assert seed != trials[first][3]
    assert any("Tuning is not covered by ε" in note for note in results["notes"])


def test_tuning_at_a_smaller_epsilon_starts_from_what_the_larger_one_found(small):
    trials = []

    def smaller_is_better(row, settings, seed):
        trials.append((row.target_epsilon, settings.server_learning_rate))
        return {"metrics": {"loss": settings.server_learning_rate}}

    settings = Study(**small | {"strategy": "blt"}, epsilon=[1, 8], tune=2, clipping_norm=0.1)
    rows = study.make_contenders(settings, World(40))
    chosen = tuning.tune(rows, smaller_is_better, Metric("loss", minimize=True), 2, True)
    assert trials == [(8, 1), (8, 0.5), (1, 0.5), (1, 0.25)]
    assert [chosen[row.key].server_learning_rate for row in rows] == [0.25, 0.5]


@pytest.mark.parametrize("minimize", [True, False])
def test_a_failed_run_loses_to_any_score(small, minimize):
    def fails_unless_small(row, settings, seed):
        failed = settings.server_learning_rate >= 1
        return {"metrics": {} if failed else {"score": 5.0 if minimize else -5.0}}

    settings = Study(**small | {"strategy": "blt"}, tune=3, clipping_norm=0.1)
    rows = study.make_contenders(settings, World(40))
    (chosen,) = tuning.tune(rows, fails_unless_small, Metric("score", minimize), 3, True).values()
    assert chosen.server_learning_rate == 0.5


def test_an_interrupted_study_goes_on_where_it_stopped(small, trained, tmp_path, monkeypatch):
    settings = Study(**small, tune=2, seeds=2)
    unbroken = study.run(settings)
    assert len(trained) == 12
    trained.clear()

    counting = Trainer.run

    def interrupted(*arguments):
        if len(trained) == 7:
            raise KeyboardInterrupt
        return counting(*arguments)

    monkeypatch.setattr(Trainer, "run", interrupted)
    with pytest.raises(KeyboardInterrupt):
        study.run(settings, tmp_path)
    monkeypatch.setattr(Trainer, "run", counting)
    assert study.run(settings, tmp_path) == unbroken
    assert len(trained) == 12


def test_a_stored_run_is_not_reused_for_other_settings_or_edited_data(small, trained, tmp_path):
    small["strategy"] = "blt"
    for change in ({}, {"seeds": 2}, {"dropout": 0.1}, {"clipping_norm": 0.3}):
        study.run(Study(**small, **change), tmp_path)
    save_blobs(small["data"], rows=400)
    study.run(Study(**small), tmp_path)
    assert len(trained) == 5


def test_a_stored_run_that_did_not_count_its_replies_is_trained_again(small, trained, tmp_path):
    settings = Study(**small | {"strategy": "blt"})
    study.run(settings, tmp_path)
    (path,) = (tmp_path / "runs").iterdir()
    stored = json.loads(path.read_text()) | {"format": 1}
    del stored["run"]["usable_replies"]
    path.write_text(json.dumps(stored))
    assert study.run(settings, tmp_path)["runs"][0]["usable_replies"] == 40
    assert len(trained) == 2


@pytest.mark.parametrize(
    ("place", "metric", "score"), [(0, "accuracy", 0.89875), (1, "loss", 2.318)]
)
def test_a_stored_run_of_format_1_opens_and_other_files_are_refused_by_name(
    tmp_path, place, metric, score
):
    path = sorted(shutil.copytree(STORED_RUNS, tmp_path / "runs").iterdir())[place]
    stored = json.loads(path.read_text())
    found = SavedRuns(tmp_path).find(stored["inputs"])
    assert found["metrics"][metric] == pytest.approx(score, abs=5e-4)
    for text, cause in ((json.dumps(stored | {"format": 3}), "has format 3"), ("{", "is damaged")):
        path.write_text(text)
        with pytest.raises(ValueError, match=f"{path.name} {cause}"):
            SavedRuns(tmp_path).find(stored["inputs"])


def test_a_study_file_from_windows_reads_the_same_and_finds_its_data(tmp_path):
    (tmp_path / "rows.csv").touch()
    file = tmp_path / "study.toml"
    file.write_bytes(b'\xef\xbb\xbf# a study\r\ndata = "rows.csv"\r\n\r\nlocal-epochs = 2\r\n')
    assert read_settings(file) == {"data": str(tmp_path / "rows.csv"), "local_epochs": 2}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no settings"),
        ("day-length = 2\nday_length = 3", "twice"),
        ("#" * 200_000, "too large"),
    ],
    ids=["empty", "twice", "large"],
)
def test_a_study_file_that_cannot_be_meant_is_refused(tmp_path, text, cause):
    (tmp_path / "study.toml").write_text(text)
    with pytest.raises(ValueError, match=cause):
        read_settings(tmp_path / "study.toml")


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"epsilons": [1]}, "Did you mean epsilon"),
        ({"epsilon": []}, "epsilon must have"),
        ({"epsilon": [1, "2"]}, "epsilon must be"),
        ({"rounds": 10.0}, "rounds must be a whole number"),
        ({"rounds": 10**9}, "rounds must be a whole number from 1 to 100,000"),
        ({"strategy": [3]}, "strategy must be text"),
        ({"dropout": 1}, "dropout must be"),
        ({"seeds": 1000, "tune": 1000}, "would make 1[0-9],000 runs, and the limit is 10,000"),
        ({"minimize": "yes"}, "minimize must be True or False"),
        ({"app": "mine:app", "model": "mlp"}, "model does not apply to an app"),
        ({"run_config": "lr=1"}, "run_config does not apply to a study that is not of an app's"),
        ({"engine": "spark"}, "engine must be one of local, ray"),
    ],
)
def test_a_bad_setting_is_named(settings, cause):
    with pytest.raises(ValueError, match=cause):
        make_study(settings)


def test_nothing_heavy_loads_before_a_model_is_needed():
    code = "import sys, fl_dpftrl.simulations.studies.study\n"
    code += "print({'tensorflow', 'ray'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
