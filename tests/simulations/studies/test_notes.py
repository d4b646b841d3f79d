import pytest

from fl_dpftrl.simulations.learners.contract import Metric
from fl_dpftrl.simulations.studies.formats import upgraded_run
from fl_dpftrl.simulations.studies.notes import notes_on
from fl_dpftrl.simulations.studies.settings import Study
from tests.simulations.report.made_up import run, scored


def notes(runs, metric="accuracy", constant=0.1, app=None):
    baseline = ("a constant prediction", {metric: constant})
    metric = Metric(metric, minimize=metric == "rmse")
    return " ".join(
        notes_on(Study(app=app), metric, baseline, [upgraded_run(each) for each in runs])
    )


@pytest.mark.parametrize(
    ("flower", "independent", "changes", "said"),
    [
        (0.35, 0.75, {}, True),
        (0.85, 0.85, {}, False),  # There is no gap.
        (0.35, 0.45, {}, False),  # Correlation explains more of it.
        (0.35, 0.75, {"noise_multiplier": 1.6}, False),  # Every node is in every round.
        (0.35, 0.75, {"rounds_lost": 60}, False),
    ],
)
def test_accounting_is_blamed_only_for_a_gap_that_it_explains(flower, independent, changes, said):
    theirs = run("flower-dp", accuracy=flower, noise_multiplier=21.0) | changes
    runs = [theirs, run("independent", accuracy=independent), run("blt", accuracy=0.85)]
    assert ("comes from accounting" in notes(runs)) == said


def test_rows_that_do_no_better_than_a_constant_are_named():
    runs = [run("non-private", None, accuracy=0.9), run("blt", accuracy=0.861)]
    assert "prediction, by accuracy: blt at ε = 2." in notes(runs, constant=0.861)
    assert "No better" not in notes(runs, constant=0.86)
    errors = [scored("tree", 12.0), scored("blt", 8.0)]
    assert "by rmse: tree at ε = 2." in notes(errors, "rmse", 10.0)


def test_a_private_row_that_beats_the_apps_own_training_is_explained():
    def said(accuracy):
        runs = [run("non-private", None, accuracy=accuracy), run("blt", accuracy=0.8)]
        return "Ahead of non-private: blt at ε = 2. That does not" in notes(runs, app="a:b")

    assert (said(0.7), said(0.9)) == (True, False)


def test_a_seed_that_collapses_is_named_though_the_mean_is_good():
    runs = [run("blt", accuracy=0.9), run("blt", accuracy=0.1, seed=1), run("tree", accuracy=0.5)]
    assert "which the mean hides: blt at ε = 2. Try" in notes(runs)
    assert "the mean hides" not in notes(runs, constant=0.09)
    assert "the mean hides" not in notes(runs, constant=0.9)
