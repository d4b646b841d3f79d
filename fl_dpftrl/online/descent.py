"""Online convex optimisation over a ball: clip, sum, add a plan's noise, step."""

import math
from abc import ABC, abstractmethod

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fl_dpftrl import checks
from fl_dpftrl.aggregation.clipping import LEAST_NORM, ClippedSum
from fl_dpftrl.aggregation.noise import NoiseStream
from fl_dpftrl.online.feedback import check_horizon, finite_array
from fl_dpftrl.plans.plan import Plan
from fl_dpftrl.plans.planning import make_plan
from fl_dpftrl.privacy.accounting import mu_for


class _BallLearner(ABC):
    """One round of the plan is one batch of steps. A subclass says how a noisy mean moves it."""

    def __init__(
        self,
        plan: Plan,
        dim: int,
        radius: float,
        clipping_norm: float,
        seed: int | None,
        *,
        horizon: int | None = None,
        batch_size: int = 1,
    ) -> None:
        if not isinstance(plan, Plan):
            raise ValueError(f"plan must come from make_plan, and is {plan!r}.")
        self._plan = plan
        self._dim = checks.whole("dim", dim)
        self._radius = checks.real("radius", radius, above=0)
        self._clipping_norm = checks.real("clipping_norm", clipping_norm, at_least=LEAST_NORM)
        if seed is not None:
            checks.whole("seed", seed, at_least=0)
        self._horizon = plan.rounds if horizon is None else horizon
        self._batch_size = batch_size
        self._noise = NoiseStream(plan.factorization, self._dim, np.float64, seed=seed)
        self._scale = plan._multiplier_for(self._dim) * self._clipping_norm
        self._origin = np.zeros(self._dim)
        self._batch = ClippedSum(self._origin, self._clipping_norm, self._batch_size)
        self._point = np.zeros(self._dim)
        self._steps = 0

    @property
    def epsilon(self) -> float:
        """The ε of all the points up to the horizon, against zeroing one step's gradient."""
        return self._plan.epsilon

    @property
    def delta(self) -> float:
        return self._plan.delta

    def predict(self) -> NDArray[np.float64]:
        """Return a copy of the point to play at this step, or after the horizon, the last one."""
        return self._point.copy()

    def update(self, feedback: ArrayLike) -> None:
        """Take this step's gradient. A refused gradient uses up no step and no noise."""
        check_horizon(self._steps, self._horizon)
        gradient = finite_array("feedback", feedback)
        if gradient.shape != (self._dim,):
            raise ValueError(
                f"feedback must have the shape {(self._dim,)}, and has {gradient.shape}."
            )
        self._batch.add([gradient])
        self._steps += 1
        if self._steps % self._batch_size == 0 or self._steps == self._horizon:
            total = self._noise.added_to(self._batch.total, self._scale)
            self._batch = ClippedSum(self._origin, self._clipping_norm, self._batch_size)
            point = self._move(total / self._batch_size)
            self._point = point / max(1.0, math.sqrt(point @ point) / self._radius)

    @abstractmethod
    def _move(self, noisy_mean: NDArray[np.float64]) -> NDArray[np.float64]:
        """Return the next point, before it is projected onto the ball."""

    def _best_step(self) -> float:
        """Return the step that minimises the plan's regret bound (docs/reference/online.md)."""
        plan = self._plan
        if plan.mechanism == "independent":
            inflation = 1 + self._dim * (plan.noise_multiplier / self._batch_size) ** 2
        else:
            inflation = 1 + 2 * math.sqrt(self._dim) * plan.rmse
        return self._radius / (self._clipping_norm * math.sqrt(plan.rounds * inflation))


class FTRL(_BallLearner):
    """Follow the regularised leader on the noisy running sum of the gradients.

    Parameters
    ----------
    plan : Plan
        Gives the horizon, the mechanism, ε and δ. One step is one round.
    dim : int
        The length of a point and of a gradient.
    radius : float
        Points stay in the ball of this radius around 0.
    clipping_norm : float
        Longer gradients are scaled down to this norm.
    regularization : float, optional
        λ in λ‖x‖²/2. The default minimises the regret bound.
    seed : int, optional
        For experiments only: whoever knows it can remove the noise.

    Examples
    --------
    >>> plan = make_plan(rounds=1000, epsilon=1.0, delta=1e-5, mechanism="tree")
    >>> learner = FTRL(plan, dim=2, radius=1.0, clipping_norm=1.0)
    >>> for _ in range(plan.rounds):
    ...     learner.update(learner.predict() - [0.5, 0.0])
    """

    def __init__(
        self,
        plan: Plan,
        *,
        dim: int,
        radius: float,
        clipping_norm: float,
        regularization: float | None = None,
        seed: int | None = None,
    ) -> None:
        super().__init__(plan, dim, radius, clipping_norm, seed)
        if regularization is None:
            regularization = 1 / self._best_step()
        self._regularization = checks.real("regularization", regularization, above=0)
        self._noisy_sum = np.zeros(self._dim)

    def _move(self, noisy_mean: NDArray[np.float64]) -> NDArray[np.float64]:
        self._noisy_sum += noisy_mean
        return self._noisy_sum / -self._regularization


class _Descent(_BallLearner):
    _learning_rate: float

    def _move(self, noisy_mean: NDArray[np.float64]) -> NDArray[np.float64]:
        return self._point - self._learning_rate * noisy_mean


class OGD(_Descent):
    """Projected gradient descent on each step's noisy gradient.

    With an `independent` plan this is one pass of DP-SGD, with no amplification. Until it reaches
    the edge of the ball, it equals `FTRL` with `regularization=1 / learning_rate`.

    Parameters
    ----------
    plan, dim, radius, clipping_norm, seed
        As for `FTRL`.
    learning_rate : float, optional
        The default minimises the regret bound.
    """

    def __init__(
        self,
        plan: Plan,
        *,
        dim: int,
        radius: float,
        clipping_norm: float,
        learning_rate: float | None = None,
        seed: int | None = None,
    ) -> None:
        super().__init__(plan, dim, radius, clipping_norm, seed)
        if learning_rate is None:
            learning_rate = self._best_step()
        self._learning_rate = checks.real("learning_rate", learning_rate, above=0)


class BatchOGD(_Descent):
    """Holds its point for a batch of steps, then descends along their noisy mean gradient.

    A short last batch has the same noise and the same divisor as the others.

    Parameters
    ----------
    horizon : int
        The number of steps.
    epsilon, delta : float
        The budget of the whole run.
    dim, radius, clipping_norm, seed
        As for `FTRL`.
    batch_size : int, optional
        The default, about σ√dim, minimises the regret bound.
    """

    def __init__(
        self,
        *,
        horizon: int,
        epsilon: float,
        delta: float,
        dim: int,
        radius: float,
        clipping_norm: float,
        batch_size: int | None = None,
        seed: int | None = None,
    ) -> None:
        horizon = checks.whole("horizon", horizon)
        epsilon = checks.real("epsilon", epsilon, above=0)
        delta = checks.real("delta", delta, above=0, below=1)
        if batch_size is None:
            best = math.sqrt(checks.whole("dim", dim)) / mu_for(epsilon, delta)
            batch_size = min(horizon, max(1, round(best)))
        batch_size = checks.whole("batch_size", batch_size, at_most=horizon)
        batches = math.ceil(horizon / batch_size)
        plan = make_plan(rounds=batches, epsilon=epsilon, delta=delta, mechanism="independent")
        super().__init__(
            plan, dim, radius, clipping_norm, seed, horizon=horizon, batch_size=batch_size
        )
        self._learning_rate = self._best_step()
