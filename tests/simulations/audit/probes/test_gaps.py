"""Other ways to add the noise are planted in our own strategies, behind their real optimisers."""

import itertools
import math

import numpy as np
import pytest

from fl_dpftrl.aggregation.noise import NoiseStream
from fl_dpftrl.silos import answer
from fl_dpftrl.simulations.audit import audit
from fl_dpftrl.simulations.audit.probes import gaps
from fl_dpftrl.strategies import DPFTRL, AdaptiveClipping, SiloDPFTRL
from tests.simulations.audit.subjects import (
    flowers,
    ours,
    plan_for,
    sampled_plan,
    scouted,
    verdicts,
)

OPTIMIZERS = ["sgd", "adam", "yogi", "adagrad"]


def float32_draws(total, scale, draws):
    return total + scale * draws.astype(np.float32).astype(np.float64)


def only_the_noise_on_a_grid(total, scale, draws):
    return total + scale * np.rint(256 * draws) / 256


def float64_draws(total, scale, draws):
    return total + scale * draws


@pytest.fixture
def plant(monkeypatch):
    add, rng = NoiseStream.add_by_tile, np.random.default_rng(0)

    def plant(fault):
        def faulty(stream, total, scale, use):
            noisy = fault(total, scale, rng.standard_normal(len(total)))
            add(stream, noisy, 0.0, use)

        monkeypatch.setattr(NoiseStream, "add_by_tile", faulty)

    return plant


def nodes(noise=1.0, **arguments):
    return scouted(ours(plan_for(epsilon=None, noise_multiplier=noise), **arguments))


def silos(**arguments):
    seeds = itertools.count()
    arguments |= {"min_available_nodes": 2}
    build = ours(sampled_plan(unit="record"), SiloDPFTRL, **arguments)
    return scouted(build, silo=lambda message, **table: answer(message, **table, seed=next(seeds)))


def probed(subject):
    return gaps.probe_gaps(subject, np.random.default_rng(0))


@pytest.mark.parametrize("subject", [nodes, silos])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_our_strategies_pass(subject, optimizer):
    assert probed(subject(server_optimizer=optimizer)).verdict == "pass"


@pytest.mark.parametrize(
    "arguments",
    [
        {"noise": 1e-6},
        {"num_sampled_clients": 1},
        {"clipping_norm": AdaptiveClipping(), "server_learning_rate": [0, 1, 1]},
        {"nonnegative_keys": ["dense.weight"], "frozen_keys": ["own"]},
    ],
    ids=["little noise", "one node", "a late first step", "a floor"],
)
def test_unusual_settings_raise_no_alarm(arguments):
    assert probed(nodes(**arguments)).verdict == "pass"


@pytest.mark.slow
def test_float32_noise_fails_the_audit_by_this_probe_alone(plant):
    plant(float32_draws)
    report = audit(ours(plan_for(rounds=1)), seed=0)
    assert not report.passed
    assert verdicts(report.probes) == {"rounding-gaps": "fail"}


@pytest.mark.parametrize(
    ("subject", "arguments"),
    [
        (nodes, {"num_sampled_clients": 128, "server_learning_rate": 0.3}),
        (silos, {"server_optimizer": "adagrad"}),
        pytest.param(nodes, {"noise": 1e-6}, marks=pytest.mark.slow),
        pytest.param(nodes, {"server_optimizer": "adam"}, marks=pytest.mark.slow),
    ],
    ids=["scaled by a power of two", "silos with Adagrad", "little noise", "Adam"],
)
def test_float32_noise_is_caught(plant, subject, arguments):
    plant(float32_draws)
    assert probed(subject(**arguments)).verdict == "fail"


def test_rounding_the_noise_in_place_of_the_noisy_sum_is_caught(plant):
    plant(only_the_noise_on_a_grid)
    assert probed(nodes()).verdict == "fail"


@pytest.mark.slow
def test_flowers_strategy_is_caught():
    assert probed(scouted(flowers(), rounds=1)).verdict == "fail"


def test_float64_noise_without_a_grid_is_not_a_pass(plant, monkeypatch):
    plant(float64_draws)
    monkeypatch.setattr(gaps, "_WIDEST", 1 << 13)
    probe = probed(nodes(num_sampled_clients=20))
    assert (probe.verdict, probe.finding[:32]) == (
        "inconclusive",
        "The values lie on no coarse grid",
    )


@pytest.mark.parametrize("noise", [1.0, 1e-2, 1e-6])
@pytest.mark.parametrize("optimizer", ["sgd", "adagrad"])
def test_the_noise_hides_the_coins_of_all_runs_together(monkeypatch, noise, optimizer):
    """False alarms are rare only if exact Gaussian noise would show next to nothing."""
    add, sums = NoiseStream.add_by_tile, []

    def watched(stream, total, scale, use):
        if len(total) > 1:  # Not the count of contributors, which the coin does not change.
            sums.append(total / scale)
        add(stream, total, scale, use)

    subject = nodes(noise, num_sampled_clients=40, server_optimizer=optimizer)
    monkeypatch.setattr(NoiseStream, "add_by_tile", watched)
    assert probed(subject).verdict == "pass"
    # The last two sums that differ are those of the coin's two sides.
    other = next(total for total in reversed(sums) if (total != sums[-1]).any())
    mu = np.linalg.norm(sums[-1] - other) * math.sqrt(gaps._MOST_RUNS)
    assert 0 < mu < 0.06


def test_a_strategy_without_noise_is_inconclusive():
    probe = probed(nodes(noise=0.0))
    assert (probe.verdict, probe.finding[:25]) == ("inconclusive", "There is too little noise")


def test_a_strategy_that_refuses_a_wide_model_is_inconclusive():
    class Narrow(DPFTRL):
        def configure_train(self, server_round, arrays, config, grid):
            if arrays.count_bytes() > 100_000:
                raise MemoryError("too wide")
            return super().configure_train(server_round, arrays, config, grid)

    probe = probed(nodes(kind=Narrow))
    assert probe.verdict == "inconclusive"
    assert probe.finding.endswith("raised MemoryError: too wide")
