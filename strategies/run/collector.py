"""What every collector provides: a request, and the way from its replies to one bounded sum."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeAlias

from flwr.app import RecordDict

from fl_dpftrl.mechanisms.contract import Doubles, Floats
from fl_dpftrl.parts.contract import Part
from fl_dpftrl.parts.vector import Vector
from fl_dpftrl.strategies.run.caveats import Caveats
from fl_dpftrl.strategies.run.state import TrainingState
from fl_dpftrl.strategies.selection.contract import Cohort

Config: TypeAlias = Mapping[str, Any]

_PROBLEMS_KEPT = 3


@dataclass(frozen=True)
class Question:
    """In place of a round: parts alone, for a `share` of the budget of "statistics" or "scores"."""

    kind: str
    number: int
    share: float
    vector: Vector[Part]
    task: str = ""


class Reply(NamedTuple):
    """A node's first reply. Where there is none to use, `content` is a text that says why."""

    node: int | str
    content: RecordDict | str


class Sums(NamedTuple):
    """Over the units: their clipped updates, and their parts' rows, before any scaling."""

    update: Floats
    parts: Doubles
    noise: float = 0.0
    """In a question's vector, if the replies brought their own."""
    excess: float = 1.0
    """How many times the plan's variance such noise has."""
    void: bool = False
    """The round has no sums, and moves nothing."""


@dataclass
class Tally:
    """For the operator alone: these depend on private data, and get no noise."""

    on_usable: Callable[[int | str, Mapping[str, object]], None] | None = None
    """Hears of each usable reply with its metrics, for users who have opted in to those."""
    usable: int = 0
    clipped: int | None = None
    """None where the replies do not say what was clipped."""
    clipped_norms: float = 0.0
    problems: list[tuple[int | str, str]] = field(default_factory=list)
    not_numbers: set[str] = field(default_factory=set)
    """The private metrics for which some usable reply had no single number."""
    not_covered: str | None = None
    """What the replies add to the statement."""

    def reject(self, node: int | str, reason: str) -> None:
        """Note why a reply counts as zero. The reason may be a client's own text."""
        if len(self.problems) < _PROBLEMS_KEPT:
            self.problems.append((node, reason))


class Collection(Protocol):
    """One attempt at a round or a question."""

    @property
    def config(self) -> Config:
        """The request's: the user's entries, and then ours."""

    @property
    def node_ids(self) -> Sequence[int]:
        """Whom to send it to."""

    def collect(self, replies: Iterable[tuple[int | str, RecordDict]], tally: Tally) -> Sums:
        """No unit moves the sums by more than its own vector. Few replies are held at a time."""


class Collector(Protocol):
    @property
    def caveats(self) -> Caveats:
        """Who is trusted, and what else follows from the way that replies travel."""

    @property
    def adds_noise(self) -> bool:
        """Whether the server must. If not, a sum is a row of C·G with its noise."""

    def working_bytes(self, state: TrainingState) -> int:
        """The most memory that `collect` takes."""

    def open(
        self, state: TrainingState, cohort: Cohort, config: Config, question: Question | None = None
    ) -> Collection: ...
