"""Logistic regression by objective perturbation. docs/reference/online.md derives its guarantee."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.sparse.linalg import LinearOperator, cg
from scipy.special import expit

from fl_dpftrl import checks
from fl_dpftrl.aggregation import randomness
from fl_dpftrl.aggregation.noise import NoiseStream
from fl_dpftrl.online.feedback import finite_array
from fl_dpftrl.plans.plan import Plan
from fl_dpftrl.plans.planning import make_plan
from fl_dpftrl.privacy.accounting import mu_for

# Rows are divided by the clipping norm, so one row's loss is 1-Lipschitz and ¼-smooth.
_SMOOTHNESS = 0.25
_GRADIENT_TOLERANCE = 1e-6
_OUTPUT_SHARE = 0.01
_NEWTON_STEPS = 1000


@dataclass(frozen=True)
class Calibration:
    """The regularisation λ and two standard deviations of noise, for rows of norm at most 1."""

    regularization: float
    objective_noise: float
    output_noise: float


def calibrate(epsilon: float, delta: float, regularization: float) -> Calibration:
    """Split (ε, δ) between the exact minimiser and the solver's distance from it.

    The minimiser's privacy loss is at most −ln(1 − ¼/λ) + μ²/2 + μ·|Z|, with μ = 1/objective_noise.
    That is a Gaussian mechanism's loss, shifted and folded, and folding at most doubles δ.
    """
    curvature_cost = -math.log1p(-_SMOOTHNESS / regularization)
    share = 1 - _OUTPUT_SHARE
    objective_mu = mu_for(share * epsilon - curvature_cost, share * delta / 2)
    # With or without a row, the solver stops within tolerance/λ of the minimiser.
    output_sensitivity = 2 * _GRADIENT_TOLERANCE / regularization
    output_noise = output_sensitivity * _output_plan(epsilon, delta).noise_multiplier
    return Calibration(regularization, 1 / objective_mu, output_noise)


def _output_plan(epsilon: float, delta: float) -> Plan:
    epsilon, delta = _OUTPUT_SHARE * epsilon, _OUTPUT_SHARE * delta
    return make_plan(rounds=1, epsilon=epsilon, delta=delta, mechanism="independent")


class ObjectivePerturbation:
    """Two-class logistic regression, (ε, δ)-DP when one row is added or removed.

    It minimises Σ loss + λ‖θ‖²/2 + b·θ for one secret noise vector b, and releases only the end
    point, with a little more noise for the solver's error.

    Parameters
    ----------
    epsilon, delta : float
        The budget of the one call to `fit`.
    clipping_norm : float
        Each row, with a 1 appended for the intercept, is scaled down to this norm if it is longer.
    regularization : float, optional
        λ, against the sum of the losses. The default, clipping_norm²·(1 + 10/ε)/4, costs at most a
        tenth of ε. Too small a value is refused, with the minimum.
    classes : pair
        The two labels. They are stated, because the set of labels in the data is private.
    seed : int, optional
        For experiments only: whoever knows it can remove the noise.

    Examples
    --------
    >>> model = ObjectivePerturbation(epsilon=1.0, delta=1e-5)
    >>> model.fit([[-1.0], [1.0]] * 500, [0, 1] * 500).predict([[-2.0], [2.0]])
    array([0, 1])
    """

    def __init__(
        self,
        *,
        epsilon: float,
        delta: float,
        clipping_norm: float = 1.0,
        regularization: float | None = None,
        classes: Sequence[Any] = (0, 1),
        seed: int | None = None,
    ) -> None:
        self._epsilon = checks.real("epsilon", epsilon, at_least=1e-4)
        self._delta = checks.real("delta", delta, above=0, below=1)
        self._clipping_norm = checks.real(
            "clipping_norm", clipping_norm, at_least=1e-100, at_most=1e100
        )
        unit = self._clipping_norm**2
        if regularization is None:
            regularization = unit * _SMOOTHNESS * (1 + 10 / self._epsilon)
        # At the minimum, the curvature alone would spend the minimiser's whole share of ε.
        minimum = unit * _SMOOTHNESS / -math.expm1(-(1 - _OUTPUT_SHARE) * self._epsilon)
        regularization = checks.real("regularization", regularization, above=minimum)
        self._calibration = calibrate(self._epsilon, self._delta, regularization / unit)
        self.classes_ = np.array(classes)
        if self.classes_.shape != (2,) or self.classes_[0] == self.classes_[1]:
            raise ValueError(f"classes must be two different labels, and is {classes!r}.")
        self._seed = None if seed is None else checks.whole("seed", seed, at_least=0)
        self._weights: NDArray[np.float64] | None = None

    @property
    def epsilon(self) -> float:
        return self._epsilon

    @property
    def delta(self) -> float:
        return self._delta

    @property
    def coef_(self) -> NDArray[np.float64]:
        return self._fitted()[np.newaxis, :-1] / self._clipping_norm

    @property
    def intercept_(self) -> NDArray[np.float64]:
        return self._fitted()[-1:] / self._clipping_norm

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Spend the budget on the rows of `X` and their labels `y`. A second call is refused."""
        if self._weights is not None:
            raise ValueError("This model has spent its budget. Another fit needs a new model.")
        rows = self._unit_rows(X)
        signed_rows = rows * self._signs(y, len(rows))[:, np.newaxis]

        size, calibration = rows.shape[1], self._calibration
        draws = randomness.normal(randomness.new_key(self._seed, "objective"), size)
        tilt = calibration.objective_noise * draws
        weights = minimise(signed_rows, calibration.regularization, tilt)
        plan = _output_plan(self._epsilon, self._delta)
        scale = calibration.output_noise * plan._multiplier_for(size) / plan.noise_multiplier
        output = NoiseStream(plan.factorization, size, np.float64, seed=self._seed)
        self._weights = output.added_to(weights, scale)
        return self

    def predict(self, X: ArrayLike) -> NDArray[Any]:
        """Return the likelier class of each row."""
        return np.asarray(self.classes_[self.predict_proba(X).argmax(axis=1)])

    def predict_proba(self, X: ArrayLike) -> NDArray[np.float64]:
        """Return a column of probabilities for each class. Rows are scaled as in `fit`."""
        weights, rows = self._fitted(), self._unit_rows(X)
        if rows.shape[1] != len(weights):
            raise ValueError(
                f"X must have {len(weights) - 1:,} columns, and has {rows.shape[1] - 1:,}."
            )
        return np.asarray(expit(np.outer(rows @ weights, [-1, 1])))

    def score(self, X: ArrayLike, y: ArrayLike) -> float:
        """Return the accuracy. It is exact, so the guarantee does not cover these rows."""
        predicted = self.predict(X)
        count = len(predicted)
        return float(np.mean(self._signs(predicted, count) == self._signs(y, count)))

    def _fitted(self) -> NDArray[np.float64]:
        if self._weights is None:
            raise ValueError("This model is not fitted yet: call fit first.")
        return self._weights

    def _unit_rows(self, X: ArrayLike) -> NDArray[np.float64]:
        features = finite_array("X", X)
        if features.ndim != 2:
            raise ValueError(f"X must have one row an example, and has the shape {features.shape}.")
        rows = np.column_stack([features, np.ones(len(features))])
        # hypot does not square, so it does not overflow early. The margin covers its rounding.
        norms = np.hypot.reduce(rows, axis=1, keepdims=True) * (1 + 1e-9)
        return np.asarray(rows / np.maximum(norms, self._clipping_norm))

    def _signs(self, y: ArrayLike, count: int) -> NDArray[np.float64]:
        labels = np.asarray(y)
        if labels.shape != (count,):
            raise ValueError(f"y must have the shape {(count,)}, and has {labels.shape}.")
        negative, positive = labels == self.classes_[0], labels == self.classes_[1]
        if not (negative | positive).all():
            raise ValueError(
                f"y holds a label outside classes={self.classes_.tolist()}. State the two classes."
            )
        return np.where(positive, 1.0, -1.0)


