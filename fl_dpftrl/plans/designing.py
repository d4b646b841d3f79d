"""From checked arguments to a mechanism, a rule and a noise level. A plan certifies the result."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fl_dpftrl.mechanisms import MECHANISMS, matrix
from fl_dpftrl.mechanisms.contract import Mechanism
from fl_dpftrl.mechanisms.design import auto, banded, sampling
from fl_dpftrl.mechanisms.design.named import DESIGNS
from fl_dpftrl.mechanisms.design.objective import Objective, Problem
from fl_dpftrl.mechanisms.independent import Independent
from fl_dpftrl.mechanisms.toeplitz import most_bands
from fl_dpftrl.privacy import amplification
from fl_dpftrl.privacy.accounting import epsilon_for, mu_for, remainder
from fl_dpftrl.privacy.participation import Participation
from fl_dpftrl.rules.contract import Rule
from fl_dpftrl.rules.grouped import Sampled
from fl_dpftrl.rules.separated import trained_of

MAX_SAMPLED_ROUNDS = 100_000


@dataclass(frozen=True)
class Design:
    name: str
    factorization: Mechanism
    rule: Rule
    noise_multiplier: float
    statistics_mu: float
    scores_mu: float


@dataclass(frozen=True)
class Designer:
    """What was asked for, apart from the rule. `own` is a user's matrix."""

    objective: Objective
    delta: float
    epsilon: float | None
    noise_multiplier: float | None
    name: str
    own: NDArray[Any] | None
    max_buffers: int | None
    bands: int | None
    restart_every: int | None
    statistics: float

    def unsampled(self, rule: Rule) -> Design:
        rounds = self.objective.rounds
        self._require_taker("bands", self.bands)
        self._require_taker("restart_every", self.restart_every)
        problem = Problem(rounds, rule.limits, self.objective, self.bands, self.restart_every)
        if self.own is not None:
            return self._calibrated(self.name, matrix.from_array(self.own, rounds), rule)
        if self.name == "auto":
            return self._calibrated(*auto.choose(problem, self.max_buffers), rule)
        return self._calibrated(self.name, DESIGNS[self.name](problem), rule)

    def sampled(self, unit: str, population: int, cohort: int, holdout: float) -> Design:
        rounds = self.objective.rounds
        if self.name not in ("auto", "independent", "banded"):
            raise ValueError(
                'participation="sampled" needs mechanism auto, independent or banded, and it is '
                f"{self.name}. Sampling is proved to help only with a banded matrix."
            )
        if rounds > MAX_SAMPLED_ROUNDS:
            raise ValueError(
                f'participation="sampled" is limited to {MAX_SAMPLED_ROUNDS:,} rounds, and rounds '
                f'is {rounds:,}. Use participation="separated" with mechanism="blt".'
            )
        self._require_taker("restart_every", self.restart_every)
        bands = self._bands(int(trained_of(population, holdout)), cohort)
        turns = -(-rounds // bands)
        if self.delta < (least := amplification.least_delta(turns)):
            raise ValueError(
                f"delta={self.delta:g} is too small for this sampled plan: below {least:g}, "
                'rounding hides what sampling gains. Use participation="separated".'
            )
        rule = Sampled(Participation(bands, turns, cyclic=True), unit, population, cohort, holdout)
        if bands == 1 and self.name != "banded":
            return self._calibrated("independent", Independent(rounds), rule)
        # Only the longest column counts here, so a shorter one would waste budget.
        return self._calibrated("banded", banded.level(self.objective, bands), rule)

    def least_error(self, designs: list[Design]) -> Design:
        """The first design, unless a later one has less error, or as much at a smaller ε."""

        def rank(design: Design) -> tuple[float, float]:
            mechanism, multiplier = design.factorization, design.noise_multiplier
            error = multiplier**2 * auto.squared_error(mechanism, self.objective)
            epsilon = design.rule.epsilon(mechanism, multiplier, self.delta, mechanism.rounds)
            # Single precision keeps rounding from deciding a tie.
            return float(np.float32(math.log(error))) if error else -math.inf, epsilon

        return min(designs, key=rank) if len(designs) > 1 else designs[0]

    def _bands(self, population: int, cohort: int) -> int:
        rounds, epsilon = self.objective.rounds, self.epsilon
        if self.name == "independent":
            self._require_taker("bands", self.bands)
            return 1
        limits = {
            f"population={population:,} with cohort={cohort:,}": population // cohort,
            f"rounds={rounds:,}": most_bands(rounds),
        }
        if self.name == "auto" and self.max_buffers is not None:
            limits[f"max_buffers={self.max_buffers:,}"] = self.max_buffers + 1
        cause, most = min(limits.items(), key=lambda limit: limit[1])
        if self.bands is not None:
            if min(self.bands, rounds) > most:
                raise ValueError(f"bands={self.bands:,} is too many: {cause} allows {most:,}.")
            return min(self.bands, rounds)
        if epsilon is None:
            raise ValueError(
                "noise_multiplier needs bands in a sampled plan, since the same multiplier gives "
                "each number of bands another ε. Give epsilon, or bands."
            )
        if self.statistics:  # About what is left for training.
            epsilon = epsilon_for(
                math.sqrt(1 - self.statistics) * mu_for(epsilon, self.delta), self.delta
            )
        return sampling.best_bands(self.objective, most, cohort / population, epsilon, self.delta)

    def _calibrated(self, name: str, factorization: Mechanism, rule: Rule) -> Design:
        """Statistics take their share of the μ² of one Gaussian release at the plan's ε."""
        multiplier, delta, share = self.noise_multiplier, self.delta, self.statistics
        if self.epsilon is not None:
            whole = mu_for(self.epsilon, delta)
            beside = math.sqrt(share) * whole
            multiplier = rule.calibrate(factorization, self.epsilon, delta, beside)
        elif multiplier and (share or rule.holdout):
            spent = partial(rule.epsilon, factorization, multiplier, delta, factorization.rounds)
            beside = math.sqrt(share / (1 - share)) * mu_for(max(spent(), 1e-6), delta)
            whole = max(mu_for(max(spent(beside), 1e-6), delta), beside)
        else:
            infinite = (math.inf if asked else 0.0 for asked in (share, rule.holdout))
            return Design(name, factorization, rule, multiplier or 0.0, *infinite)
        scores = remainder(whole, beside) if rule.holdout else 0.0
        return Design(name, factorization, rule, multiplier, beside, scores)

    def _require_taker(self, option: str, value: int | None) -> None:
        takers = [key for key, own in MECHANISMS.items() if own == option]
        if value is not None and self.name not in takers:
            raise ValueError(
                f"{option} needs mechanism {' or '.join(takers)}, and it is {self.name}."
            )
