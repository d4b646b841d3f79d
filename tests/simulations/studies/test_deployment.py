import tomllib

import numpy as np
import pytest
from flwr.app import MetricRecord
from flwr.common.config import flatten_dict

from fl_dpftrl import Plan
from fl_dpftrl.simulations import run_study
from fl_dpftrl.simulations.studies import study
from fl_dpftrl.simulations.studies.settings import Study
from fl_dpftrl.strategies import DPFTRL
from tests.simulations.user_apps import TARGET, descending, model

SMALL = {"app": "tests.simulations.user_apps:descending", "rounds": 5, "cohort": 20}


@pytest.mark.parametrize(
    ("name", "adaptive"),
    [("blt", None), ("auto", None), ("dense", None), ("banded-sampled", None), ("tree", 0.01)],
)
def test_a_rows_table_gives_the_strategy_that_ran_without_its_seed(tmp_path, name, adaptive):
    rows = {"strategy": ["flower-dp", name], "epsilon": 4.5, "adaptive_clipping": adaptive}
    rows["clipping_norm"] = None if adaptive else 0.1
    _, run = study.run(Study(**SMALL, **rows, tune=2), tmp_path)["runs"]
    plan_file, table = sorted((tmp_path / "deploy").iterdir())
    assert table.name == f"{name}-epsilon-4.5.toml"

    strategy = DPFTRL.from_run_config(flatten_dict(tomllib.loads(table.read_text())))
    assert strategy.plan == Plan.load(plan_file)
    assert strategy.plan.noise_multiplier == run["noise_multiplier"]
    said = " ".join(strategy.statement()["assumptions"] + strategy.statement()["not_covered"])
    assert ("has a seed" in said, "norm adapts" in said) == (False, bool(adaptive))
    written = tomllib.loads(table.read_text())["dpftrl"]
    for key, value in run["hyperparameters"].items():
        assert written[key.replace("_", "-")] == value


def test_a_row_that_chose_its_settings_is_deployed_to_choose_them_again(tmp_path):
    (run,) = study.run(Study(**SMALL, strategy="blt", epsilon=8), tmp_path)["runs"]
    assert run["chosen_by_round"].keys() == {"clipping_norm", "server_learning_rate"}
    written = tomllib.loads((tmp_path / "deploy/blt-epsilon-8.toml").read_text())
    assert not {"clipping-norm", "server-learning-rate"} & written["dpftrl"].keys()
    strategy = DPFTRL.from_run_config(flatten_dict(written))
    assert strategy.plan.noise_multiplier == run["noise_multiplier"]


def files_in(folder):
    return {file.name: file.read_bytes() for file in folder.glob("*")}


@pytest.mark.parametrize(("rate", "why"), [(1e4, "did no better than"), (1e300, "it failed")])
def test_ruinous_settings_are_not_deployed_and_earlier_good_ones_move_aside(tmp_path, rate, why):
    study.run(Study(**SMALL, strategy="blt"), tmp_path)
    good = files_in(tmp_path / "deploy")
    assert len(good) == 2
    ruinous = {"clipping_norm": 0.1, "server_learning_rate": rate}
    results = study.run(Study(**SMALL, strategy="blt", **ruinous), tmp_path)
    assert why in results["runs"][0]["useless"]
    assert any(note.startswith("No settings to deploy") for note in results["notes"])
    assert (files_in(tmp_path / "deploy"), files_in(tmp_path / "deploy-earlier")) == ({}, good)


def test_one_seed_that_collapses_is_enough_to_withhold_a_row(tmp_path):
    app = descending(initial_arrays=lambda seed: model([100 * seed, 0, 0]))
    runs = study.run(Study(**SMALL, strategy="blt", seeds=2), tmp_path, app=app)["runs"]
    assert [bool(run["useless"]) for run in runs] == [False, True]
    assert not files_in(tmp_path / "deploy")


def test_a_row_that_left_the_study_leaves_the_folder_and_the_users_own_files_stay(tmp_path):
    study.run(Study(**SMALL, strategy="blt", epsilon=[2, 4]), tmp_path)
    (tmp_path / "deploy/mine.toml").write_text("[dpftrl]")
    study.run(Study(**SMALL, strategy="blt", epsilon=4), tmp_path)
    kept = {"mine.toml", "blt-epsilon-4.toml", "blt-epsilon-4.plan.json"}
    assert files_in(tmp_path / "deploy").keys() == kept


def test_a_failed_row_is_withheld_although_the_first_model_has_no_score(tmp_path):
    def correlation(_, arrays):
        with np.errstate(all="ignore"):  # The first model is all zeros.
            return MetricRecord({"score": float(np.corrcoef(arrays["w"].numpy(), TARGET)[0, 1])})

    app, settings = descending(evaluate_fn=correlation), {"rounds": 5, "cohort": 20, "seeds": 2}
    run_study(app=app, **settings, strategy="blt", server_learning_rate=1e300, out=tmp_path)
    assert not files_in(tmp_path / "deploy")


def test_models_are_saved_also_for_runs_that_were_kept_without_them(tmp_path):
    first = study.run(Study(**SMALL, strategy="blt"), tmp_path)
    assert not (tmp_path / "models").exists()
    again = study.run(Study(**SMALL, strategy="blt", save_models=True), tmp_path)
    assert again["runs"] == first["runs"]
    saved = np.load(tmp_path / "models/blt-epsilon-2-seed-0.not-private.npz")
    assert np.linalg.norm(saved["w"] - TARGET) == first["runs"][0]["metrics"]["loss"]