def minimise(
    signed_rows: NDArray[np.float64], regularization: float, tilt: NDArray[np.float64]
) -> NDArray[np.float64]:
    """Return a point where Σ ln(1 + exp(−row·θ)) + λ‖θ‖²/2 + tilt·θ has almost no gradient.

    Newton's steps are judged by the gradient's norm, which the guarantee rests on. The objective's
    own value stops changing in floating point well before the gradient is small enough.
    """

    def gradient(point: NDArray[np.float64]) -> NDArray[np.float64]:
        pull = expit(-(signed_rows @ point)) @ signed_rows
        return np.asarray(regularization * point + tilt - pull)

    def hessian(point: NDArray[np.float64]) -> LinearOperator:
        probability = expit(signed_rows @ point)
        curvature = probability * (1 - probability)
        return LinearOperator(
            (len(point), len(point)),
            lambda v: (curvature * (signed_rows @ v)) @ signed_rows + regularization * v,
            dtype=np.float64,
        )

    point = np.zeros(len(tilt))
    for _ in range(_NEWTON_STEPS):
        slope = gradient(point)
        norm = np.linalg.norm(slope)
        # The other half pays for rounding in the gradient, and in the draws of the tilt.
        if norm <= _GRADIENT_TOLERANCE / 2:
            return point
        direction, _ = cg(hessian(point), slope, rtol=1e-3)
        length = 1.0
        while np.linalg.norm(gradient(point - length * direction)) > (1 - length / 4) * norm:
            length /= 2
        point = point - length * direction
    raise ArithmeticError("The solver did not converge, so no model was released.")
