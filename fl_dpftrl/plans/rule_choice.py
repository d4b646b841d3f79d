"""The arguments of `make_plan` that say who takes part, and the rule that they ask for."""

from dataclasses import dataclass
from typing import Any

from fl_dpftrl import checks
from fl_dpftrl.plans.designing import Design, Designer
from fl_dpftrl.privacy.participation import Participation
from fl_dpftrl.rules.grouped import UNITS, Grouped
from fl_dpftrl.rules.separated import Separated, trained_of

_RULES = ("separated", "cyclic", "sampled")
_MAX_COUNT = 10**12


@dataclass
class RuleChoice:
    rounds: int
    unit: str
    participation: str | None
    separation: int | None
    count: int | None
    population: int | None
    cohort: int | None
    holdout: float

    def __post_init__(self) -> None:
        if checks.choice("unit", self.unit, UNITS) == "node" and self.participation is None:
            self.participation = "separated"
        if self.participation is not None:
            checks.choice("participation", self.participation, _RULES)
        if self.count is not None:
            self.count = checks.whole("max_participations", self.count)
        if self._in_groups and (self.separation is not None or None in self._sizes_given):
            kind = 'unit="record"' if self.unit == "record" else 'participation="sampled"'
            raise ValueError(f"{kind} needs population and cohort, and takes no min_separation.")

    def design(self, designer: Designer) -> Design:
        """With no rule named, the better of those that can serve the other arguments."""
        designs, refusals = [], []
        for name in [self.participation] if self.participation else ["cyclic", "sampled"]:
            try:
                designs.append(self._design(name, designer))
            except ValueError as refusal:
                refusals.append(refusal)
        if not designs:
            raise refusals[0]
        return designer.least_error(designs)

    def arguments(self) -> dict[str, Any]:
        if not self._in_groups:
            limits = self._limits(cyclic=False)
            return {
                "min_separation": limits.min_separation,
                "max_participations": limits.max_participations,
                "participation": self.participation,
            }
        population, cohort = self._sizes()
        return {
            "min_separation": None,
            "max_participations": self.count,
            "participation": self.participation,
            "unit": self.unit,
            "population": population,
            "cohort": cohort,
        }

    @property
    def _in_groups(self) -> bool:
        return self.unit == "record" or self.participation == "sampled"

    @property
    def _sizes_given(self) -> tuple[int | None, int | None]:
        return self.population, self.cohort

    def _design(self, name: str, designer: Designer) -> Design:
        if not self._in_groups:
            limits = self._limits(name == "cyclic")
            nodes, each = (None, None) if self.cohort is None else self._sizes()
            return designer.unsampled(Separated(limits, "node", nodes, each, self.holdout))
        population, cohort = self._sizes()
        if name == "sampled":
            if self.count is not None:
                raise ValueError(
                    'participation="sampled" takes no max_participations: a limit would make one '
                    "coin depend on another."
                )
            return designer.sampled(self.unit, population, cohort, self.holdout)
        limits = self._fitted(self._trained(population) // cohort, name == "cyclic")
        rule = Grouped(limits, self.unit, population, cohort, self.holdout)
        rule.require_every_turn(self.rounds)
        return designer.unsampled(rule)

    def _limits(self, cyclic: bool) -> Participation:
        rounds, count, separation = self.rounds, self.count, self.separation
        if self._sizes_given != (None, None):
            if separation is not None:
                raise ValueError("Give min_separation, or population and cohort, but not both.")
            population, cohort = self._sizes()
            population = self._trained(population)
            if count is not None and count * population < rounds * cohort:
                raise ValueError(
                    f"{rounds:,} rounds with cohort={cohort:,} need {rounds * cohort:,} "
                    f"participations, and population={population:,} with max_participations="
                    f"{count:,} gives {count * population:,}. "
                    f"Use max_participations={-(-rounds * cohort // population):,}."
                )
            separation = population // cohort
        elif separation is None:
            separation = rounds if count in (None, 1) else 1
        return self._fitted(checks.whole("min_separation", separation, at_most=_MAX_COUNT), cyclic)

    def _fitted(self, separation: int, cyclic: bool) -> Participation:
        count = min(self.count or self.rounds, -(-self.rounds // separation))
        return Participation(separation, count, cyclic)

    def _sizes(self) -> tuple[int, int]:
        if None in self._sizes_given:
            raise ValueError("population and cohort go together: give both, or min_separation.")
        population = checks.whole("population", self.population, at_most=_MAX_COUNT)
        cohort = checks.whole("cohort", self.cohort)
        if cohort > population:
            raise ValueError(f"cohort={cohort:,} is more than population={population:,}.")
        if cohort > self._trained(population):
            raise ValueError(
                f"holdout={self.holdout:g} leaves {self._trained(population):,} of the population "
                f"to train, and cohort={cohort:,} is more than that."
            )
        return population, cohort

    def _trained(self, population: int) -> int:
        return int(trained_of(population, self.holdout))
