"""The separated and cyclic rules. Their ε holds for the worst rounds that the limits allow."""

import math
from dataclasses import dataclass, field
from typing import Any, ClassVar

from fl_dpftrl import checks
from fl_dpftrl.mechanisms.contract import Mechanism
from fl_dpftrl.privacy.accounting import Releases, epsilon_for, mu_for, remainder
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
    holdout: float = 0.0
    secret: ClassVar[bool] = False

    def __post_init__(self) -> None:
        checks.real("holdout", self.holdout, at_least=0, below=1)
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

    def epsilon(
        self, mechanism: Mechanism, multiplier: float, delta: float, rounds: int, beside: float = 0
    ) -> float:
        return epsilon_for(
            math.hypot(self.releases(mechanism, multiplier, rounds).mu, beside), delta
        )

    def calibrate(self, mechanism: Mechanism, epsilon: float, delta: float, beside: float) -> float:
        left = remainder(mu_for(epsilon, delta), beside)
        return self.releases(mechanism, 1.0, mechanism.rounds).mu / left

    def words(
        self, mechanism: Mechanism, multiplier: float, delta: float, beside: float, other: float
    ) -> dict[str, Any]:
        trained = math.hypot(self.releases(mechanism, multiplier, mechanism.rounds).mu, beside)
        return self._words(max(trained, other))

    def _words(self, mu: float) -> dict[str, Any]:
        return wording.counted(mu)


def trained_of(population: int, holdout: float) -> float:
    """Rounded, so that 30% of 1,000 leave 700 and not a hair less."""
    return round((1 - holdout) * population, 6)
