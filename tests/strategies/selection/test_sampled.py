"""A sampled plan of nodes: fixed groups, fresh coins, and a sample that stays secret."""

import collections
import json
import logging
import shutil

import numpy as np
import pytest
from scipy import stats

from fl_dpftrl import make_plan
from fl_dpftrl.strategies import DPFTRL, AdaptiveClipping
from tests.strategies import numpy_clients
from tests.strategies.federation import (
    Nodes,
    configure,
    flat,
    learn,
    models_of,
    reply,
    train,
    zeros,
)


def sampled(rounds=6, population=40, cohort=4, bands=2, **options):
    budget = {"noise_multiplier": 1.0} | options
    return make_plan(
        rounds=rounds,
        population=population,
        cohort=cohort,
        bands=bands,
        mechanism="banded",
        participation="sampled",
        delta=1e-5,
        **budget,
    )


def strategy_of(plan=None, **options):
    defaults = {"clipping_norm": 1.0, "cohort_timeout": 0, "safeguards": False}
    return DPFTRL(plan or sampled(), **defaults | options)


def silent(message):
    return None


def draws(strategy, grid, attempts):
    return [{m.metadata.dst_node_id for m in configure(strategy, grid)} for _ in range(attempts)]


def test_a_node_keeps_its_group_whoever_comes_and_goes_and_over_restarts(tmp_path):
    plan, grid, random = sampled(30, 60, 10, 3), Nodes(0, silent), np.random.default_rng(0)
    options = {"min_cohort": 0, "allow_new_nodes": True}
    for last in range(3, 31, 3):
        grid.node_ids = random.choice(range(10, 70), random.integers(20, 60), False).tolist()
        train(strategy_of(plan, state_dir=tmp_path, **options), grid, num_rounds=last)
    groups = [{t % 3 for t in grid.rounds_of(node)} for node in range(10, 70)]
    assert max(map(len, groups)) == 1
    assert set().union(*groups) == {0, 1, 2}


def test_a_resumed_run_samples_as_its_stored_plan_does(tmp_path, monkeypatch):
    """The search for the bands may end elsewhere in another version, or on another machine."""

    def resume(bands, last):
        monkeypatch.setattr("fl_dpftrl.mechanisms.design.sampling.best_bands", lambda *_: bands)
        plan = sampled(12, 400, 50, bands=None, noise_multiplier=None, epsilon=2)
        train(strategy_of(plan, state_dir=tmp_path, seed=0), grid, num_rounds=last)

    grid = Nodes(400, silent)
    resume(bands=4, last=4)
    resume(bands=3, last=12)
    assert max(len({t % 4 for t in grid.rounds_of(node)}) for node in grid.node_ids) == 1
    assert len(grid.sent) == pytest.approx(12 * 50, rel=0.1)


@pytest.mark.parametrize("connected", [10, 40, 160])
def test_each_member_has_the_plans_chance_however_many_are_connected(connected):
    plan, grid = sampled(200, bands=1, noise_multiplier=0), Nodes(connected, silent)
    train(strategy_of(plan, seed=0, min_cohort=0), grid)
    sizes = np.bincount([t - 1 for t, _ in grid.sent], minlength=200)
    assert stats.binomtest(int(sizes.sum()), 200 * connected, 0.1).pvalue > 0.01
    # A capped, filled or fixed cohort varies less than independent coins do.
    assert sizes.var() == pytest.approx(connected * 0.1 * 0.9, rel=0.3)
    assert len(collections.Counter(node for _, node in grid.sent)) == connected


def test_coins_are_fresh_in_every_attempt_and_after_a_restored_backup(tmp_path):
    plan, grid = sampled(4, 400, 100), Nodes(400, silent)
    train(strategy_of(plan, state_dir=tmp_path / "run"), grid, num_rounds=1)
    shutil.copytree(tmp_path / "run", tmp_path / "backup")
    first, again = draws(strategy_of(plan, state_dir=tmp_path / "run"), grid, 2)
    (restored,) = draws(strategy_of(plan, state_dir=tmp_path / "backup"), grid, 1)
    for other in (again, restored):  # The same group, and half of it by chance.
        assert 0.25 < len(first & other) / len(first) < 0.75


def test_the_divisor_is_the_plans_cohort_and_a_large_draw_is_not_capped():
    grid = Nodes(400, lambda m: reply(m, 0.25))
    result = train(strategy_of(sampled(1, bands=1, noise_multiplier=0), seed=0), grid)
    assert len(grid.sent) > 30
    np.testing.assert_allclose(flat(result.arrays), 0.25 * len(grid.sent) / 4)


def test_what_is_added_for_a_node_does_not_depend_on_the_size_of_the_draw():
    def step(seed):
        grid = Nodes(100, lambda m: reply(m, float(len(asked.append(m) or asked) == 1)))
        strategy = strategy_of(sampled(1, 100, 30, 1, noise_multiplier=0), seed=seed)
        asked = []
        return flat(train(strategy, grid, zeros(2**19, np.float32)).arrays), asked

    (first, few), (second, many) = step(0), step(1)
    assert len(few) != len(many)
    assert np.array_equal(first, second)


