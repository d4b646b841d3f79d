"""The sensitivity of tree aggregation.

C has a row for each complete subtree, with ones on its leaves. No entry of CᵀC is negative, so the
squared sensitivity is the largest sum, over subtrees, of (the node's rounds in the subtree)².
Evenly spaced rounds do not maximise it. A recursion over subtrees does, since a stretch of rounds
constrains its neighbours only through how many rounds it uses and where its first and last lie.
"""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Generic, Protocol, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from fl_dpftrl.privacy.participation import Participation
from fl_dpftrl.privacy.sensitivity import Sensitivity

# In array entries, not in seconds, so that every machine gives the same plan.
_WORK_LIMIT = 120_000_000
_LARGEST_JOIN = 24_000_000
_WORK_PER_JOIN = 20_000


def tree_sensitivity(rounds: int, period: int, limits: Participation, released: int) -> Sensitivity:
    """For the first `released` of `rounds` rounds, with a new tree every `period` rounds."""
    # One method serves all of a run's rounds, so that the figure never falls.
    search = _search(rounds, period, limits) if limits.most_in(rounds) > 1 else None
    if search is not None:
        return Sensitivity(search.best(released))
    return Sensitivity.between(
        _evenly_spaced(released, period, limits), level_bound(released, period, limits)
    )


def level_bound(rounds: int, period: int, limits: Participation) -> int:
    """An upper bound that lets the node choose its rounds anew for each level of the tree.

    A sum of squares with a fixed total is largest when as many subtrees as possible are full.
    """
    total = 0
    for height in range(period.bit_length()):
        subtrees = rounds // period * (period >> height) + (rounds % period >> height)
        capacity = limits.most_in(1 << height)
        full, rest = divmod(min(limits.most_in(rounds), subtrees * capacity), capacity)
        total += full * capacity**2 + rest**2
    return total


def _evenly_spaced(rounds: int, period: int, limits: Participation) -> int:
    taken = np.arange(limits.most_in(rounds)) * min(limits.min_separation, rounds)
    offset = taken % period
    total = 0
    for height in range(period.bit_length()):
        first = offset >> height << height
        start = taken - offset + first
        complete = (first + (1 << height) <= period) & (start + (1 << height) <= rounds)
        total += int(np.sum(np.unique(start[complete], return_counts=True)[1] ** 2))
    return total


class _Stretch(Protocol):
    """The ways to take part in some consecutive rounds, each with its sum of squares so far."""

    @property
    def value(self) -> NDArray[np.float64]: ...

    def cost(self, later: Self) -> int:
        """About how many array entries `join` touches."""

    def join(self, later: Self, *, from_start: bool) -> Self:
        """This stretch and then `later`. With `from_start`, nothing will be put before them."""

    def under_root(self) -> Self:
        """With the square of one more subtree, which spans the whole stretch."""


@dataclass(frozen=True)
class _Separated:
    """Way i uses count[i] rounds, and leaves left[i] and right[i] rounds free at the two ends.

    More than b − 1 free rounds are of no use to a neighbour, and count as b − 1.
    """

    limits: Participation
    length: int
    count: NDArray[np.int64]
    left: NDArray[np.int64]
    right: NDArray[np.int64]
    value: NDArray[np.float64]

    @classmethod
    def unused(cls, limits: Participation) -> Self:
        zero = np.zeros(1, np.int64)
        return cls(limits, 0, zero, zero, zero, np.zeros(1))

    @classmethod
    def one_round(cls, limits: Participation) -> Self:
        free = np.array([min(1, limits.min_separation - 1), 0])
        return cls(limits, 1, np.array([0, 1]), free, free, np.zeros(2))

    def cost(self, later: Self) -> int:
        counts = self.limits.most_in(self.length + later.length) + 1
        lefts = len(np.union1d(self.left, later.left + self.length))
        rights = len(np.union1d(self.right + later.length, later.right))
        b = self.limits.min_separation
        return 8 * len(self.count) * len(later.count) + counts * min(lefts, b) * min(rights, b)

    def join(self, later: Self, *, from_start: bool) -> Self:
        enough = self.limits.min_separation - 1
        apart = self.right[:, None] + later.left >= enough
        apart |= (self.count == 0)[:, None] | (later.count == 0)
        i, j = np.nonzero(
            apart & (self.count[:, None] + later.count <= self.limits.max_participations)
        )
        left = np.where(self.count[i] == 0, self.length + later.left[j], self.left[i])
        right = np.where(later.count[j] == 0, self.right[i] + later.length, later.right[j])
        ways = _undominated(
            self.count[i] + later.count[j],
            np.minimum(left, 0 if from_start else enough),
            np.minimum(right, enough),
            self.value[i] + later.value[j],
        )
        return type(self)(self.limits, self.length + later.length, *ways)

    def under_root(self) -> Self:
        return replace(self, value=self.value + self.count**2)


