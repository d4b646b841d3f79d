import importlib
import json
import random
import subprocess
import sys
from collections import Counter
from types import ModuleType

import numpy as np
import pytest
from flwr.app import ConfigRecord, Message, MetricRecord, RecordDict
from flwr.client import NumPyClient
from flwr.clientapp import ClientApp

from fl_dpftrl.simulations import App, run_study
from fl_dpftrl.simulations.learners.apps.fingerprint import fingerprint
from fl_dpftrl.simulations.learners.contract import Metric
from tests.simulations.user_apps import TARGET, app_of, counting, descending, distance, model

APPS = "tests.simulations.user_apps"
SMALL = {"rounds": 6, "cohort": 20, "epsilon": 8}


def test_an_unchanged_app_learns_under_every_row():
    rows = ["non-private", "flower-dp", "independent", "banded-sampled", "tree", "blt"]
    runs = run_study(app=descending(), strategy=rows, **SMALL | {"rounds": 12})
    assert runs.attrs["metric"] == {"name": "loss", "minimize": True}
    assert runs.attrs["baseline"]["metrics"]["loss"] == pytest.approx(np.linalg.norm(TARGET))
    assert list(runs.strategy) == rows
    for metrics in runs.metrics:
        assert metrics.keys() == {"loss", "closeness"}
        assert metrics["loss"] < 0.9 * np.linalg.norm(TARGET)


def test_without_privacy_replies_are_weighed_by_their_examples():
    app = app_of(lambda w, _, context: TARGET * context.node_config["partition-id"], nodes=3)
    (run,) = run_study(app=app, strategy="non-private", rounds=1, cohort=3).metrics
    assert run["loss"] == pytest.approx(((2 * 1 + 3 * 2) / 6 - 1) * np.linalg.norm(TARGET), 1e-5)


def test_a_node_has_its_configs_and_a_state_that_lasts_for_one_run():
    seen = []

    def step(weights, message, context):
        memory = context.state.setdefault("memory", ConfigRecord({"rounds": 0}))
        memory["rounds"] += 1
        config = message.content["config"]
        seen.append((config["server-round"], memory["rounds"], context.node_config["partition-id"]))
        assert (context.node_config["num-partitions"], context.run_config) == (4, {"epochs": 2})
        assert config.pop("lr") == 0.5
        return weights

    app = app_of(step, nodes=4, run_config={"epochs": 2}, train_config=ConfigRecord({"lr": 0.5}))
    run_study(app=app, strategy=["non-private", "blt"], rounds=3, cohort=4, seeds=2)
    assert Counter(seen) == {(t, t, node): 4 for t in (1, 2, 3) for node in range(4)}


def test_the_seed_decides_the_first_arrays_and_the_apps_own_draws():
    app = descending(initial_arrays=lambda seed: model([seed, 0, 0]))
    first, again = (run_study(app=app, strategy="blt", seeds=2, **SMALL) for _ in range(2))
    assert list(first.metrics) == list(again.metrics)
    starts = [curves["loss"][0][1] for curves in first.metrics_by_round]
    assert starts == pytest.approx([np.linalg.norm(TARGET - [seed, 0, 0]) for seed in (0, 1)])


def test_an_app_that_seeds_the_generators_cannot_fix_flowers_cohorts():
    nodes = set()

    def step(weights, message, context):
        random.seed(0)
        nodes.add(context.node_id)
        return weights

    def evaluate(server_round, arrays):
        random.seed(0)
        return distance(server_round, arrays)

    run_study(app=app_of(step, evaluate_fn=evaluate), strategy="non-private", **SMALL)
    assert len(nodes) > 45


def test_a_client_of_the_older_api_trains_too():
    class Client(NumPyClient):
        def fit(self, parameters, config):
            return [parameters[0] + np.float32(0.1) * (TARGET - parameters[0]).astype("f4")], 5, {}

    app = App(ClientApp(lambda context: Client().to_client()), model([0, 0, 0]), distance, 60)
    runs = run_study(app=app, strategy=["non-private", "blt"], **SMALL)
    assert all(metrics["loss"] < 1.5 for metrics in runs.metrics)


