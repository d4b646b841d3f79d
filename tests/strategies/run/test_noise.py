"""The noise in the released models is the noise that ε assumes, and is secret."""

import logging
import random
import sys

import numpy as np
import pytest
from dp_accounting import get_epsilon_gaussian

from fl_dpftrl import Plan, make_plan
from fl_dpftrl.mechanisms import MECHANISMS
from fl_dpftrl.silos import answer
from fl_dpftrl.strategies import SiloDPFTRL
from tests.strategies.covariance import implied_mu, planned_mu
from tests.strategies.federation import (
    Nodes,
    configure,
    models_of,
    plan_of,
    record,
    reply,
    strategy_of,
    train,
    values,
    zeros,
)

SIZE = 100_000


def noise_of(plan, answer=reply, dtype=np.float32, **options):
    """Each round's noise in clipping norms, from nodes that send zero updates."""
    strategy = strategy_of(plan, clipping_norm=0.5, seed=1, **options)
    models = models_of(strategy, Nodes(12, answer), zeros(SIZE, dtype))
    return np.diff(models, axis=0) * 2 / 0.5


@pytest.mark.parametrize("mechanism", MECHANISMS)
def test_the_noise_across_rounds_implies_the_plans_mu(mechanism):
    cyclic = {"participation": "cyclic"} if mechanism == "dense" else {}
    plan = plan_of(8, 3, mechanism, **cyclic)
    ratio = implied_mu(noise_of(plan), plan) / planned_mu(plan)
    # A tree releases less than its sensitivity pays for, and a bound may be above the truth.
    exact = mechanism in ("independent", "blt", "prefix", "banded", "dense")
    assert (0.985 if exact else 0.6) < ratio < 1.015


def test_the_noise_of_a_large_model_on_the_compiled_path_implies_the_plans_mu(monkeypatch):
    for name in ("clipping._LARGE_MODEL", "clipping._COMPILE_FROM", "noise._COMPILE_FROM"):
        monkeypatch.setattr(f"fl_dpftrl.aggregation.{name}", 0)
    plan = plan_of(8, 3)
    assert implied_mu(noise_of(plan), plan) == pytest.approx(planned_mu(plan), rel=0.015)


def test_noise_that_cannot_be_compiled_fails_before_anything_is_sent(monkeypatch):
    monkeypatch.setattr("fl_dpftrl.aggregation.noise._COMPILE_FROM", 0)
    monkeypatch.setitem(sys.modules, "fl_dpftrl.aggregation.kernels.numba_noise", None)
    grid = Nodes(4)
    with pytest.raises(ImportError):
        train(strategy_of(), grid, zeros(4, np.float32))
    assert not grid.sent


def test_the_updates_get_more_noise_when_metrics_take_a_share_of_the_budget():
    plan, metrics = plan_of(), {"private_metrics": {"loss": (0, 1)}, "private_metrics_share": 0.36}
    step = plan.noise_multiplier * plan.factorization.fresh_noise / 181  # The coarsest grid.
    np.testing.assert_allclose(noise_of(plan, **metrics) * 0.8, noise_of(plan), atol=step)


def test_epsilon_so_far_covers_the_noise_of_the_rounds_so_far():
    plan = plan_of(8, 3)
    noise, strategy, grid = noise_of(plan), strategy_of(plan), Nodes(12)
    assert strategy.privacy_spent().epsilon == 0
    for done in range(1, 9):
        train(strategy, grid, num_rounds=done)
        mu = implied_mu(noise[:done], plan_of(done, 3, "independent"))
        spent = strategy.privacy_spent()
        assert spent.epsilon == pytest.approx(get_epsilon_gaussian(1 / mu, 1e-5), rel=0.02)
        assert (spent.delta, spent.num_releases) == (1e-5, done)
    assert spent.epsilon == plan.epsilon <= 2


def test_the_noise_and_the_divisor_are_the_same_when_nobody_answers():
    plan = plan_of()
    np.testing.assert_array_equal(noise_of(plan, lambda message: None), noise_of(plan))


def test_noise_goes_in_before_the_optimiser():
    plan = plan_of()
    steps = noise_of(plan, dtype=np.float64, server_momentum=0.9, server_learning_rate=3.0) / 3
    before_momentum = steps - 0.9 * np.vstack([np.zeros(SIZE), steps[:-1]])
    assert implied_mu(before_momentum, plan) == pytest.approx(planned_mu(plan), rel=0.015)


