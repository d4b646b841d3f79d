"""What the plan command promises is what a simulation gives."""

import math

import numpy as np
import pytest
from scipy import special

from benchmarks import questions as trials
from fl_dpftrl.questions import forecast
from fl_dpftrl.questions.describing import describe


def close(forecasted):
    return pytest.approx(forecasted, rel=0.3)


@pytest.mark.parametrize("mu", [0.1, 2.0])
def test_the_errors_of_statistics(mu):
    values = np.random.default_rng(0).normal(50, 10, (10, 6000))
    values[:, :300] = np.nan
    table = {str(place): own for place, own in enumerate(values)}
    units, columns = trials.units_of(table), dict.fromkeys(table, (0, 200))
    runs = [describe(trials.simulated(units, mu, seed), columns) for seed in range(15)]

    def error(key, exact):
        found = np.array([[run[name][key].value for name in table] for run in runs])
        return np.sqrt(np.mean((found - exact) ** 2))

    assert {
        "mean": error("mean", np.nanmean(values, axis=1)) / 10,
        "std": error("std", np.nanstd(values, axis=1)) / 10,
        "share": error("missing", 0.05),
    } == close(forecast.statistics_errors(mu, 6000))


@pytest.mark.parametrize(("people", "mu"), [(1500, 0.25), (4000, 1.0)])
def test_the_errors_of_scores(people, mu):
    rng = np.random.default_rng(0)
    risks = special.expit(rng.normal(-1.4, 1.3, people))
    found = trials.scored_often("binary", (rng.random(people) < risks).astype(int), risks, 50, mu)
    errors = {key: found["", key].error for key in ("auc", "accuracy")}
    assert errors == close(forecast.score_errors(mu, people))


def test_the_error_of_a_metric():
    error = trials.nodes_scored_often(200)["", "metric"].error
    assert error == close(forecast.metric_error(trials.SCORES_MU, 270))


def test_the_lines_cover_only_what_has_a_budget_and_warn_of_too_few():
    def lines(**changes):
        usual = {"statistics_mu": 0.1, "scores_mu": 0.25, "population": 7500, "holdout": 0.2}
        return forecast.forecast(**usual | {"unit": "record"} | changes)

    assert "1,500 people are held out; one model's AUC" in lines()["Scores"]
    assert "% of its range" in lines(unit="node")["Scores"]
    assert lines(statistics_mu=0, holdout=0) == {}
    assert all("too few" in line for line in lines(population=300).values())
    assert "no noise" in lines(statistics_mu=math.inf)["Statistics"]
