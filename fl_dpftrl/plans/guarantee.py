"""The part of a plan that ε rests on: a matrix, a rule and a noise level."""

import math
from dataclasses import dataclass
from functools import cached_property

from fl_dpftrl import checks
from fl_dpftrl.aggregation.precision import precision_of
from fl_dpftrl.mechanisms.contract import Mechanism
from fl_dpftrl.rules.contract import Rule

# The shares of extra noise to try. The first is enough for nearly every run.
_SURCHARGES = [2.0**power for power in range(-14, -1)]


@dataclass(frozen=True, eq=False, repr=False)
class Guarantee:
    """It stores no ε. The rule derives that from the matrix that makes the noise."""

    mechanism: str
    noise_multiplier: float
    delta: float
    factorization: Mechanism
    rule: Rule
    _arguments: str

    @property
    def rounds(self) -> int:
        """The number of rounds that the budget covers."""
        return self.factorization.rounds

    @cached_property
    def sensitivity(self) -> float:
        """How far one unit can move everything that the run releases, in clipping norms."""
        return self.factorization.sensitivity(self.rule.limits, self.rounds).value

    @cached_property
    def epsilon(self) -> float:
        """The ε of the whole run. It is infinite when there is no noise."""
        return self.rule.epsilon(self.factorization, self.noise_multiplier, self.delta, self.rounds)

    def epsilon_after(self, rounds: int) -> float:
        """The ε of the first `rounds` rounds, if the models did not decide when to stop."""
        rounds = checks.whole("rounds", rounds, at_least=0, at_most=self.rounds)
        if rounds == 0:
            return 0.0
        spent = self.rule.epsilon(self.factorization, self.noise_multiplier, self.delta, rounds)
        return min(spent, self.epsilon)

    def multiplier_for(self, size: int) -> float:
        """The noise to add to `size` values a round: a little more, which pays for rounding.

        With and without a unit, the run is (ε₂, δ₂)-close to its twin in exact arithmetic. If the
        twins are (ε₁, δ₁)-close, the runs are (ε₁ + 2ε₂, δ₂ + e^ε₂·δ₁ + e^(ε₁ + ε₂)·δ₂)-close.
        """
        if not 0 < self.epsilon < math.inf:
            return self.noise_multiplier
        mu = precision_of(self.factorization).mu_of_one_value * math.sqrt(size * self.rounds)
        for extra in _SURCHARGES:
            log_delta = math.log(extra * self.delta / 4) - self.epsilon
            slip = mu * (mu / 2 + math.sqrt(-2 * log_delta))  # ε₂, by the Gaussian's tail bound.
            multiplier, delta = self.noise_multiplier * (1 + extra), self.delta * (1 - extra / 2)
            if delta := delta * math.exp(-slip):
                exact = self.rule.epsilon(self.factorization, multiplier, delta, self.rounds)
                if exact + 2 * slip <= self.epsilon:
                    return multiplier
        raise ValueError(
            f"Rounding in {self.rounds:,} rounds of {size:,} values would cost too much of "
            f"ε = {self.epsilon:g}. Use a larger ε, fewer rounds or fewer trained values."
        )
