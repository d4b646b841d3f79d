"""The part of a plan that ε rests on: a matrix, a rule and a noise level."""

import math
from dataclasses import dataclass
from functools import cached_property

from fl_dpftrl import checks
from fl_dpftrl.aggregation.precision import precision_of
from fl_dpftrl.mechanisms.contract import Mechanism
from fl_dpftrl.mechanisms.independent import Independent
from fl_dpftrl.privacy.accounting import epsilon_for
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
    _statistics_mu: float = 0.0
    _scores_mu: float = 0.0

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
        """The ε of the whole run, with its statistics and scores. Without noise it is infinite."""
        return self._spent(self.rounds, statistics=True, scores=True)

    def epsilon_after(self, rounds: int) -> float:
        """The ε of any statistics and the first `rounds` rounds, unless the models made it stop."""
        rounds = checks.whole("rounds", rounds, at_least=0, at_most=self.rounds)
        return min(self._spent(rounds, statistics=True, scores=False), self.epsilon)

    def _spent(self, rounds: int, *, statistics: bool, scores: bool) -> float:
        """Everyone is in the statistics. A unit then either trains or is scored."""
        beside = self._statistics_mu if statistics else 0.0
        held_out = epsilon_for(math.hypot(beside, self._scores_mu if scores else 0.0), self.delta)
        if not rounds:
            return held_out
        multiplier = self.noise_multiplier
        return max(
            held_out, self.rule.epsilon(self.factorization, multiplier, self.delta, rounds, beside)
        )

    def _multiplier_for(self, size: int, carried: float = 0.0) -> float:
        """The noise to add to `size` values a round: a little more, which pays for rounding.

        With and without a unit, the run is (ε₂, δ₂)-close to its twin in exact arithmetic. If the
        twins are (ε₁, δ₁)-close, the runs are (ε₁ + 2ε₂, δ₂ + e^ε₂·δ₁ + e^(ε₁ + ε₂)·δ₂)-close.
        `carried` is the length of any sum that goes through the mechanism's arithmetic too.
        """
        if not 0 < self.epsilon < math.inf:
            return self.noise_multiplier
        precision, sums = precision_of(self.factorization), carried / self.noise_multiplier
        mu = precision.mu_of(size * self.rounds) + precision.earlier * sums * math.sqrt(self.rounds)
        for extra in _SURCHARGES:
            log_delta = math.log(extra * self.delta / 4) - self.epsilon
            slip = mu * (mu / 2 + math.sqrt(-2 * log_delta))  # ε₂, by the Gaussian's tail bound.
            multiplier, delta = self.noise_multiplier * (1 + extra), self.delta * (1 - extra / 2)
            if delta := delta * math.exp(-slip):
                exact = self.rule.epsilon(
                    self.factorization, multiplier, delta, self.rounds, self._statistics_mu
                )
                if exact + 2 * slip <= self.epsilon:
                    return multiplier
        raise ValueError(
            f"Rounding in {self.rounds:,} rounds of {size:,} values would cost too much of "
            f"ε = {self.epsilon:g}. Use a larger ε, fewer rounds or fewer trained values."
        )

    def _question_noise(self, kind: str, share: float, size: int) -> float:
        """The noise for a vector of norm 1, at a share of the budget of "statistics" or "scores".

        It pays for rounding in the noise as above, and by a thousandth for rounding in the sums.
        """
        mu = {"statistics": self._statistics_mu, "scores": self._scores_mu}[kind] * math.sqrt(share)
        mu -= 2 * precision_of(Independent(1)).mu_of(size)
        if not mu > 1e-9:
            raise ValueError(f"The plan has no budget, or too little, for {kind}.")
        return (1 + 2.0**-10) / mu
