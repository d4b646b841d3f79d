"""How much noise a plan leaves in one coordinate, in a round and over a stretch of rounds."""

import numpy as np

from fl_dpftrl.mechanisms.contract import Doubles
from fl_dpftrl.plans.plan import Plan

_MARKS = 20


class Variances:
    """In clipping norms squared. It streams unit vectors in place of the draws, round by round."""

    def __init__(self, plan: Plan) -> None:
        self._mechanism, self._scale = plan.factorization, plan.noise_multiplier**2
        self.stride = max(1, plan.rounds // _MARKS)
        """A stretch starts after a multiple of so many rounds, or after the last round so far."""
        self._columns: dict[tuple[int, int], int] = {}
        self._buffers, self._sum = np.zeros((self._mechanism.stored, 0)), np.zeros(0)
        self._rounds: list[float] = []
        self._sums = {0: self._sum}

    def of_rounds(self, last: int) -> Doubles:
        self._reach(last)
        return np.array([self._scale * square for square in self._rounds[:last]])

    def of_stretches(self, starts: list[int], last: int) -> Doubles:
        """Of the sums of the rounds after each start, up to `last`, which never falls."""
        self._reach(last, starts)
        gaps = [self._sum - self._widened(self._sums[start]) for start in starts]
        return self._scale * np.array([gap @ gap for gap in gaps])

    def _reach(self, last: int, kept: list[int] | None = None) -> None:
        for t in range(len(self._rounds), last):
            if t in (kept or ()) or t % self.stride == 0:
                self._sums[t] = self._sum
            self._mechanism.step(t, self._counted, np.zeros((len(self._buffers), 1)))
            self._buffers = self._widened(self._buffers)
            row = self._mechanism.step(t, self._unit, self._buffers)
            self._rounds.append(float(row @ row))
            self._sum = self._widened(self._sum) + row

    def _counted(self, server_round: int, index: int) -> Doubles:
        self._columns.setdefault((server_round, index), len(self._columns))
        return np.zeros(1)

    def _unit(self, server_round: int, index: int) -> Doubles:
        return np.eye(1, len(self._columns), self._columns[server_round, index]).ravel()

    def _widened(self, values: Doubles) -> Doubles:
        wide = np.zeros((*values.shape[:-1], len(self._columns)))
        wide[..., : values.shape[-1]] = values
        return wide
