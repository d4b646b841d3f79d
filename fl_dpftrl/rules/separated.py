"""The separated and cyclic rules. Their ε holds for the worst rounds that the limits allow."""

import math
from dataclasses import dataclass, field
from typing import Any, ClassVar

from fl_dpftrl import checks
from fl_dpftrl.mechanisms.contract import Mechanism
from fl_dpftrl.privacy.accounting import Releases, epsilon_for, mu_for
from fl_dpftrl.privacy.participation import Participation
from fl_dpftrl.rules import wording
from fl_dpftrl.rules.turns import Turns


@dataclass(frozen=True)
class Separated:
    """`population` and `cohort` are only what the plan was made for, if that is known."""

    limits: Participation
    unit: str
    population: int | None = field(default=None, compare=False)
    cohort: int | None = field(default=None, compare=False)
    secret: ClassVar[bool] = False

    def __post_init__(self) -> None:
        if (self.population, self.cohort) != (None, None):
            checks.whole("cohort", self.cohort, at_most=checks.whole("population", self.population))

    @property
    def turns(self) -> Turns | None:
        return None

    @property
    def name(self) -> str:
        return "cyclic" if self.limits.cyclic else "separated"

    def releases(self, mechanism: Mechanism, multiplier: float, rounds: int) -> Releases:
        """All the rounds together are one Gaussian release."""
        sensitivity = mechanism.sensitivity(self.limits, rounds).value
        return Releases(sensitivity / multiplier if multiplier else math.inf)

    def epsilon(self, mechanism: Mechanism, multiplier: float, delta: float, rounds: int) -> float:
        return epsilon_for(self.releases(mechanism, multiplier, rounds).mu, delta)

    def calibrate(self, mechanism: Mechanism, epsilon: float, delta: float) -> float:
        return self.releases(mechanism, 1.0, mechanism.rounds).mu / mu_for(epsilon, delta)

    def words(self, mechanism: Mechanism, multiplier: float, delta: float) -> dict[str, Any]:
        return wording.counted(self.releases(mechanism, multiplier, mechanism.rounds).mu)
