"""Adaptive clipping and private metrics work, and stay inside the plan's ε."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fl_dpftrl import make_plan
from fl_dpftrl.strategies import AdaptiveClipping
from tests.strategies.covariance import implied_mu, planned_mu
from tests.strategies.federation import (
    Nodes,
    flat,
    noiseless,
    plan_of,
    reply,
    strategy_of,
    train,
    zeros,
)


def curve(result, name):
    return np.array([metrics[name] for metrics in result.train_metrics_clientapp.values()])


@pytest.mark.parametrize(("initial", "quantile"), [(0.01, 0.5), (100.0, 0.5), (0.01, 0.8)])
def test_from_100_times_off_the_norm_comes_within_a_factor_of_two(initial, quantile):
    norms = np.random.default_rng(0).lognormal(0, 1, 1200)
    grid = Nodes(1200, lambda m: reply(m, norms[m.metadata.dst_node_id - 10]))
    adaptive = AdaptiveClipping(initial=initial, target_quantile=quantile)
    strategy = strategy_of(plan_of(60, 20), clipping_norm=adaptive, num_sampled_clients=60, seed=0)
    tracked = curve(train(strategy, grid, zeros(1)), "clipping-norm")
    assert tracked[0] == initial
    assert (np.abs(np.log(tracked[-10:] / np.quantile(norms, quantile))) < math.log(2)).all()


def test_a_private_metric_is_the_mean_of_the_clamped_values_with_the_midpoint_for_the_rest():
    losses = {10: 1, 11: 99.0, 12: -math.inf, 13: math.nan, 14: [1.0]}

    def answer(message):
        node = message.metadata.dst_node_id
        return reply(message, loss=losses[node], other=7) if node in losses else None

    strategy = strategy_of(noiseless(), num_sampled_clients=6, private_metrics={"loss": (0, 5)})
    metrics = train(strategy, Nodes(6, answer)).train_metrics_clientapp[1]
    assert dict(metrics) == {"loss": pytest.approx((1 + 5 + 0 + 3 * 2.5) / 6)}
    assert "5% of ρ" in str(strategy.statement())


def observe(plan, answer, size, quantile, seed):
    """Each round's sums as an observer recovers them: updates in norms, loss, and votes."""
    adaptive = AdaptiveClipping(
        initial=0.3, target_quantile=quantile, learning_rate=0.01, budget_share=0.3
    )
    strategy = strategy_of(
        plan,
        clipping_norm=adaptive,
        num_sampled_clients=1,
        private_metrics={"loss": (1, 5)},
        private_metrics_share=0.3,
        seed=seed,
    )
    models = []
    result = train(
        strategy, Nodes(2, answer), zeros(size), evaluate_fn=lambda _, a: models.append(flat(a))
    )
    norms = curve(result, "clipping-norm")
    updates = np.diff(models, axis=0) / norms[:, None]
    return updates[:-1], curve(result, "loss")[:-1] - 3, np.diff(np.log(norms)) / 0.01


@pytest.mark.parametrize("quantile", [0.5, 0.9])
def test_the_noise_on_updates_metrics_and_votes_together_implies_the_plans_mu(quantile):
    # The last round's vote is never shown, so the plan has one more round than is examined.
    plan, examined = plan_of(4, 2, "blt"), plan_of(3, 2, "independent")
    runs = [observe(plan, lambda m: None, 50, quantile, seed) for seed in range(700)]
    updates, losses, votes = (np.column_stack(part) for part in zip(*runs, strict=True))
    # A node moves the updates by 1, the loss by 2 and the vote by `quantile`, all at once.
    mus = [implied_mu(noise, examined) for noise in (updates, losses / 2, votes / quantile)]
    whole = np.linalg.inv(plan.noising_matrix()[:3, :3])[:, [0, 2]].sum(axis=1)
    expected = np.linalg.norm(whole) / plan.noise_multiplier
    assert expected <= planned_mu(plan)
    assert math.hypot(*mus) == pytest.approx(expected, rel=0.04)
    first_round = np.corrcoef([updates[0, ::50], losses[0], votes[0]])
    assert np.abs(first_round - np.eye(3)).max() < 0.15


