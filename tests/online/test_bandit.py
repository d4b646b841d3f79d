import math
import random

import numpy as np
import pytest
from scipy import stats

from fl_dpftrl.online import BatchedBandit


def play(bandit, steps, losses=(1.0, 0.0, 0.5)):
    arms = []
    for _ in range(steps):
        arms.append(bandit.predict())
        bandit.update(losses[arms[-1]])
    return arms


def noisy_mean(bandit, losses):
    """Feed one batch, and read back what EXP3 was given: all that later arms depend on."""
    before, probability = bandit._estimates.sum(), bandit._probability
    for loss in losses:
        bandit.update(loss)
    return (bandit._estimates.sum() - before) * probability


@pytest.mark.parametrize(("epsilon", "batch"), [(0.25, 1), (0.25, 4), (2.0, 3)])
def test_the_measured_noise_gives_the_stated_epsilon(epsilon, batch):
    def make():
        return BatchedBandit(
            horizon=5000 * batch, epsilon=epsilon, arms=3, batch_size=batch, seed=0
        )

    rest = [0.5] * (batch - 1)
    sensitivity = noisy_mean(make(), [1e9, *rest]) - noisy_mean(make(), [-1e9, *rest])
    bandit = make()
    noise = np.array([noisy_mean(bandit, [0.0] * batch) for _ in range(5000)])

    assert (bandit.epsilon, bandit.delta) == (epsilon, 0)
    assert sensitivity / np.abs(noise).mean() == pytest.approx(epsilon, rel=0.05)
    assert stats.kstest(noise, stats.laplace(scale=sensitivity / epsilon).cdf).pvalue > 0.001
    steps = noise / 2.0 ** round(np.log2(sensitivity / epsilon / 256))
    assert steps == pytest.approx(steps.round(), abs=1e-6)
    assert abs(np.corrcoef(noise[:-1024], noise[1024:])[0, 1]) < 0.06


def test_an_arm_is_drawn_with_the_probability_that_weights_its_loss():
    bandit = BatchedBandit(horizon=6000, epsilon=1.0, arms=3, seed=0)
    weights = np.zeros(3)
    for _ in range(6000):
        weights[bandit.predict()] += 1 / bandit._probability
        play(bandit, 1, (0.55, 0.45, 0.5))
    assert weights / 6000 == pytest.approx(1, abs=0.15)


def test_it_holds_an_arm_for_one_over_epsilon_steps():
    arms = play(BatchedBandit(horizon=803, epsilon=1 / 8, arms=3, seed=0), 803)
    switches = np.flatnonzero(np.diff(arms)) + 1
    assert np.gcd.reduce(switches) == 8


def test_it_finds_the_best_arm_and_keeps_exploring():
    arms = play(BatchedBandit(horizon=4000, epsilon=1.0, arms=3, seed=0), 4000)
    late = np.bincount(arms[2000:], minlength=3) / 2000
    rate = math.sqrt(2 * math.log(3) / (4000 * 3 * 3))
    assert late[1] > 0.9
    assert late[0] == pytest.approx(2 * rate, rel=0.4)


def test_only_its_own_seed_repeats_its_arms():
    def arms(seed):
        random.seed(0)
        np.random.seed(0)  # noqa: NPY002
        return tuple(play(BatchedBandit(horizon=10**6, epsilon=1.0, arms=3, seed=seed), 60))

    assert len({arms(None), arms(None), arms(1), arms(1), arms(2)}) == 4


@pytest.mark.parametrize("bad", [math.nan, math.inf, None, "high", [0.0, 1.0]])
def test_refused_feedback_and_asking_again_use_no_step_and_no_noise(bad):
    bandit, undisturbed = (BatchedBandit(horizon=99, epsilon=1.0, arms=3, seed=0) for _ in "ab")
    with pytest.raises(ValueError, match="feedback"):
        bandit.update(bad)
    bandit.predict()
    assert play(bandit, 99) == play(undisturbed, 99)


def test_it_stops_at_its_horizon():
    bandit = BatchedBandit(horizon=5, epsilon=0.01, arms=3)
    play(bandit, 5)
    with pytest.raises(ValueError, match="horizon of 5 steps"):
        bandit.update(0.0)


@pytest.mark.parametrize(
    ("name", "value"),
    [("horizon", 0), ("epsilon", 0), ("arms", 1), ("batch_size", 11), ("seed", 0.5)],
)
def test_a_bad_argument_is_named(name, value):
    with pytest.raises(ValueError, match=name):
        BatchedBandit(**{"horizon": 10, "epsilon": 1.0, "arms": 2, name: value})
