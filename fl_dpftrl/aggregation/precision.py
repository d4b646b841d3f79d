"""What finite precision does to a mechanism's noise. guarantee.md has the argument.

All sizes are in standard deviations of one draw.
"""

import math
from dataclasses import dataclass
from functools import lru_cache

from fl_dpftrl.mechanisms.contract import Mechanism
from fl_dpftrl.privacy.participation import Participation

_STEPS_IN_A_DEVIATION = 256


def grid_for(deviation: float) -> float:
    """The power of two that noisy values are rounded to, for fresh noise of this size."""
    return float(2.0 ** round(math.log2(deviation) - math.log2(_STEPS_IN_A_DEVIATION)))


@dataclass(frozen=True)
class Precision:
    stored_step: float
    """Float32 holds its multiples exactly, out to 16 standard deviations of any stored noise."""
    own: float
    earlier: float

    def mu_of(self, values: int) -> float:
        """A run of so many values is within this μ of the same run in exact arithmetic."""
        return (self.own + self.earlier) * math.sqrt(values)


@lru_cache(maxsize=8)
def precision_of(mechanism: Mechanism) -> Precision:
    rounds, terms = mechanism.rounds, max(mechanism.stored, mechanism.lookback)
    # A round's noise, and each stored row, is a mean of differences of two running sums.
    spread = 2 * math.sqrt(mechanism.row_errors().max())
    # An error that follows the round's own draw moves the edges of a cell of the grid.
    own = 2.0**-37 * spread / mechanism.fresh_noise
    # One that follows earlier draws moves the mean, and C spreads it over the later rounds.
    column = mechanism.sensitivity(Participation(rounds, 1), rounds).value
    earlier = 2.0**-51 * (terms + 16) * math.sqrt(terms * rounds) * spread * column
    return Precision(2.0 ** (math.ceil(math.log2(16 * spread)) - 24), own, earlier)
