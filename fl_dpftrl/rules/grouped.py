"""The rules of fixed groups that take turns: whole groups in a silo, or a secret sample of each."""

import math
from dataclasses import dataclass, field
from typing import Any, ClassVar

from fl_dpftrl.mechanisms.contract import Mechanism
from fl_dpftrl.privacy import amplification
from fl_dpftrl.privacy.accounting import Releases, epsilon_for
from fl_dpftrl.privacy.participation import Participation
from fl_dpftrl.rules import wording
from fl_dpftrl.rules.separated import Separated, trained_of
from fl_dpftrl.rules.turns import Turns

UNITS = ("node", "record")


@dataclass(frozen=True)
class Grouped(Separated):
    """Every unit of the round's group takes part, so its rounds are `min_separation` apart.

    `population` and `cohort` set the number of groups, and the divisor. ε does not rest on them.
    """

    population: int = field()
    cohort: int = field()

    @property
    def turns(self) -> Turns:
        return Turns(self.limits.min_separation, 1.0)

    def releases(self, mechanism: Mechanism, multiplier: float, rounds: int) -> Releases:
        self.require_every_turn(mechanism.rounds)
        return super().releases(mechanism, multiplier, rounds)

    def _words(self, mu: float) -> dict[str, Any]:
        return wording.grouped(mu) | {"population": self.population, "cohort": self.cohort}

    def require_every_turn(self, rounds: int) -> None:
        count, turns = self.limits.max_participations, -(-rounds // self.limits.min_separation)
        if count < turns:
            raise ValueError(
                f"max_participations={count:,} cannot be enforced: nothing counts a {self.unit}'s "
                f"rounds, and its group has {turns:,} turns. Leave it out, or use fewer rounds or "
                "a smaller cohort."
            )


@dataclass(frozen=True)
class Sampled(Grouped):
    """Each unit of the round's group is taken on its own coin, and who was taken stays secret.

    With b groups, a unit's turns are b rounds apart. If C has at most b bands, each turn moves its
    own b rows of C·G, by at most C's longest column, and only if that turn's coin came up. So t
    rounds are as private as ⌈t / b⌉ Poisson-sampled Gaussian releases.
    """

    secret: ClassVar[bool] = True

    @property
    def name(self) -> str:
        return "sampled"

    @property
    def turns(self) -> Turns:
        groups = self.limits.min_separation
        return Turns(groups, groups * self.cohort / trained_of(self.population, self.holdout))

    def releases(self, mechanism: Mechanism, multiplier: float, rounds: int) -> Releases:
        self.require_every_turn(mechanism.rounds)
        turns = self.turns
        if getattr(mechanism, "bands", math.inf) > turns.groups:
            raise ValueError(f"Sampling needs a banded matrix of at most {turns.groups:,} bands.")
        longest = mechanism.sensitivity(Participation(turns.groups, 1), mechanism.rounds).value
        mu = longest / multiplier if multiplier else math.inf
        return Releases(mu, turns.probability, -(-rounds // turns.groups))

    def epsilon(
        self, mechanism: Mechanism, multiplier: float, delta: float, rounds: int, beside: float = 0
    ) -> float:
        whole = self.releases(mechanism, multiplier, mechanism.rounds)
        # Counts above 256 are rounded up to eight bits, so that a long run asks for few of them.
        count = -(-rounds // self.turns.groups)
        count += -count % (1 << max(count.bit_length() - 8, 0))
        return amplification.epsilon_of_first(count, whole, delta, beside)

    def calibrate(self, mechanism: Mechanism, epsilon: float, delta: float, beside: float) -> float:
        unit = self.releases(mechanism, 1.0, mechanism.rounds)
        mu = amplification.mu_for(epsilon, delta, unit.probability, unit.count, beside)
        multiplier = unit.mu / mu
        step = 1e-6
        while self.epsilon(mechanism, multiplier, delta, mechanism.rounds, beside) > epsilon:
            multiplier, step = multiplier * (1 + step), 4 * step
        return multiplier

    def words(
        self, mechanism: Mechanism, multiplier: float, delta: float, beside: float, other: float
    ) -> dict[str, Any]:
        whole = self.releases(mechanism, multiplier, mechanism.rounds)
        known = amplification.unamplified(amplification.with_gaussian(whole, beside), delta)
        return wording.sampled(self.unit, max(known, epsilon_for(other, delta))) | {
            "population": self.population,
            "cohort": self.cohort,
            "bands": self.turns.groups,
            "sampling_probability": whole.probability,
        }
