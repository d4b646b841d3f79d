"""What follows from a plan and a consortium's file. The server and each silo read them alike."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from fl_dpftrl import checks
from fl_dpftrl.aggregation.precision import precision_of
from fl_dpftrl.mechanisms import OWN_MATRIX
from fl_dpftrl.plans.plan import Plan
from fl_dpftrl.silos.consortium import wording
from fl_dpftrl.silos.consortium.shares import Sharing, row_length
from fl_dpftrl.silos.folder.membership import Consortium
from fl_dpftrl.silos.protocol import most_units

_TREE = "a tree releases several sums a round, and a silo sends one"
_REFUSED = {
    "tree": _TREE,
    "tree-plain": _TREE,
    "prefix": "each silo would send running sums, with more noise than any other mechanism",
    OWN_MATRIX: "no bound on a silo's own rounding is tested for a matrix of your own",
}
_MOST_ROUNDING = 2.0**-30
# The margin for rounding grows with the plan's sizes, and must stay far inside float64's range.
_MOST_PEOPLE = 10**10


@dataclass(frozen=True)
class Terms:
    plan: Plan
    consortium: Consortium

    def __post_init__(self) -> None:
        plan = self.plan
        if plan.unit != "record" or not plan.noise_multiplier or plan.epsilon == float("inf"):
            raise ValueError('A consortium needs a plan with unit="record", and with noise.')
        if not plan.epsilon > 0:
            raise ValueError("A consortium needs a plan whose ε is above 0, to pay for rounding.")
        checks.whole("A consortium's population", plan.population, at_most=_MOST_PEOPLE)
        reason = _REFUSED.get(plan.mechanism)
        if not reason and precision_of(plan.factorization).earlier > _MOST_ROUNDING:
            reason = "its matrix would amplify a silo's own rounding too much"
        if reason:
            raise ValueError(
                f"A consortium cannot run mechanism={plan.mechanism!r}, since {reason}. Use auto, "
                "independent, blt, banded, banded-inverse or dense."
            )

    def units(self, kind: str) -> int:
        """How many the plan expects in all silos together, for a round or a question."""
        return int((self.plan.cohort if kind == "round" else self.plan.population) or 1)

    def noise(self, kind: str, share: float, size: int) -> float:
        """What a roster's honest shares add up to. It pays for the rounding in every silo."""
        values = size * len(self.consortium.keys)
        if kind != "round":
            return self.plan._question_noise(kind, share, values)
        return self.plan._multiplier_for(values, most_units(self.units(kind)) * self._row_length)

    def sharing(self, kind: str, share: float, size: int, roster: int) -> Sharing:
        """Its grid rests on the plan's own figures, which no accountant's rounding can change."""
        reach, noise = most_units(self.units(kind)), self.plan.noise_multiplier
        if kind != "round":
            noise = self.plan._question_noise(kind, share, 0)
        length = self._row_length / 4 if kind == "round" else 1.0
        return Sharing.of(size, noise, roster, self.consortium.colluders, reach * length)

    def statement(self, seeded: bool) -> dict[str, Any]:
        """The silo's own copy. The server's has more lines, on its own arguments."""
        statement = self.plan.statement()
        assumed = [wording.trust(self.consortium), *statement["assumptions"][1:]]
        uncovered = [*wording.NOT_COVERED_IN_A_CONSORTIUM, *[wording.SEEDED] * seeded]
        return statement | {
            "server_is_trusted": False,
            "assumptions": [*assumed, *wording.IN_A_CONSORTIUM],
            "not_covered": [*statement["not_covered"], *uncovered],
        }

    @cached_property
    def _row_length(self) -> float:
        return row_length(self.plan.factorization)
