import math

import numpy as np
import pytest

from fl_dpftrl.simulations import run_study
from fl_dpftrl.simulations.learners.contract import Metric
from fl_dpftrl.simulations.network.world import World
from fl_dpftrl.simulations.studies.contenders import make_contenders
from fl_dpftrl.simulations.studies.hyperparameters import first_guess
from fl_dpftrl.simulations.studies.settings import Study
from fl_dpftrl.simulations.studies.tuning import directions, search, tune


def tried(strategy, score, budget, fixed=()):
    points = []
    start = first_guess(Study(), strategy)
    ways = directions(start, fixed, one_step=False)
    return search(
        start, ways, lambda p: points.append(p) or (min(0, score(p)), score(p)), budget
    ), points


@pytest.mark.parametrize("strategy", ["non-private", "flower-dp", "blt"])
@pytest.mark.parametrize("budget", [1, 7, 12])
def test_every_strategy_gets_the_same_number_of_different_runs(strategy, budget):
    _, points = tried(strategy, lambda point: 0.5, budget)
    assert len(points) == len(set(points)) == budget


def test_the_search_finds_a_distant_optimum():
    def score(point):
        step = point.clipping_norm * point.server_learning_rate
        return -(math.log(step / 0.0125) ** 2) - math.log(point.clipping_norm / 0.8) ** 2

    best, points = tried("blt", score, 14)
    assert best == max(points, key=score)
    assert best.clipping_norm == pytest.approx(0.8)
    assert best.server_learning_rate == pytest.approx(0.0125 / 0.8, rel=0.01)


def test_what_the_user_chose_is_never_moved():
    _, points = tried("blt", lambda point: point.learning_rate, 20, ["clipping_norm"])
    assert {point.clipping_norm for point in points} == {0.1}
    assert len({point.learning_rate for point in points}) > 1


def test_a_search_that_starts_among_failures_takes_smaller_steps():
    best, _ = tried("blt", lambda p: -math.inf if p.server_learning_rate > 0.1 else -3.0, 5)
    assert best.server_learning_rate == 0.0625


def test_with_nothing_free_there_is_one_run():
    assert len(tried("flower-dp", lambda _: 0.5, 9, ["clipping_norm", "learning_rate"])[1]) == 1


def tuned_from_its_own_choice(metrics, budget):
    """The run that chooses for itself takes a norm of 0.1, where a typical update has 4."""
    (row,) = make_contenders(Study(strategy="independent"), World(2000))
    own = {"clipping_norm": 0.1, "server_learning_rate": 8.0, "server_momentum": 0.85}
    trials = []

    def trial(contender, settings, seed):
        trials.append(settings)
        norm = settings.clipping_norm or own["clipping_norm"]
        return {"metrics": metrics(norm), "hyperparameters": own, "update_norm": 4.0}

    (chosen,) = tune([row], trial, Metric("auc"), budget, False).values()
    assert trials[0].clipping_norm is None
    assert len(set(trials)) == len(trials) == budget
    return chosen


@pytest.mark.parametrize("budget", [1, 6])
def test_a_runs_own_choice_stands_unless_given_settings_do_better(budget):
    assert tuned_from_its_own_choice(lambda _: {"auc": 0.8}, budget).clipping_norm is None


def test_right_risks_come_before_the_metric_and_a_large_norm_is_tried_at_once():
    def metrics(norm):
        return {
            "auc": 0.8 - norm / 1000,
            "mean_risk": 0.01 + 0.05 * (norm > 8),
            "observed_risk": 0.06,
        }

    chosen = tuned_from_its_own_choice(metrics, 2)
    assert chosen.clipping_norm == pytest.approx(12)
    assert chosen.clipping_norm * chosen.server_learning_rate == pytest.approx(0.8, rel=0.01)


def test_a_rare_outcome_gets_right_risks_with_and_without_tuning_and_wrong_ones_are_named(tmp_path):
    random = np.random.default_rng(0)
    x = random.normal(size=(7500, 8)).astype(np.float32)
    label = random.random(7500) < 1 / (1 + np.exp(3.3 - 0.4 * x.sum(axis=1)))
    np.savez(tmp_path / "rare.npz", x=x, label=label.astype(int))
    settings = {"data": str(tmp_path / "rare.npz"), "unit": "record", "silos": 1, "metric": "auc"}
    settings |= {"strategy": "independent", "rounds": 40, "cohort": 1500, "epsilon": 2}

    for more, right in [({}, True), ({"tune": 4}, True), ({"clipping_norm": 1}, False)]:
        runs = run_study(**settings, **more)
        (found,) = runs.metrics
        assert (abs(found["mean_risk"] / found["observed_risk"] - 1) < 0.15) == right, more
        assert ("mean risk is far" in " ".join(runs.attrs["notes"])) != right
