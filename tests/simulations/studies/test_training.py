import math
import random

import numpy as np
import pytest

from fl_dpftrl import make_plan
from fl_dpftrl.simulations.learners.built_in.weights import weights_of
from fl_dpftrl.simulations.network.world import World
from fl_dpftrl.simulations.studies.contenders import NAMED, PLANNED, make_contenders
from fl_dpftrl.simulations.studies.hyperparameters import Hyperparameters
from fl_dpftrl.simulations.studies.settings import Study
from fl_dpftrl.simulations.studies.training import Trainer, world_of
from tests.simulations.small import blobs, learner_for

LEARNER = learner_for(blobs([1, 2, 3] * 20))


def run(name, *, seed=0, settings=None, cohorts=None, **options):
    study = Study(**{"strategy": name, "rounds": 9, "cohort": 20, "epsilon": 8.0} | options)
    (row,) = make_contenders(study, world_of(study, LEARNER))

    def train(request, nodes):
        if cohorts is not None:
            cohorts.append([node.partition for node in nodes])
        return LEARNER.train(request, nodes)

    return Trainer(study, LEARNER, train).run(row, settings or row.start, seed)


@pytest.mark.parametrize("name", [*NAMED["node"], *PLANNED])
def test_every_row_learns_within_its_budget(name):
    record = run(name).record
    assert record["failure"] is None
    assert record["accuracy"] > 0.8
    assert [t for t, _ in record["accuracy_by_round"]] == list(range(10))
    if name == "non-private":
        assert record["epsilon"] is None
    else:
        assert 7.98 < record["epsilon"] <= 8
        spent = [epsilon for _, epsilon in record["epsilon_by_round"]]
        assert spent == sorted(spent)
        assert (spent[0], spent[-1]) == (0, record["epsilon"])


@pytest.mark.parametrize("name", ["non-private", "flower-dp", "independent-sampled", "blt"])
def test_the_seed_alone_decides_a_run(name):
    first = weights_of(run(name).arrays)
    random.seed(5)
    state = random.getstate()
    np.testing.assert_array_equal(weights_of(run(name).arrays), first)
    assert random.getstate() == state
    assert not np.array_equal(weights_of(run(name, seed=1).arrays), first)


def test_flower_is_charged_what_its_own_accountant_says():
    # Flower's accountant gives ε = 96.1 for 100 rounds at multiplier 1.
    (row,) = make_contenders(Study(strategy="flower-dp", epsilon=96.1), World(2000))
    assert row.prepare(row.start).noise_multiplier == pytest.approx(1, abs=1e-3)

    record = run("flower-dp").record
    assert "ε = 8 at δ = 1e-05 for the 9 rounds" in record["statement"]


def test_the_recorded_plan_is_the_one_that_ran():
    record = run("blt").record
    plan = make_plan(**record["plan"])
    assert plan.arguments["momentum"] == record["hyperparameters"]["server_momentum"] == 0.9
    assert (plan.min_separation, plan.noise_multiplier) == (3, record["noise_multiplier"])


def test_a_row_with_an_adaptive_norm_is_not_planned_for_momentum():
    (row,) = make_contenders(Study(strategy="blt", adaptive_clipping=0.01), World(2000))
    assert row.start.server_momentum == 0.8
    assert not row.prepare(row.start).plan.arguments["momentum"]


def test_a_sampled_row_is_a_plan_whose_cohort_varies_around_its_size_when_nodes_are_offline():
    cohorts = []
    record = run("independent-sampled", rounds=40, online_share=0.5, cohorts=cohorts).record
    assert make_plan(**record["plan"]).statement()["sampling_probability"] == pytest.approx(2 / 3)
    sizes = [len(cohort) for cohort in cohorts]
    assert min(sizes) < 20 < max(sizes)
    assert np.mean(sizes) == pytest.approx(20, abs=1.5)


def test_flower_loses_each_round_with_a_dropout_and_we_lose_none():
    cohorts = []
    flower = run("flower-dp", dropout=0.05, cohorts=cohorts).record
    assert 0 < flower["rounds_lost"] == sum(len(cohort) < 20 for cohort in cohorts) < 9
    assert flower["epsilon"] < 7.9
    assert run("blt", dropout=0.05).record["rounds_lost"] == 0


@pytest.mark.parametrize("name", ["non-private", "flower-dp", "independent-sampled", "blt"])
def test_only_nodes_that_are_online_and_do_not_drop_out_train(name):
    cohorts = []
    options = {"online_share": 0.7, "day_length": 5, "dropout": 0.1}
    assert run(name, cohorts=cohorts, **options).record["failure"] is None
    world = World(60, **options)
    assert len(cohorts) == 9
    for t, cohort in enumerate(cohorts, 1):
        assert set(cohort) <= set(world.online(0, t))
        assert not world.drops_out(0, t)[cohort].any()


def test_a_crash_in_flower_is_recorded_with_its_round():
    # After one round of noise, this rate no longer changes a float32 weight: the update is zero.
    record = run("flower-dp", settings=Hyperparameters(1e-15, 0.1, None, None)).record
    assert record["failure"] == {"round": 2, "error": "ZeroDivisionError: float division by zero"}
    assert record["accuracy"] is None


def test_adaptive_clipping_recovers_from_a_small_norm():
    small = Hyperparameters(0.1, 0.001, 1.0, 0.0)
    fixed, adaptive = (
        np.linalg.norm(
            weights_of(run("blt", settings=small, rounds=40, adaptive_clipping=start).arrays)
        )
        for start in (None, 0.001)
    )
    assert math.isfinite(adaptive)
    assert adaptive > 5 * fixed