@pytest.mark.parametrize("metric", ["loss", "closeness"])
def test_tuning_follows_the_metric_on_the_validation_function(metric):
    def start_is_best(server_round, arrays):
        moved = float(np.linalg.norm(arrays["w"].numpy()))
        return MetricRecord({"loss": moved, "closeness": -moved})

    settings = {"metric": metric, "strategy": "blt", "tune": 4, "clipping_norm": 0.1, **SMALL}
    honest = run_study(app=descending(validation_fn=start_is_best), **settings)
    peeking = run_study(app=descending(), **settings)
    assert honest.server_learning_rate[0] == 0.125
    assert peeking.server_learning_rate[0] >= 1
    said = ["saw the test scores" in " ".join(each.attrs["notes"]) for each in (honest, peeking)]
    assert said == [False, True]


def test_a_node_that_raises_is_a_missing_reply_and_is_reported():
    runs = run_study(app=counting(), strategy="blt", rounds=3, cohort=4)
    assert runs.client_errors[0] == {"count": 3, "first": "OSError: no data here"}
    assert any("3 calls of the ClientApp failed" in note for note in runs.attrs["notes"])


def test_a_model_that_diverges_is_a_failed_run():
    def step(weights, message, context):
        return weights + (np.inf if message.content["config"]["server-round"] == 6 else 1)

    blind = app_of(step, evaluate_fn=lambda *_: {"accuracy": 0.5})
    for app, cause in [(app_of(step), "'s loss is"), (blind, " holds NaN or infinity")]:
        (failure,) = run_study(app=app, strategy="non-private", **SMALL).failure
        assert failure["error"].startswith(f"The last model{cause}")


def test_without_privacy_an_app_is_averaged_plainly_whatever_step_the_private_rows_take():
    app = app_of(lambda w, *_: w + 0.5 * (TARGET - w))
    steps = {"server_learning_rate": 5, "server_momentum": 0.9}
    for given in ({}, steps):
        (run,) = run_study(app=app, strategy="non-private", **SMALL, **given).metrics
        assert run["loss"] == pytest.approx(0.5**6 * np.linalg.norm(TARGET), 1e-4)


@pytest.mark.parametrize(
    ("names", "chosen"),
    [
        (["eval_loss", "eval_acc"], "eval_acc"),
        (["top5-accuracy", "accuracy", "loss"], "accuracy"),
        (["test_logloss", "accepted"], "test_logloss"),
    ],
)
def test_the_default_metric_is_found_under_the_names_that_apps_use(names, chosen):
    assert Metric.among(names, None, None) == Metric(chosen, minimize="loss" in chosen)


def without_arrays():
    client_app = ClientApp()
    client_app.train()(lambda message, context: Message(RecordDict(), reply_to=message))
    return App(client_app, model([0, 0, 0]), distance, 60)


@pytest.mark.parametrize(
    ("make", "settings", "cause"),
    [
        (lambda: app_of(lambda w, m, c: c.run_config["lr"]), {}, "The first: KeyError: 'lr'"),
        (without_arrays, {}, "must hold one ArrayRecord"),
        (descending, {"metric": "f1"}, "metric must be one of loss, closeness"),
        (descending, {"population": 9}, "the app has 60 nodes"),
        (lambda: descending(evaluate_fn=lambda *_: {"a": 1, "b": 2}), {}, "which score.*: a, b"),
        (lambda: descending(evaluate_fn=lambda *_: None), {}, "no score for the last round"),
        (lambda: descending(evaluate_fn=lambda *_: 0.5), {}, "must return a MetricRecord"),
        (lambda: descending(evaluate_fn=lambda _: 0), {}, "evaluate_fn raised TypeError"),
        (lambda: descending(initial_arrays=[np.zeros(3)]), {}, "must be an ArrayRecord or"),
        (lambda: descending(nodes=0), {}, "nodes must be a whole number"),
        (lambda: f"{APPS}:not_an_app", {}, "returned a ClientApp"),
        (ClientApp, {}, "app must be an App"),
    ],
)
def test_an_app_that_cannot_work_is_refused_with_the_cause(make, settings, cause):
    with pytest.raises(ValueError, match=cause):
        run_study(app=make(), strategy="blt", **SMALL | settings)


