import json
import math

import numpy as np
import pytest
from scipy import special

from benchmarks import questions as trials
from benchmarks.questions import SCORES_MU, scored, simulated
from fl_dpftrl.parts.contract import Units
from fl_dpftrl.questions.scores import Scores
from fl_dpftrl.questions.scoring import checked_metrics, checked_task, score, score_metrics

pytestmark = pytest.mark.filterwarnings("error:::fl_dpftrl")
RNG = np.random.default_rng(0)
ODDS = RNG.normal(-1, 1.5, 3000)
RISKS = special.expit(ODDS)
OUTCOMES = (RNG.random(3000) < RISKS).astype(int)
TASKS = ["binary", "classes", "regression"]


def one(task, observed, predicted, mu=SCORES_MU, seed=0, **options):
    return score(simulated(scored(observed, predicted), mu, seed), task, ["m"], **options)[0]


@pytest.mark.parametrize("task", TASKS)
def test_without_noise_the_scores_are_scikit_learns(task):
    data = trials.predictions("support2", task, 1500)
    found, exact = one(task, *data, math.inf), trials.exact_scores(task, *data)
    if task == "classes":  # Here a few probabilities are below the least that counts.
        exact["log_loss"] = -np.log(data[1][np.arange(1500), data[0]].clip(1e-4)).mean()
    assert {key: own.value for key, own in found.items()} == pytest.approx(exact, abs=2e-4)
    assert Scores.of_json(json.loads(json.dumps(found.as_json()))) == found


@pytest.mark.parametrize("task", TASKS)
def test_on_a_real_table_the_intervals_hold(task):
    name = "flchain" if task == "binary" else "support2"
    found = trials.scored_often(task, *trials.predictions(name, task, 1500), 60)
    assert min(trial.coverage for trial in found.values()) >= 0.88
    assert 0.93 <= np.mean([trial.coverage for trial in found.values()]) <= 0.99
    if task == "binary":
        assert found["", "auc"].error <= 0.02


@pytest.mark.parametrize(
    "risks",
    [0.3 + RISKS / 1e6, 0.25 + RISKS / 10, (RISKS > 0.4) * 0.9 + 0.05, 1 - RISKS],
    ids=["too close to split", "narrow", "two values", "reversed"],
)
def test_the_auc_of_odd_models_is_held(risks):
    assert trials.scored_often("binary", OUTCOMES, risks, 10)["", "auc"].coverage >= 0.8


def test_equal_risks_are_pointed_out():
    assert "Many risks are equal" in str(one("binary", OUTCOMES, np.full(3000, 0.3)))
    assert one("binary", OUTCOMES, RISKS).notes == ()


def test_calibrating_undoes_a_distortion_and_leaves_right_risks_alone():
    distorted = special.expit(ODDS / 2 + 1)
    assert np.abs(distorted - RISKS).mean() > 0.25
    for risks in (distorted, RISKS):
        assert np.abs(one("binary", OUTCOMES, risks).calibrate(risks) - RISKS).mean() < 0.025
    scores = one("binary", OUTCOMES, RISKS)
    assert scores.calibrate([0, 1]).tolist() == [0, 1]
    with pytest.raises(ValueError, match="probabilities"):
        scores.calibrate(ODDS)


def test_the_roc_curve_rises_and_encloses_about_the_auc():
    scores = one("binary", OUTCOMES, RISKS)
    assert (scores.roc[0], scores.roc[-1]) == ((0, 0), (1, 1))
    assert (np.diff(scores.roc, axis=0) >= 0).all()
    across, up = np.transpose(scores.roc)
    exact = trials.exact_scores("binary", OUTCOMES, RISKS)["auc"]
    assert np.trapezoid(up, across) == pytest.approx(exact, abs=0.025)


def test_it_says_which_models_it_cannot_tell_apart():
    units = scored(OUTCOMES, RISKS, RISKS, RISKS[::-1])
    good, twin, bad = score(simulated(units, SCORES_MU, 0), "binary", ["good", "twin", "bad"])
    assert "cannot tell this model from 'twin'" in str(good)
    assert "Against 'bad', this model is higher in 'auc'" in str(twin)
    assert "lower in 'auc'" in str(bad)
    assert "The noise leaves 'mean_risk' open" in str(bad)


