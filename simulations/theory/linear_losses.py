"""The game of the `regret` and `batching` studies: linear losses over the unit disc."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from fl_dpftrl.online import FTRL, OGD, BatchOGD

DIM = 2

Learner = FTRL | OGD | BatchOGD


def gradient_sequences(horizon: int) -> dict[str, NDArray[np.float64]]:
    """Return sequences of unit gradients that are hard in different ways."""
    steps = np.arange(horizon)
    angles = {
        # Punishes a learner that moves slowly.
        "constant": np.zeros(horizon),
        # Punishes one that cannot unlearn.
        "reversing": np.pi * (steps >= horizon // 4),
        # Punishes one that chases the last gradient, and hides a weak drift of 1/8 in the noise.
        "alternating": np.arccos(1 / 8) * (-1.0) ** steps,
    }
    return {name: np.column_stack([np.cos(a), np.sin(a)]) for name, a in angles.items()}


def average_regret(learner: Learner, gradients: NDArray[np.float64]) -> float:
    """Return the mean loss of the learner's points, less that of the disc's best fixed point."""
    points = np.empty_like(gradients)
    for step, gradient in enumerate(gradients):
        points[step] = learner.predict()
        learner.update(gradient)
    best = -np.linalg.norm(gradients.sum(axis=0))
    return float((np.vdot(points, gradients) - best) / len(gradients))


def regrets(make: Callable[..., Learner], horizon: int, seeds: range) -> list[list[float]]:
    """Return the regret of a new learner for each sequence (the rows) and each seed.

    A seed plays the sequence and its mirror image. The two have the same expected regret, and luck
    in one is bad luck in the other, so their mean varies far less than that of two seeds.
    """

    def play(gradients: NDArray[np.float64], seed: int) -> float:
        return average_regret(make(dim=DIM, radius=1.0, clipping_norm=1.0, seed=seed), gradients)

    return [
        [(play(gradients, seed) + play(-gradients, seed)) / 2 for seed in seeds]
        for gradients in gradient_sequences(horizon).values()
    ]
