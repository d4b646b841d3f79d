"""The three commands that run a study."""

import json
import shlex
import statistics
from dataclasses import fields

import pytest

from fl_dpftrl.cli import compare
from fl_dpftrl.simulations.studies.results import command
from fl_dpftrl.simulations.studies.settings import Study, make_study
from tests.simulations.small import save_blobs

DEFAULT_ROWS = ["non-private", "flower-dp", "independent", "independent-sampled", "banded-sampled"]
DEFAULT_ROWS += ["tree", "auto", "blt"]


@pytest.fixture
def small(tmp_path):
    data = save_blobs(tmp_path / "my blobs.npz")
    return ["--data", data, "--label-column", "label", "--population", 40, "--cohort", 10]


def accuracies(finished):
    by_row = {}
    for run in finished.json["runs"]:
        by_row.setdefault(run["strategy"], []).append(run["accuracy"])
    return {name: statistics.mean(values) for name, values in by_row.items()}


def test_compare_prints_and_saves_the_default_rows_on_real_digits(cli, tmp_path):
    finished = cli("compare", "--rounds", 3, "--out", tmp_path)
    assert finished.status == 0
    runs = json.loads((tmp_path / "results.json").read_text())["runs"]
    assert [run["strategy"] for run in runs] == DEFAULT_ROWS
    lines = [line.split() for line in finished.stdout.splitlines()]
    for run in runs:
        cells = next(line for line in lines if line[:1] == [run["strategy"]])
        assert f"{100 * run['accuracy']:.1f}" in cells
    text = " ".join(finished.stdout.split())
    for words in ("a constant prediction", "correlated noise buys", "stays secret", "not covered"):
        assert words in text
    rows = len(DEFAULT_ROWS)
    assert f"This study makes {rows} runs of 3 rounds" in finished.stderr.partition("Run 1 of")[0]
    assert f"Run 2 of {rows}: flower-dp, ε = 2, seed 0, accuracy 0." in finished.stderr
    assert (tmp_path / "accuracy_by_round.png").stat().st_size > 10_000


def test_the_recorded_command_gives_the_same_results(cli, small):
    options = ["--epsilon", "1, 2", "--epsilon", 4, "--strategy", "tree,blt", "--seeds", 2]
    first = cli("compare", *small, *options, "--rounds", 3, "--dropout", 0.2, "--json").json
    assert [run["target_epsilon"] for run in first["runs"]] == [1] * 4 + [2] * 4 + [4] * 4
    assert cli(*shlex.split(first["command"])[1:], "--json").json == first


def test_every_setting_comes_back_from_the_recorded_command(cli, monkeypatch):
    asked = []
    monkeypatch.setattr(compare, "run_and_print", lambda settings, *_: asked.append(settings))
    for name, value in every_setting():
        study = make_study(
            {name: value} if isinstance(name, str) else dict(zip(name, value, strict=True))
        )
        assert cli(*shlex.split(command(study))[1:]).status == 0, name
        assert make_study(asked.pop()) == study


def every_setting():
    """Each setting with a value other than its default. Most take any value of their type."""
    special = {
        "strategy": ("tree", "blt"),
        "epsilon": (0.1 + 0.2, 4.0),
        "partition": "dirichlet",
        "scaling": "log",
        "decimal": ",",
        "task": "regression",
        "engine": "ray",
        "encoding": "cp1252",
        "date_order": "dmy",
        "column_names": ("-a b", "it's"),
    }
    by_type = {
        "tuple": ("-a, b", "it's"),
        "bool": True,
        "str": "-my 'own'",
        "int": 7,
        "float": 1 / 3,
    }
    yield "minimize", False
    yield ("unit", "silos"), ("record", 3)
    yield ("unit", "silo_column"), ("record", "ward")
    yield ("app", "run_config"), (".", ("a=1 b='c d'", "e=true"))
    yield ("unit", "silos", "colluders", "statistics", "holdout"), ("record", 3, 2, 0.1, 0.2)
    yield ("unit", "silos", "population", "app", "score"), ("record", 3, 900, ".", "binary")
    covered = ("unit", "silos", "silo_column", "run_config", "colluders", "statistics", "holdout")
    for field in fields(Study):
        usual = next(value for kind, value in by_type.items() if kind in str(field.type))
        if field.name not in ("save_models", "score", *covered):
            yield field.name, special.get(field.name, usual)


