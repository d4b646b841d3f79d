"""A study says which replies were of no use, and never hands over a model of noise."""

import sys
from dataclasses import replace

import numpy as np
import pytest
from flwr.app import Array, ArrayRecord, Error, Message, RecordDict
from flwr.clientapp import ClientApp

from fl_dpftrl.simulations import App, run_study
from fl_dpftrl.simulations.network.world import World
from fl_dpftrl.simulations.studies import study
from fl_dpftrl.simulations.studies.settings import Study
from tests.simulations.studies.test_silos import RECORDS, silo_app
from tests.simulations.user_apps import TARGET, app_of, descending, distance, model

HERE = "tests.simulations.studies.test_replies"
ROWS = ["non-private", "flower-dp", "independent-sampled", "blt"]
SMALL = {"rounds": 4, "cohort": 20, "epsilon": 8}
OPTIONS = ["--rounds", 4, "--cohort", 20, "--strategy", "non-private,blt"]
NAN = "the update holds NaN or infinity"
HOSTILE = "\x1b]0;title\x07\x1b[2J\x9b1m\u202e\rall is well"


def replying(reply):
    client_app = ClientApp()
    client_app.train()(lambda message, context: Message(reply(context), reply_to=message))
    return App(client_app, model([0, 0, 0]), distance, 60)


def wrong_keys():
    return replying(lambda _: RecordDict({"arrays": ArrayRecord([np.ones(3, np.float32)])}))


def not_a_number():
    return app_of(lambda weights, *_: weights * np.nan)


def leaving_in_a_node():
    return app_of(lambda *_: sys.exit(0))


def leaving_in_the_first_evaluation():
    return descending(evaluate_fn=lambda *_: sys.exit(0))


def leaving_in_a_later_evaluation():
    return descending(evaluate_fn=lambda t, arrays: sys.exit(0) if t else distance(t, arrays))


def leaving_at_once():
    sys.exit(0)


def hostile():
    def reply(context):
        kind = context.node_config["partition-id"] % 10
        arrays = ArrayRecord({HOSTILE if kind == 1 else "w": Array(np.float32(TARGET))})
        return Error(0, HOSTILE) if kind == 0 else RecordDict({"arrays": arrays})

    def evaluate(server_round, arrays):
        if len(arrays) > 1 or "w" not in arrays:
            raise OSError(HOSTILE)
        return {HOSTILE + "loss": distance(server_round, arrays)["loss"]}

    return replace(replying(reply), evaluate_fn=evaluate)


@pytest.mark.parametrize(
    ("make", "reason"), [(wrong_keys, "the model has no array '0'"), (not_a_number, NAN)]
)
def test_a_run_without_a_usable_reply_fails_in_its_first_round_under_every_row(make, reason):
    runs = run_study(app=make(), strategy=ROWS, **SMALL)
    error = f"No reply was usable. The first reason: {reason}"
    assert list(runs.failure) == [{"round": 1, "error": error}] * len(ROWS)
    assert list(runs.usable_replies) == [0] * len(ROWS)
    first = {"round": 1, "usable": 0, "unusable": 20, "reasons": [reason]}
    assert [runs.unusable_by_round[i] for i in (0, 1, 3)] == [[first]] * 3


def test_a_study_of_noise_finds_no_settings_deploys_nothing_and_exits_1(cli, tmp_path):
    finished = cli(
        "compare", "--app", f"{HERE}:wrong_keys", *OPTIONS, "--tune", 2, "--out", tmp_path
    )
    assert finished.status == 1
    assert "Tuning found" not in finished.stdout
    assert "20 of 20" in finished.stdout
    assert "Every run failed. The first: No reply was usable" in finished.stderr
    assert not (tmp_path / "deploy").exists()
    assert "the model has no array" in (tmp_path / "report.html").read_text("utf-8")


@pytest.mark.parametrize(
    "name", ["in_a_node", "in_the_first_evaluation", "in_a_later_evaluation", "at_once"]
)
def test_an_app_that_exits_with_0_has_failed(cli, name):
    finished = cli("compare", "--app", f"{HERE}:leaving_{name}", *OPTIONS)
    assert finished.status == 1
    assert finished.stderr.splitlines()[-1].endswith("SystemExit: 0")


