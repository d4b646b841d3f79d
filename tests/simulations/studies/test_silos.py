import tomllib
from contextlib import chdir
from dataclasses import replace

import dp_accounting
import numpy as np
import pytest
from flwr.clientapp import ClientApp
from flwr.common.config import flatten_dict

from fl_dpftrl import Plan
from fl_dpftrl.silos import answer
from fl_dpftrl.simulations import App, run_study
from fl_dpftrl.simulations.data import Examples
from fl_dpftrl.simulations.learners.built_in.clients import as_learned, model_for
from fl_dpftrl.simulations.learners.built_in.silos import Silos
from fl_dpftrl.simulations.network.folders import founded
from fl_dpftrl.simulations.studies import study
from fl_dpftrl.simulations.studies.settings import Study
from fl_dpftrl.strategies import SiloDPFTRL
from tests.simulations.small import blobs, save_blobs
from tests.simulations.user_apps import TARGET, distance, model

RECORDS = {"unit": "record", "population": 400, "cohort": 100, "rounds": 8}


def silo_app(gradient, silos=4, initial=None, evaluate=distance, seen=None):
    """Silos of 100 people each, who all have the gradient `gradient(weights)`."""
    client_app = ClientApp()

    @client_app.train()
    def train(message, context):
        def gradients(arrays, rows):
            return {"w": np.tile(gradient(arrays["w"]), (len(rows), 1))}

        if seen is not None:
            seen.append((dict(message.content["config"]), context.node_config["study-seed"]))
        ids = 100 * context.node_config["partition-id"] + np.arange(100)
        return answer(message, ids=ids, gradients=gradients, seed=context.node_config["study-seed"])

    return App(client_app, initial or model([0, 0, 0]), evaluate, silos)


def test_a_silo_app_learns_under_the_four_rows_and_its_seed_stays_out_of_messages(tmp_path):
    seen = []
    app = silo_app(lambda w: w - TARGET, seen=seen)
    step = {"clipping_norm": 1, "server_learning_rate": 0.4, "server_momentum": 0}
    results = study.run(Study(app="a:b", seed=987_654, **step, **RECORDS), tmp_path, app=app)
    rows = ["non-private", "silo-dp-sgd", "consortium", "auto"]
    assert [run["strategy"] for run in results["runs"]] == rows
    assert all(run["metrics"]["loss"] < 0.5 for run in results["runs"])
    assert all(1.99 < run["epsilon"] <= 2 for run in results["runs"][1:])
    assert any("needs no trusted server" in note for note in results["notes"])
    seeds = {seed for _, seed in seen}
    assert len(seeds) == 4
    assert not any(value in (*seeds, 987_654) for config, _ in seen for value in config.values())

    for name, colluders in {"silo-dp-sgd": 3, "consortium": 1, "auto": None}.items():
        text = (tmp_path / f"deploy/{name}-epsilon-2.toml").read_text()
        plan = Plan.load(tmp_path / f"deploy/{name}-epsilon-2.plan.json")
        assert (f"colluders = {colluders}" in text) == (colluders is not None)
        with founded(4, colluders or 0, plan) as folders, chdir(folders.file.parent):
            strategy = SiloDPFTRL.from_run_config(flatten_dict(tomllib.loads(text)))
        assert (strategy.plan, strategy.plan.unit) == (plan, "record")
        assert strategy.statement()["server_is_trusted"] == (colluders is None)


def test_each_row_has_the_noise_that_its_trust_calls_for():
    def spread(server_round, arrays):
        return {"spread": float(arrays["w"].numpy().std())}

    app = silo_app(lambda w: w * 0 + 1e-9, initial=model(np.zeros(20_000)), evaluate=spread)
    step = {"server_learning_rate": 1, "server_momentum": 0, "clipping_norm": 0.5}
    rows = ["silo-dp-sgd", "consortium", "auto"]
    runs = run_study(app=app, strategy=rows, colluders=2, **RECORDS, **step)
    alone, together, trusting = (metrics["spread"] for metrics in runs.metrics)

    release = dp_accounting.GaussianDpEvent(runs.noise_multiplier[0])
    accountant = dp_accounting.pld.PLDAccountant()
    accountant.compose(dp_accounting.PoissonSampledDpEvent(100 / 400, release), 8)
    assert accountant.get_epsilon(1e-5) == pytest.approx(2, abs=0.01)
    # 8 rounds of 4 silos' draws, over a cohort of 100. The count of contributors costs a little.
    expected = 0.5 * runs.noise_multiplier[0] * np.sqrt(8 * 4) / 100
    assert 0.99 < alone / expected < 1.04
    assert together / trusting == pytest.approx(np.sqrt(4 / (4 - 2)), rel=0.03)