def test_every_float_coordinate_gets_noise_of_its_own():
    model = record(a=np.zeros((40, 5)), b=np.zeros(200), scalar=0.0, c=np.zeros(3, np.float32))
    released = models_of(strategy_of(seed=0), Nodes(4), model)[1:]
    assert released.any(axis=0).all()
    assert len(np.unique(released, axis=1).T) == 404


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("unit", ["node", "record"])
def test_a_model_can_take_the_same_values_with_and_without_a_unit(dtype, unit):
    """So that no last digit shows who was there. The unit moves each weight by a hair."""
    update = np.linspace(0, 1e-3, SIZE, dtype=dtype)

    def released(update):
        model, options = zeros(SIZE, dtype), {"server_learning_rate": 0.3, "safeguards": False}
        if unit == "node":
            strategy, grid = strategy_of(**options), Nodes(4, lambda m: reply(m, update))
        else:
            sizes = {"unit": unit, "population": 1, "cohort": 1}
            plan = make_plan(rounds=2, epsilon=1, delta=1e-5, **sizes)
            strategy = SiloDPFTRL(plan, clipping_norm=1, min_available_nodes=1, **options)
            grid = Nodes(1, lambda m: answer(m, ids=["p"], gradients=lambda *_: {"w": [update]}))
        weights = models_of(strategy, grid, model, num_rounds=1)[-1]
        return weights, set(weights[abs(weights) < weights.std()])

    (without, middle_without), (with_it, middle_with) = released(0 * update), released(update)
    assert middle_with <= set(without)
    assert middle_without <= set(with_it)


def test_the_noise_that_is_added_pays_for_rounding(monkeypatch):
    plan = plan_of()
    usual = noise_of(plan, private_metrics={"loss": (0, 1)})
    monkeypatch.setattr(Plan, "_multiplier_for", lambda p, n: p.noise_multiplier * (n - SIZE + 1))
    doubled = noise_of(plan, private_metrics={"loss": (0, 1)})
    assert doubled.std() / usual.std() == pytest.approx(2 / (1 + 2.0**-14), rel=1e-5)


def test_private_metrics_lie_on_a_grid_too():
    def released(loss):
        options = {"private_metrics": {"loss": (-1, 1)}, "private_metrics_share": 0.25}
        strategy = strategy_of(plan_of(20, 1, "independent", noise_multiplier=1), **options)
        result = train(strategy, Nodes(2, lambda message: reply(message, loss=loss)))
        return np.array([metrics["loss"] for metrics in result.train_metrics_clientapp.values()])

    for steps in (256 * released(0.0), 256 * released(0.123456)):
        assert steps == pytest.approx(steps.round(), abs=1e-9)


def test_noise_below_the_resolution_of_float16_builds_up_on_the_server():
    # Each round's noise is a fifth of float16's spacing at 1.5, so rounding would erase most.
    spacing, rounds = 2.0**-10, 100
    plan = plan_of(rounds, 1, "independent", noise_multiplier=1.0)
    strategy = strategy_of(plan, clipping_norm=0.4 * spacing, seed=0)
    final = train(strategy, Nodes(2), record(w=np.full(4000, 1.5, np.float16))).arrays["w"].numpy()
    assert final.dtype == np.float16
    assert final.astype(float).std() == pytest.approx(0.2 * spacing * rounds**0.5, rel=0.05)


def test_global_seeds_do_not_repeat_the_noise_or_the_cohort():
    def run():
        np.random.seed(0)  # noqa: NPY002
        random.seed(0)
        grid = Nodes(1000)
        return models_of(strategy_of(num_sampled_clients=10), grid), grid.sent

    (first, first_cohorts), (second, second_cohorts) = run(), run()
    assert (first[1:] != second[1:]).mean() > 0.8
    assert first_cohorts != second_cohorts


def test_a_seed_repeats_the_run_and_the_statement_says_what_that_costs():
    first, again, other = (models_of(strategy_of(seed=s), Nodes(9)) for s in (5, 5, 6))
    np.testing.assert_array_equal(first, again)
    assert (first[1:] != other[1:]).all()
    warning = "Whoever knows the seed can remove the noise"
    assert warning in str(strategy_of(seed=5).statement())
    assert warning not in str(strategy_of().statement())


def test_no_secret_reaches_a_log_a_repr_a_message_or_the_statement(caplog):
    caplog.set_level(logging.DEBUG, "flwr")
    seed, grid = 987654321, Nodes(6)
    strategy = strategy_of(plan_of(mechanism="banded-inverse"), seed=seed)
    result = train(strategy, grid, num_rounds=3)
    state = strategy._run.order._state
    keys = [state.cohort_key, *state.noise["updates"].keys]
    assert len(keys) > 1
    messages = configure(strategy, grid)
    shown = [strategy, vars(strategy), state, state.noise, result, messages, strategy.statement()]
    text = caplog.text + repr(shown)
    for secret in [str(seed), *map(bytes.hex, keys), *map(repr, keys)]:
        assert secret not in text
    assert set(messages[0].content["config"]) == {"server-round", "clipping_norm"}
    np.testing.assert_equal(values(messages[0].content["arrays"]), values(result.arrays))
