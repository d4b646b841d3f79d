"""Whether almost nobody contributes, told from a noised count.

A run in which half the cohort contributes is healthy. Each round tests the stretches that end with
it, and all the tests of a run together stop a healthy one less than once in 10,000.
"""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy import special

from fl_dpftrl.parts.norms import Contributors
from fl_dpftrl.plans.plan import Plan
from fl_dpftrl.steering.variances import Variances

LATE_SHARE = 0.005
_HEALTHY, _ALMOST_NOBODY, _FALSE_ALARMS = 0.5, 0.2, 1e-4
_EARLY_ROUNDS, _MOST_OF_THE_RUN, _MOST_OF_A_ROUND, _MOST_OF_THE_ROOM = 10, 0.05, 0.4, 0.8
# In standard deviations: for finding a dead run in the early rounds, and for knowing a live one.
_POWER, _ALIVE = 3.0, 3.0


@dataclass(frozen=True)
class Watch:
    """`marks` has a line for each start of a stretch: its round, and since then the sums of the
    noised counts over the cohort, of the shares' roots, and of the shares.
    """

    early_share: float
    early_until: int
    marks: list[list[float]]
    alive: bool = False
    """Whether updates other than zeros have been seen. From then on, zeros count too."""
    excess: float = 1.0
    """The most that a round's noise has exceeded the plan's, in variance."""
    found: float | None = None
    """The share of the cohort that contributed, once that is known to be too small."""

    @classmethod
    def after(
        cls, server_round: int, plan: Plan, cohort: int, excess: float, room: float = 1.0
    ) -> Self:
        """The early share is the least that finds a dead run in time, unless that costs much.

        `room` is the share that the user's own parts leave.
        """
        rounds = min(_EARLY_ROUNDS, plan.rounds)
        noise = plan.noise_multiplier**2 * excess * plan.factorization.row_errors()[rounds - 1]
        most = min(
            _MOST_OF_A_ROUND, _MOST_OF_THE_ROOM * room, _MOST_OF_THE_RUN * plan.rounds / rounds
        )
        shares = np.geomspace(LATE_SHARE, 4 * most, 60)
        doubt = _doubt(plan, cohort, noise, rounds * shares) + _POWER * math.sqrt(noise) / cohort
        enough = shares[_HEALTHY * rounds * np.sqrt(shares) >= doubt]
        share = min(float(enough[0]), most) if len(enough) else LATE_SHARE
        return cls(share, server_round + rounds, [[server_round, 0, 0, 0]], excess=excess)

    def part(self, server_round: int) -> Contributors:
        early = server_round <= self.early_until and not self.alive
        return Contributors(self.early_share if early else LATE_SHARE, strict=not self.alive)

    def told(
        self,
        server_round: int,
        count: float | None,
        plan: Plan,
        cohort: int,
        variances: Variances,
        excess: float,
    ) -> Self:
        """After a round that released `count`, or that was void."""
        share = 0.0 if count is None else self.part(server_round).share
        excess = max(excess, self.excess)
        marks = np.add(self.marks, [0, count or 0, math.sqrt(share), share])
        starts, counts, roots, shares = marks.T
        noise = excess * variances.of_stretches(starts.astype(int).tolist(), server_round)
        least = np.minimum(
            _HEALTHY * roots - _doubt(plan, cohort, noise, shares), _ALMOST_NOBODY * roots
        )
        found = float(min(counts[counts < least] / roots[counts < least], default=math.inf))
        seen = counts[0] - _ALIVE * math.sqrt(noise[0]) / cohort > _ALMOST_NOBODY * roots[0]
        new = [[server_round, 0, 0, 0]] * (server_round % variances.stride == 0)
        return replace(
            self,
            marks=marks.tolist() + new,
            alive=self.alive or bool(seen),
            excess=excess,
            found=None if found == math.inf else max(found, 0.0),
        )


def _doubt(plan: Plan, cohort: int, noise: float | np.ndarray, shares: np.ndarray) -> np.ndarray:
    """How far a healthy stretch may fall short. Its count varies at most as Poisson's does."""
    tests = plan.rounds * min(plan.rounds, 41)
    deviation = np.sqrt(noise + _HEALTHY * cohort * shares) / cohort
    return np.asarray(-special.ndtri(_FALSE_ALARMS / tests) * deviation)