@pytest.mark.parametrize(
    ("absence", "voids"),
    [({"online_share": 0.75, "day_length": 4}, False), ({"dropout": 0.2}, True)],
)
def test_a_consortium_loses_a_round_only_to_a_silo_that_it_asked_in_vain(absence, voids):
    app, rows = silo_app(lambda w: w - TARGET), ["silo-dp-sgd", "consortium"]
    runs = run_study(app=app, strategy=rows, clipping_norm=1, **RECORDS, **absence)
    assert list(runs.failure) == [None, None]
    assert all(replies < 32 for replies in runs.usable_replies)
    assert list(runs.rounds_lost > 0) == [False, voids]


@pytest.mark.parametrize(
    ("name", "regression"), [("linear", False), ("linear-centred", False), ("linear", True)]
)
def test_a_linear_models_short_cut_gives_the_gradients_that_keras_does(name, regression):
    federation, rows = blobs([6]), np.array([4, 1])
    if regression:
        train = Examples(federation.train.features, np.arange(6, dtype=np.float32))
        federation = replace(federation, train=train, classes=(), label_mean=2, label_deviation=3)
    network, silos = model_for(name, federation), Silos(federation, name)
    weights = np.random.default_rng(0).standard_normal(network.size).astype(np.float32)
    theirs = network.gradients(weights, as_learned(federation, rows[:, None]), rows)
    ours = silos._outer_products(weights.reshape(silos.shapes[0]), rows).dense()
    np.testing.assert_allclose(ours, theirs, atol=1e-5)
    assert np.abs(theirs).max() > 0.1


@pytest.mark.parametrize("name", ["linear", "mlp"])
def test_a_built_in_model_learns_in_silos_and_repeats_with_its_seed(name, tmp_path):
    settings = {"data": save_blobs(tmp_path / "b.npz"), "model": name, "silos": 3, "unit": "record"}
    settings |= {"cohort": 100, "rounds": 8, "strategy": "independent-sampled"}
    first, again = (run_study(**settings) for _ in range(2))
    assert first.accuracy[0] > 0.9
    assert list(first.metrics) == list(again.metrics)


def test_the_people_of_a_table_are_the_plans_population(cli, tmp_path):
    lines = [f"p{i // 3},{'ABC'[i // 3 % 3]},{i % 7},{i % 7 > 3}" for i in range(300)]
    (tmp_path / "t.csv").write_text("\n".join(["patient,hospital,a,label", *lines]))
    options = ["--data", tmp_path / "t.csv", "--unit", "record", "--silo-column", "hospital"]
    options += ["--user-column", "patient", "--cohort", 20, "--rounds", 3, "--tune", 1]
    assert "80 people in 3 silos, 20 a round" in " ".join(cli("simulate", *options).stdout.split())
    results = cli("simulate", *options, "--json").json
    assert results["runs"][0]["plan"]["population"] == 80


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"unit": "record"}, "needs silos or silo_column"),
        ({"silos": 3}, "silos does not apply to .* unit"),
        ({"unit": "record", "silos": 3, "local_epochs": 2}, "local_epochs does not apply"),
        (
            {"unit": "record", "silos": 3, "strategy": "flower-dp"},
            "one of non-private, silo-dp-sgd",
        ),
        ({"unit": "record", "silos": 3, "cohort": 5000}, "the silos hold 4,000 people"),
        ({"unit": "record", "silos": 3, "colluders": 3}, "colluders must"),
        ({"unit": "record", "app": "a:b"}, "needs population"),
        ({"strategy": "silo-dp-sgd"}, "one of non-private, flower-dp"),
    ],
)
def test_settings_that_do_not_fit_the_unit_are_refused(settings, cause):
    with pytest.raises(ValueError, match=cause):
        run_study(**settings)


def test_a_silo_app_whose_every_gradient_fails_stops_the_study_with_the_cause():
    app = silo_app(lambda w: {}["no such column"])
    with pytest.raises(ValueError, match=r"Every call .* count as zero.* 'no such column'"):
        run_study(app=app, strategy="auto", **RECORDS)
