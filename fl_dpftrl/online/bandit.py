"""Adversarial bandits under pure ε-DP."""

import itertools
import math
from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray

from fl_dpftrl import checks
from fl_dpftrl.aggregation import randomness
from fl_dpftrl.aggregation.precision import grid_for
from fl_dpftrl.online.feedback import check_horizon, finite_array

_DRAWS_PER_KEY = 1024
# In ε. A draw is off by under 710 · 2⁻⁵⁰, which moves both edges of a cell 1/362 of it wide.
_ROUNDING = 2e-9


class BatchedBandit:
    """EXP3 that plays one arm for a batch of steps, and learns from its noisy mean loss.

    The sequence of arms is ε-DP when one step's loss is replaced by any other.

    Parameters
    ----------
    horizon : int
        The number of steps.
    epsilon : float
        The budget of the whole run. `delta` is 0.
    arms : int
        The number of arms.
    batch_size : int, optional
        Steps to a batch. The default is about 1/ε.
    seed : int, optional
        For experiments only: whoever knows it can remove the noise.

    Examples
    --------
    >>> bandit = BatchedBandit(horizon=1000, epsilon=0.5, arms=2)
    >>> for _ in range(1000):
    ...     bandit.update([0.9, 0.1][bandit.predict()])
    """

    def __init__(
        self,
        *,
        horizon: int,
        epsilon: float,
        arms: int,
        batch_size: int | None = None,
        seed: int | None = None,
    ) -> None:
        self._horizon = checks.whole("horizon", horizon)
        self._epsilon = checks.real("epsilon", epsilon, at_least=1e-6)
        arms = checks.whole("arms", arms, at_least=2)
        if batch_size is None:
            batch_size = min(self._horizon, max(1, round(1 / self._epsilon)))
        self._batch_size = checks.whole("batch_size", batch_size, at_most=self._horizon)
        if seed is not None:
            checks.whole("seed", seed, at_least=0)

        # One loss in [0, 1] enters one batch, and moves its mean by at most 1 / batch_size.
        # The mean's own rounding is off by under batch_size · 2⁻⁵³, with the loss and without.
        moved = 1 / self._batch_size + self._batch_size * 2.0**-51
        self._noise_scale = moved / (self._epsilon - _ROUNDING)
        self._grid = grid_for(self._noise_scale)
        batches = math.ceil(self._horizon / self._batch_size)
        second_moment = 1 + 2 * self._noise_scale**2
        self._learning_rate = math.sqrt(2 * math.log(arms) / (batches * arms * second_moment))
        self._exploration = min(1.0, self._learning_rate * arms * (1 + self._noise_scale))

        self._laplace = _draws(randomness.laplace, seed, "bandit noise")
        self._uniform = _draws(randomness.uniform, seed, "bandit arm")
        self._steps = 0
        self._estimates = np.zeros(arms)
        self._open_batch()

    @property
    def epsilon(self) -> float:
        return self._epsilon

    @property
    def delta(self) -> float:
        return 0.0

    def predict(self) -> int:
        """Return the arm to play at this step, numbered from 0. Asking again changes nothing."""
        return self._arm

    def update(self, feedback: float) -> None:
        """Take the loss of the arm that `predict` gave, clipped to [0, 1]."""
        check_horizon(self._steps, self._horizon)
        loss = finite_array("feedback", feedback)
        if loss.ndim:
            raise ValueError(f"feedback must be one loss, and has the shape {loss.shape}.")
        self._batch_loss += min(max(float(loss), 0.0), 1.0)
        self._steps += 1
        # A short last batch is never used: no step follows it.
        if self._steps % self._batch_size == 0:
            noise = self._noise_scale * next(self._laplace)
            noisy_mean = self._batch_loss / self._batch_size + noise
            noisy_mean = round(noisy_mean / self._grid) * self._grid
            self._estimates[self._arm] += noisy_mean / self._probability
            self._open_batch()

    def _open_batch(self) -> None:
        weights = np.exp(self._learning_rate * (self._estimates.min() - self._estimates))
        probabilities = weights * ((1 - self._exploration) / weights.sum())
        probabilities += self._exploration / len(weights)
        self._arm = int(probabilities[:-1].cumsum().searchsorted(next(self._uniform), "right"))
        self._probability = float(probabilities[self._arm])
        self._batch_loss = 0.0


def _draws(
    sampler: Callable[[bytes, int], NDArray[np.float64]], seed: int | None, purpose: str
) -> Iterator[float]:
    for block in itertools.count():
        yield from sampler(randomness.new_key(seed, purpose, block), _DRAWS_PER_KEY).tolist()