@settings(max_examples=60)
@given(st.floats(), st.one_of(st.floats(), st.integers()), st.floats(0.01, 0.99))
def test_one_node_moves_each_part_by_no_more_than_its_bound(update, loss, quantile):
    def answer(message):
        return reply(message, update, loss=loss, norm_bit=loss)

    updates, losses, votes = observe(noiseless(2), answer, 3, quantile, seed=0)
    assert np.linalg.norm(updates) <= 1
    assert abs(losses[0]) <= 2
    assert abs(votes[0]) <= max(quantile, 1 - quantile) + 1e-9
    if not math.isfinite(update):
        assert (np.linalg.norm(updates), losses[0], votes[0]) == pytest.approx((0, 0, 0), abs=1e-9)


def test_a_vote_drowned_in_noise_leaves_the_norm_and_the_model_finite():
    plan = plan_of(30, 1, "independent", noise_multiplier=1e4)
    strategy = strategy_of(plan, clipping_norm=AdaptiveClipping(), seed=0)
    result = train(strategy, Nodes(2), zeros(dtype=np.float32))
    assert np.isfinite(flat(result.arrays)).all()
    assert (curve(result, "clipping-norm") > 0).all()


@pytest.mark.parametrize("name", ["initial", "target_quantile", "learning_rate", "budget_share"])
@pytest.mark.parametrize("value", [0, -1, math.nan, math.inf])
def test_a_bad_adaptive_argument_is_refused_by_name(name, value):
    with pytest.raises(ValueError, match=name):
        AdaptiveClipping(**{name: value})


def norms_around(true_norm, plan, cohort, clipping, **options):
    strategy = strategy_of(
        plan, clipping_norm=clipping, num_sampled_clients=cohort, seed=0, **options
    )
    grid = Nodes(cohort * plan.min_separation, lambda m: reply(m, true_norm / 2))
    return [m["clipping-norm"] for m in train(strategy, grid).train_metrics_clientapp.values()]


@pytest.mark.parametrize(("separation", "cohort", "hardly"), [(10, 20, False), (1, 10, True)])
def test_a_vote_that_is_mostly_noise_does_not_run_away_with_the_norm(
    separation, cohort, hardly, caplog
):
    plan = plan_of(100, separation)
    norms = norms_around(1.0, plan, cohort, AdaptiveClipping(initial=1.0))
    assert 0.3 < min(norms) < max(norms) < 3
    assert ("can hardly adapt" in caplog.text) == hardly
    assert "run away" not in caplog.text
    wild = norms_around(1.0, plan, cohort, AdaptiveClipping(initial=1.0, learning_rate=0.5))
    assert max(wild) / min(wild) > 10
    assert "run away" in caplog.text


@pytest.mark.parametrize("momentum", [0.0, 0.9])
def test_an_adaptive_norm_is_advised_against_a_plan_for_momentum(momentum, caplog):
    plan = make_plan(rounds=4, min_separation=2, epsilon=2, delta=1e-5, momentum=momentum)
    norms_around(1.0, plan, 20, AdaptiveClipping(initial=1.0), server_momentum=0.9)
    assert ("an adaptive norm spoils that" in caplog.text) == bool(momentum)


def test_a_stored_run_keeps_its_stored_rate(tmp_path):
    plan, old = plan_of(), AdaptiveClipping(learning_rate=0.5)
    stopped = strategy_of(plan, clipping_norm=old, seed=0, state_dir=tmp_path)
    train(stopped, Nodes(4, lambda m: reply(m, 0.5)), num_rounds=2)
    resumed = norms_around(1.0, plan, 2, AdaptiveClipping(), state_dir=tmp_path)
    assert (
        resumed == norms_around(1.0, plan, 2, old) != norms_around(1.0, plan, 2, AdaptiveClipping())
    )