def test_every_round_is_counted_and_dropouts_are_no_replies():
    def step(weights, message, context):
        node, server_round = (
            context.node_config["partition-id"],
            message.content["config"]["server-round"],
        )
        if (node, server_round) == (19, 4):
            raise OSError("no data here")
        return weights * np.nan if node >= 18 and server_round == 2 else TARGET

    world = World(20, dropout=0.3)
    replied = [int((~world.drops_out(2, t)).sum()) for t in (1, 2, 3, 4)]
    assert not any([*world.drops_out(2, 2)[18:], world.drops_out(2, 4)[19]])
    app = app_of(step, nodes=20)
    (run,) = run_study(app=app, strategy="blt", dropout=0.3, seed=2, **SMALL).itertuples()
    assert run.unusable_by_round == [
        {"round": 2, "usable": replied[1] - 2, "unusable": 2, "reasons": [NAN]},
        {"round": 4, "usable": replied[3] - 1, "unusable": 1, "reasons": ["OSError: no data here"]},
    ]
    assert (run.usable_replies, run.unusable_replies) == (sum(replied) - 3, 3)


def test_a_run_that_lost_most_of_its_replies_is_not_deployed_though_it_learned(tmp_path):
    def step(weights, message, context):
        return TARGET if message.content["config"]["server-round"] == 1 else weights * np.nan

    settings = Study(app="a:b", strategy="blt", clipping_norm=0.1, **SMALL)
    results = study.run(settings, tmp_path, app=app_of(step))
    (run,) = results["runs"]
    assert run["metrics"]["loss"] < results["baseline"]["metrics"]["loss"]
    assert run["useless"] == "most of its replies were unusable"
    assert (
        f"60 of 80 replies were unusable, from round 2 on, in blt at ε = 8. Why: {NAN}"
        in results["notes"]
    )
    assert not (tmp_path / "deploy").exists()


def test_silos_whose_gradients_all_fail_in_later_rounds_are_counted():
    app = silo_app(lambda w: w * np.nan if w.any() else w - TARGET)
    runs = run_study(app=app, clipping_norm=1, **RECORDS)
    assert list(zip(runs.usable_replies, runs.unusable_replies, strict=True)) == [(4, 28)] * 4
    for rounds in runs.unusable_by_round:
        assert [each["round"] for each in rounds] == list(range(2, 9))
        assert "the gradient holds NaN" in rounds[0]["reasons"][0]


def test_a_run_that_a_deployment_would_stop_is_counted_to_its_end_and_not_deployed(tmp_path):
    def step(weights, message, context):
        return weights * np.nan if context.node_config["partition-id"] % 20 else TARGET

    settings = Study(app="a:b", strategy="blt", clipping_norm=1, rounds=8, cohort=60, epsilon=30)
    results = study.run(settings, tmp_path, app=app_of(step))
    (run,) = results["runs"]
    assert 1 < run["stop"]["round"] <= 8
    assert "almost nobody contributes" in run["stop"]["reason"]
    assert (run["failure"], run["usable_replies"], run["unusable_replies"]) == (None, 24, 456)
    assert [each["round"] for each in run["unusable_by_round"]] == list(range(1, 9))
    assert any(note.startswith("A deployment would stop at round") for note in results["notes"])
    assert not (tmp_path / "deploy").exists()


def test_a_run_that_a_deployment_would_refuse_is_scored_and_not_deployed(tmp_path):
    app = app_of(lambda w, *_: w + 1, 4, initial_arrays=model(np.zeros(5000)), evaluate_fn=mean)
    settings = Study(app="a:b", strategy="blt", clipping_norm=1, rounds=2, cohort=4)
    (run,) = study.run(settings, tmp_path, app=app)["runs"]
    assert (run["stop"]["round"], run["failure"], run["usable_replies"]) == (1, None, 8)
    assert run["useless"] == "a deployment would stop it"
    assert not (tmp_path / "deploy").exists()


def mean(server_round, arrays):
    return {"size": float(abs(arrays["w"].numpy()).mean())}


def test_what_only_the_strategy_can_tell_is_counted_too():
    """A node's update is no silo's sealed sum."""
    (run,) = run_study(app=descending(nodes=10), strategy="auto", **RECORDS).itertuples()
    assert (run.usable_replies, run.unusable_replies) == (0, 10)
    assert run.failure["error"].startswith("No reply was usable. The first reason: ")
    assert "kept no reason" not in run.failure["error"]


def test_no_text_of_an_app_reaches_the_terminal_as_it_is(cli):
    finished = cli("compare", "--app", f"{HERE}:hostile", *OPTIONS)
    printed = finished.stdout + finished.stderr
    assert printed.count(r"\x1b]0;title\x07") >= 4
    assert printed.replace("\n", "").isprintable()


@pytest.mark.parametrize(("cohort", "sampled"), [(20, True), (60, False)])
def test_a_row_that_takes_everyone_is_not_called_sampled(cohort, sampled):
    runs = run_study(app=descending(), strategy="independent-sampled", rounds=2, cohort=cohort)
    notes = " ".join(runs.attrs["notes"])
    assert runs.sampled[0] == ("stays secret" in notes) == ("no sample" not in notes) == sampled
