"""What every rule provides."""

from typing import Any, Protocol

from fl_dpftrl.mechanisms.contract import Mechanism
from fl_dpftrl.privacy.accounting import Releases
from fl_dpftrl.privacy.participation import Participation
from fl_dpftrl.rules.turns import Turns


class Rule(Protocol):
    """A frozen value. A selection enforces the very `limits` and `turns` that it accounts for."""

    @property
    def name(self) -> str:
        """What `make_plan` calls it."""

    @property
    def limits(self) -> Participation:
        """The sets of rounds that one unit can be chosen in."""

    @property
    def unit(self) -> str:
        """What the guarantee hides: a "node", or a "record" with all that share its id."""

    @property
    def population(self) -> int | None: ...

    @property
    def cohort(self) -> int | None: ...

    @property
    def holdout(self) -> float:
        """The share of the units that never train."""

    @property
    def secret(self) -> bool:
        """Whether ε rests on nobody learning who was drawn, or how many."""

    @property
    def turns(self) -> Turns | None:
        """The groups and coins, for a rule that chooses without a history."""

    def releases(self, mechanism: Mechanism, multiplier: float, rounds: int) -> Releases:
        """Gaussian releases that reveal at least as much as the first `rounds` ≥ 1 rounds."""

    def epsilon(
        self, mechanism: Mechanism, multiplier: float, delta: float, rounds: int, beside: float = 0
    ) -> float:
        """The ε of the first `rounds` ≥ 1 rounds, and of one Gaussian release with μ = `beside`."""

    def calibrate(self, mechanism: Mechanism, epsilon: float, delta: float, beside: float) -> float:
        """The least noise multiplier, or a little more, that keeps both within `epsilon`."""

    def words(
        self, mechanism: Mechanism, multiplier: float, delta: float, beside: float, other: float
    ) -> dict[str, Any]:
        """The rule's entries in the privacy statement. `other` is the μ of a held-out unit."""