def test_the_noise_is_the_plans_whether_or_not_anyone_is_drawn():
    plan = sampled(4, noise_multiplier=2.0)
    models = models_of(strategy_of(plan, seed=0, min_cohort=0), Nodes(2), zeros(40_000))
    noise, matrix = np.diff(models, axis=0) * 4, 2.0 * plan.noising_matrix()
    np.testing.assert_allclose(noise @ noise.T / 40_000, matrix @ matrix.T, atol=0.15)


def test_nothing_that_is_stored_or_returned_shows_the_sample(tmp_path, caplog):
    def outputs(seed):
        caplog.clear()
        folder, grid = tmp_path / str(seed), Nodes(40)
        strategy = strategy_of(sampled(noise_multiplier=0), state_dir=folder, seed=seed)
        result = train(strategy, grid, num_rounds=4)
        lines = [r.getMessage().partition("[not covered")[0] for r in caplog.records]
        shown = {line for line in lines if line and "disk" not in line}
        sizes = sorted(file.stat().st_size for file in folder.rglob("*") if file.suffix != ".json")
        stored = (folder / "rounds.jsonl").read_bytes()
        return len(grid.sent), [shown, sizes, stored, str(result), json.dumps(strategy.statement())]

    caplog.set_level(logging.INFO, "flwr")
    (few, first), (many, second) = outputs(0), outputs(1)
    assert few != many
    assert first == second


def test_whether_to_wait_is_decided_from_all_connected_nodes():
    with pytest.raises(RuntimeError, match=r"20 nodes, and 19 are connected"):
        train(strategy_of(), Nodes(19))
    grid = Nodes(20)
    train(strategy_of(sampled(40), seed=0), grid)
    assert len({t for t, _ in grid.sent}) < 40  # Some samples were empty, and passed.


def test_a_drawn_node_that_has_just_left_does_not_stop_the_round():
    strategy, grid = strategy_of(sampled(1, 4, 4, 1)), Nodes(4)
    grid.push_messages = lambda messages: [""] * len(messages)
    train(strategy, grid)
    assert strategy.next_round == 2


def test_resuming_among_strangers_is_noticed_without_the_sample(tmp_path):
    train(strategy_of(state_dir=tmp_path), grid := Nodes(40), num_rounds=2)
    train(strategy_of(state_dir=tmp_path), grid, num_rounds=4)
    grid.node_ids = [10, *range(100, 140)]
    with pytest.raises(RuntimeError, match="new ids"):
        train(strategy_of(state_dir=tmp_path), grid)


def test_the_log_is_the_same_whatever_the_samples_size(caplog):
    def lines(connected):
        caplog.clear()
        train(strategy_of(min_cohort=0), Nodes(connected, lambda message: reply(message, 1.0)))
        return caplog.messages

    caplog.set_level(logging.INFO, "flwr")
    assert lines(1) == lines(400)
    assert any(line.startswith("Round 6/6") for line in caplog.messages)


@pytest.mark.parametrize("loop", [numpy_clients.serve, numpy_clients.work])
def test_the_older_api_gives_the_same_run_with_adaptive_clipping_and_private_metrics(loop):
    options = {"seed": 0, "min_cohort": 0, "private_metrics": {"loss": (0, 5)}}
    options |= {"clipping_norm": AdaptiveClipping()}
    plan, models, grid = sampled(12), numpy_clients.Models(), Nodes(10, learn)
    legacy = numpy_clients.legacy_of(plan, evaluate_fn=models, num_sampled_clients=4, **options)
    history = loop(legacy, numpy_clients.Clients(10, numpy_clients.learn))
    np.testing.assert_allclose(models, models_of(strategy_of(plan, **options), grid))
    assert len({t for t, _ in grid.sent}) < len(history.metrics_distributed_fit["loss"]) == 12


@pytest.mark.parametrize(
    "argument",
    [
        {"min_usable_replies": 1},
        {"release_client_metrics": True},
        {"fraction_evaluate": 0.5},
        {"num_sampled_clients": 5},
    ],
)
def test_what_would_betray_the_sample_is_refused_by_name(argument):
    with pytest.raises(ValueError, match=next(iter(argument))):
        strategy_of(**argument)


def test_secure_aggregation_is_refused():
    with pytest.raises(ValueError, match="neighbours"):
        numpy_clients.secure_of(sampled(), num_sampled_clients=4)


def test_a_run_config_makes_a_sampled_plan():
    keys = {"num-server-rounds": 6, "population": 40, "num-sampled-clients": 4, "bands": 2}
    keys |= {"participation": "sampled", "mechanism": "banded", "noise-multiplier": 1}
    keys |= {"delta": 1e-5, "clipping-norm": 1}
    assert DPFTRL.from_run_config({f"dpftrl.{k}": v for k, v in keys.items()}).plan == sampled()
