"""Tree aggregation: a noisy sum for every complete subtree over the rounds.

A running sum adds the estimates of the subtrees that its binary digits name. The plain estimate of
a subtree is its own noisy sum. Honaker's online estimate also averages in those of its two halves.
"""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from fl_dpftrl import checks
from fl_dpftrl.mechanisms.contract import Doubles, Draw
from fl_dpftrl.privacy.participation import Participation
from fl_dpftrl.privacy.sensitivity import Sensitivity
from fl_dpftrl.privacy.sensitivity.tree import tree_sensitivity


@dataclass(frozen=True)
class Tree:
    """A tree for every `period` rounds. `draw(t, h)` is for the subtree of height h up to t."""

    rounds: int
    period: int
    honaker: bool
    lookback: ClassVar[int] = 0

    def __post_init__(self) -> None:
        checks.whole("period", self.period, at_most=self.rounds)

    @property
    def stored(self) -> int:
        """One finished left half for each height that has a parent."""
        return self.period.bit_length() - 1

    @property
    def fresh_noise(self) -> float:
        return self._weight(self.stored)

    def sensitivity(self, limits: Participation, released: int) -> Sensitivity:
        return tree_sensitivity(self.rounds, self.period, limits, released)

    def row_errors(self) -> Doubles:
        leaves = np.arange(1, self.period + 1)
        within = np.zeros(self.period)
        for height in range(self.stored + 1):
            within += (leaves >> height & 1) * self._weight(height)
        finished, t = np.divmod(np.arange(self.rounds), self.period)
        return np.asarray(finished * within[-1] + within[t])

    def noising_matrix(self) -> Doubles:
        first_draw = np.cumsum([0, *(self._height(t) + 1 for t in range(self.rounds))])
        matrix = np.zeros((self.rounds, first_draw[-1]))

        def add_estimate(row: Doubles, end: int, height: int, share: float) -> None:
            row[first_draw[end] + height] += share * self._weight(height)
            if self.honaker and height > 0:
                for half_end in (end, end - (1 << height - 1)):
                    add_estimate(row, half_end, height - 1, share * (1 - self._weight(height)))

        for t, row in enumerate(matrix):
            add_estimate(row, t, self._height(t), 1.0)
            for height in range(self._height(t)):
                add_estimate(row, t - (1 << height), height, -1.0)
        return matrix

    def step(self, t: int, draw: Draw, buffers: Doubles) -> Doubles:
        top = self._height(t)
        estimate = draw(t, 0 if self.honaker else top)
        if self.honaker:
            for height in range(1, top + 1):
                own = draw(t, height)
                own *= self._weight(height)
                estimate += buffers[height - 1]
                estimate *= 1 - self._weight(height)
                estimate += own
        if top < self.stored:
            buffers[top] = estimate
        # The new subtree takes the place of the smaller ones in the running sum.
        for replaced in buffers[:top]:
            estimate -= replaced
        return estimate

    def _height(self, t: int) -> int:
        """Of the largest subtree that round t completes."""
        leaves = t % self.period + 1
        return (leaves & -leaves).bit_length() - 1

    def _weight(self, height: int) -> float:
        """The share of a subtree's own draw in its estimate, and also the estimate's variance."""
        return 1 / (2 - 0.5**height) if self.honaker else 1.0