def test_equal_models_are_seldom_called_different():
    units = scored(OUTCOMES, RISKS, RISKS)
    runs = [score(simulated(units, SCORES_MU, seed), "binary", ["a", "b"]) for seed in range(60)]
    assert sum("Against" in str(first) for first, _ in runs) <= 6


@pytest.mark.parametrize("mu", [0.01, SCORES_MU, math.inf])
@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("risk", [0.5, np.nan])
def test_next_to_nobody_gives_finite_numbers_and_says_so(task, risk, mu):
    for seed in range(4):
        found = one(task, [1] * 5, np.full((5, 2 if task == "classes" else 1), risk), mu, seed)
        json.dumps(found.as_json(), allow_nan=False)
        assert all(own.low <= own.value <= own.high for own in found.values())
        assert "Too few people" in str(found) or mu == math.inf


def test_log_odds_given_as_risks_are_pointed_out():
    assert "were left out. A row needs a probability" in str(one("binary", OUTCOMES, ODDS))


def test_classes_are_found_or_named():
    data = trials.predictions("support2", "classes", 1500)
    assert list(one("classes", *data).classes) == ["0", "1", "2", "3"]
    assert list(one("classes", *data, classes=list("abcd")).classes) == list("abcd")
    assert "past the 2 that are listed" in str(one("classes", *data, classes=2))


@pytest.mark.parametrize("scale", [1e-6, 1, 1e9])
def test_a_regression_finds_its_own_scale(scale):
    errors = np.random.default_rng(1).normal(0, 0.75, 3000)
    found = one("regression", scale * ODDS, scale * (ODDS + errors))
    assert found["rmse"].value == pytest.approx(0.75 * scale, rel=0.06)
    assert found["r2"].value == pytest.approx(0.75, abs=0.05)


def test_with_bounds_an_error_counts_as_at_most_their_width():
    found = one("regression", [1, 2, 3, 4], [1, 2, 3, 1e9], math.inf, bounds=(0, 10))
    assert (found["mae"].value, found["rmse"].value) == pytest.approx((2.5, 5))
    assert "An error counts as at most 10," in str(found)


def test_a_metric_is_the_mean_of_the_nodes_that_gave_it():
    reports = [{"acc": 0.5}, {"acc": 7}, {"acc": np.nan}, {"acc": [1]}, {}]
    inquiry = simulated(Units(np.ones(5), metrics=reports), math.inf, 0)
    found = score_metrics(inquiry, {"acc": (0, 1), "los": (0, 5)})
    assert (found["acc"].value, found.nodes["acc"].value) == pytest.approx((0.75, 2))
    assert found.people.value == pytest.approx(5)
    assert "Most nodes gave no number for 'acc' and 'los'" in str(found)
    assert Scores.of_json(found.as_json()) == found


def test_the_intervals_of_metrics_hold():
    assert all(0.92 <= own.coverage <= 0.99 for own in trials.nodes_scored_often(300).values())


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"task": "auc"}, "task must be one of binary, classes, regression"),
        ({"classes": 3}, "classes is for"),
        ({"bounds": (0, 1)}, "bounds is for"),
        ({"task": "classes", "classes": 1}, "classes must be"),
        ({"task": "regression", "bounds": (1, 0)}, "high end"),
        ({"names": []}, "must number 1 to 100"),
        ({"names": ["a", "a"]}, "different strings"),
    ],
)
def test_bad_arguments_are_refused(arguments, words):
    with pytest.raises(ValueError, match=words):
        checked_task(**{"task": "binary", "names": ["a"]} | arguments)


@pytest.mark.parametrize("ranges", [["acc"], {}, {"acc": 1}, {1: (0, 1)}])
def test_bad_metrics_are_refused(ranges):
    with pytest.raises(ValueError, match="metrics"):
        checked_metrics(ranges)