def _undominated(
    count: NDArray[np.int64],
    left: NDArray[np.int64],
    right: NDArray[np.int64],
    value: NDArray[np.float64],
) -> tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.int64], NDArray[np.float64]]:
    """Drop each way for which another of the same count has as much room and as much value."""
    lefts, rights = np.flatnonzero(np.bincount(left)), np.flatnonzero(np.bincount(right))
    best = np.full((count.max() + 1, len(lefts) + 1, len(rights) + 1), -np.inf)
    np.maximum.at(best, (count, lefts.searchsorted(left), rights.searchsorted(right)), value)
    roomiest_first = best[:, ::-1, ::-1]
    for axis in (1, 2):
        np.maximum.accumulate(roomiest_first, axis=axis, out=roomiest_first)
    c, i, j = np.nonzero(best[:, :-1, :-1] > np.maximum(best[:, 1:, :-1], best[:, :-1, 1:]))
    return c, lefts[i], rights[j], best[c, i, j]


@dataclass(frozen=True)
class _Cyclic:
    """value[c, r] is the best for c rounds, all r modulo b from the start. It may skip cycles."""

    limits: Participation
    length: int
    value: NDArray[np.float64]

    @classmethod
    def unused(cls, limits: Participation) -> Self:
        return cls(limits, 0, np.zeros((1, limits.min_separation)))

    @classmethod
    def one_round(cls, limits: Participation) -> Self:
        value = np.zeros((2, limits.min_separation))
        value[1, 1:] = -np.inf
        return cls(limits, 1, value)

    def cost(self, later: Self) -> int:
        return self.value.size * (4 + len(later.value) // 10)

    def join(self, later: Self, *, from_start: bool) -> Self:
        value = np.full((len(self.value) + len(later.value), self.limits.min_separation), -np.inf)
        for count, row in enumerate(np.roll(later.value, self.length, axis=1)):
            rows = value[count : count + len(self.value)]
            np.maximum(rows, self.value + row, out=rows)
        length = self.length + later.length
        return type(self)(self.limits, length, value[: self.limits.most_in(length) + 1])

    def under_root(self) -> Self:
        return replace(self, value=self.value + np.arange(len(self.value))[:, None] ** 2)


_S = TypeVar("_S", bound=_Stretch)


class _TooMuchWorkError(Exception):
    pass


class _Search(Generic[_S]):
    """The recursion for one run. The first t rounds are a row of complete subtrees."""

    def __init__(self, unused: _S, one_round: _S, rounds: int, period: int) -> None:
        self._period = period
        self._limited, self._work = True, 0
        self._subtrees = [one_round.under_root()]
        for _ in range(1, period.bit_length()):
            half = self._subtrees[-1]
            self._subtrees.append(self._join(half, half, from_start=False).under_root())
        self._first = lru_cache(maxsize=24)(self._extend)
        self._restarts = {0: unused}
        for t in (*range(period, rounds, period), rounds):
            self._restarts[t] = self._first(t)
        self._limited = False  # Fewer rounds take one join each, of no longer stretches.

    def best(self, rounds: int) -> float:
        return float(self._first(rounds).value.max())

    def _extend(self, rounds: int) -> _S:
        if rounds in self._restarts:
            return self._restarts[rounds]
        leaves = (rounds - 1) % self._period + 1
        last = leaves & -leaves
        earlier = self._first(rounds - last)
        return self._join(earlier, self._subtrees[last.bit_length() - 1], from_start=True)

    def _join(self, earlier: _S, later: _S, *, from_start: bool) -> _S:
        if self._limited:
            cost = earlier.cost(later)
            self._work += _WORK_PER_JOIN + cost
            if cost > _LARGEST_JOIN or self._work > _WORK_LIMIT:
                raise _TooMuchWorkError
        return earlier.join(later, from_start=from_start)


@lru_cache(maxsize=4)
def _search(
    rounds: int, period: int, limits: Participation
) -> _Search[_Cyclic] | _Search[_Separated] | None:
    try:
        if limits.cyclic:
            return _Search(_Cyclic.unused(limits), _Cyclic.one_round(limits), rounds, period)
        return _Search(_Separated.unused(limits), _Separated.one_round(limits), rounds, period)
    except _TooMuchWorkError:
        return None