def test_a_study_of_an_app_goes_on_from_its_saved_runs(tmp_path, cli):
    command = ["compare", "--app", f"{APPS}:descending", "--strategy", "blt", "--rounds", 3]
    command += ["--cohort", 20, "--dropout", 0.2, "--tune", 2, "--out", tmp_path, "--json"]
    first, again = cli(*command), cli(*command)
    assert ["training" in each.stderr for each in (first, again)] == [True, False]
    assert first.json == again.json == json.loads((tmp_path / "results.json").read_text())
    assert "the untrained model" in (tmp_path / "report.html").read_text()
    assert (tmp_path / "score_by_round.png").exists()


def test_a_saved_run_is_not_taken_for_that_of_a_changed_app(tmp_path, monkeypatch):
    def with_rate(rate, **others):
        return fingerprint(app_of(lambda w, *_: w + rate, **others))

    assert with_rate(1) == with_rate(1)
    changed = [with_rate(2), with_rate(1, run_config={"a": 1}), with_rate(1, nodes=9)]
    assert len({with_rate(1), *changed, with_rate(1, initial_arrays=model([1, 1, 1]))}) == 5

    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "my_task.py").write_text("def step(w, *_):\n    return w\n")
    app = app_of(importlib.import_module("my_task").step)
    before = fingerprint(app)
    (tmp_path / "my_task.py").write_text("def step(w, *_):\n    return 2 * w\n")
    assert fingerprint(app) != before


def test_a_script_may_change_around_its_functions_and_not_in_them(tmp_path):
    def fingerprint_of(script, file=tmp_path / "study.py"):
        main = ModuleType("__main__")
        if file:
            file.write_text(script)
            main.__file__ = str(file)
        with pytest.MonkeyPatch.context() as patch:
            patch.setitem(sys.modules, "__main__", main)
            exec(compile(script, file or "<stdin>", "exec"), vars(main))
            return fingerprint(app_of(main.step))

    script = "rate = 2\ndef step(w, *_):\n    return [x * rate for x in w]\n"
    first = fingerprint_of(script)
    assert fingerprint_of(f"seeds = 3\n{script}") == first
    assert fingerprint_of(script.replace("x * rate", "x + 2 * rate")) != first
    assert fingerprint_of(script.replace("2", "3")) != first
    assert fingerprint_of(script, None) != fingerprint_of(script, None), "No source, so no reuse."


def test_a_study_of_an_app_needs_no_tensorflow(tmp_path):
    code = f"""
import sys
sys.modules.update(tensorflow=None, keras=None, ray=None)
from fl_dpftrl.simulations import run_study
run_study(app="{APPS}:descending", strategy="blt", rounds=2, cohort=5, out={str(tmp_path)!r})
"""
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)
    assert (tmp_path / "report.html").exists()


def test_a_client_app_in_place_of_the_function_is_refused_by_name(tmp_path, monkeypatch, cli):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "my_client.py").write_text("from flwr.clientapp import *\napp = ClientApp()\n")
    finished = cli("compare", "--app", "my_client:app")
    assert finished.status == 2
    assert "is a ClientApp. Name a function" in finished.stderr


def test_a_missing_setting_points_to_the_apps_configs():
    app = app_of(lambda w, message, context: context.run_config["batch-size"])
    with pytest.raises(ValueError, match=r"'batch-size'. If that is a setting, .* run_config"):
        run_study(app=app, strategy="blt", **SMALL)