def test_a_tuned_study_of_a_table_prints_its_settings_and_repeats(cli, tmp_path):
    lines = [f"{i},{i % 7},{i % 3},{i % 7 > 4}" for i in range(200)]
    (tmp_path / "t.csv").write_text("\n".join(["row id,a,b,label", *lines]))
    options = ["--data", tmp_path / "t.csv", "--ignore-column", "row id", "--text-column", "b"]
    options += ["--text-features", 3, "--population", 40, "--cohort", 10, "--rounds", 3]
    options += ["--strategy", "blt", "--metric", "auc", "--tune", 2]
    first = cli("compare", *options, "--json").json
    assert cli(*shlex.split(first["command"])[1:], "--json").json == first
    table, found = cli("compare", *options).stdout.split("Tuning found")
    (run,) = first["runs"]
    assert f"{run['metrics']['auc']:#.4g}" in table.split()
    printed = " ".join(found.replace("*", "").split())
    assert " ".join(f"{x:g}" for x in run["hyperparameters"].values()) in printed


def test_a_failed_baseline_shows_its_round_and_the_others_finish(cli, small):
    options = ["--rounds", 3, "--learning-rate", 1e-15, "--clipping-norm", 0.1]
    finished = cli("compare", *small, *options)
    assert finished.status == 0
    assert "flower-dp at ε = 2 with seed 0 failed in round 2. ZeroDivisionError" in finished.stdout
    lines = [line.split() for line in finished.stdout.splitlines() if line.startswith("  ")]
    rows = [cells for cells in lines if len(cells) == 5 and cells[0] in DEFAULT_ROWS]
    failed = {cells[0]: cells[3] == "failed" for cells in rows}
    assert failed == {name: name == "flower-dp" for name in DEFAULT_ROWS}


def test_simulate_runs_one_strategy_and_shows_its_statement(cli, small):
    options = ["simulate", *small, "--rounds", 3, "--mechanism", "tree", "--epsilon", 3]
    assert "Privacy statement" in cli(*options).stdout
    (run,) = cli(*options, "--json").json["runs"]
    assert (run["strategy"], run["delta"]) == ("tree", 1e-5)
    assert 2.99 < run["epsilon"] <= 3


def test_study_runs_a_toml_file_into_a_folder_of_its_name(cli, small, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.toml").write_text(
        'data = "my blobs.npz"\nlabel-column = "label"\npopulation = 40\ncohort = 10\n'
        'rounds = 3\nstrategy = "blt"\n'
    )
    results = cli("study", "mine.toml", "--json").json
    assert results["runs"] == cli("simulate", *small, "--rounds", 3, "--json").json["runs"]
    assert json.loads((tmp_path / "results/mine/results.json").read_text()) == results


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["compare", "--epsilon", "nan"], "epsilon"),
        (["compare", "--epsilon", "1;2"], "epsilon"),
        (["compare", "--delta", 1], "delta"),
        (["compare", "--seed", -1], "seed"),
        (["compare", "--strategy", "btl"], "strategy must be one of"),
        (["compare", "--population", 50], "Use a smaller cohort"),
        (["compare", "--online-share", 0.01], "only 20 of the population of 2,000"),
        (["simulate", "--min-separation", 30], "needs 3,000 nodes"),
        (["simulate", "--clipping-norm", 0], "clipping_norm"),
        (["simulate", "--metric", "rmse"], "metric must be one of accuracy, "),
        (["simulate", "--save-models"], "Give out too"),
        (["study", "missing.toml"], "missing.toml"),
        (["study", __file__], "not a TOML file"),
    ],
)
def test_bad_input_gets_one_line(cli, arguments, cause):
    finished = cli(*arguments)
    assert (finished.status, finished.stdout) == (2, "")
    (line,) = finished.stderr.splitlines()
    assert cause in line


@pytest.mark.slow
@pytest.mark.long
def test_the_default_comparison_meets_its_targets(cli):
    finished = cli("compare", "--seeds", 3, "--json")
    assert all(run["epsilon"] <= 2 for run in finished.json["runs"][3:])
    mean = accuracies(finished)
    assert mean["blt"] >= max(0.83, mean["independent"] + 0.05)
    assert min(mean["auto"], mean["banded-sampled"]) >= mean["blt"] - 0.01
    assert mean["flower-dp"] < mean["independent"] < mean["tree"] < mean["blt"]

    adaptive = cli("simulate", "--adaptive-clipping", 0.0005, "--seeds", 3, "--json")
    # An adaptive norm cannot use a plan for momentum. Without one, the best fixed norm gives 84.6%.
    assert accuracies(adaptive)["blt"] >= 0.846 - 0.02


@pytest.mark.slow
@pytest.mark.long
def test_flowers_defaults_survive_ten_seeds(cli):
    # The comparison above runs seeds 0 to 2.
    runs = cli("simulate", "--strategy", "flower-dp", "--seed", 3, "--seeds", 7, "--json").json
    assert [run["failure"] for run in runs["runs"]] == [None] * 7
