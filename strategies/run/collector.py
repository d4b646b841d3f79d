"""What every collector provides: a request, and the way from its replies to one bounded sum."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from flwr.app import RecordDict

from fl_dpftrl.mechanisms.contract import Doubles, Floats
from fl_dpftrl.strategies.run.caveats import Caveats
from fl_dpftrl.strategies.run.state import TrainingState
from fl_dpftrl.strategies.selection.contract import Cohort

_PROBLEMS_KEPT = 3


class Reply(NamedTuple):
    """A node's first reply. Where there is none to use, `content` is a text that says why."""

    node: int | str
    content: RecordDict | str


class Sums(NamedTuple):
    """Over the units: their clipped updates, and their parts' rows, before any scaling."""

    update: Floats
    parts: Doubles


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
    not_covered: str | None = None
    """What the replies add to the statement."""

    def reject(self, node: int | str, reason: str) -> None:
        """Note why a reply counts as zero. The reason may be a client's own text."""
        if len(self.problems) < _PROBLEMS_KEPT:
            self.problems.append((node, reason))


class Collection(Protocol):
    """One attempt at a round."""

    @property
    def config(self) -> Mapping[str, Any]:
        """Our entries in the request's config."""

    def collect(self, replies: Iterable[tuple[int | str, RecordDict]], tally: Tally) -> Sums:
        """No unit moves the sums by more than its own vector. Few replies are held at a time."""


class Collector(Protocol):
    @property
    def caveats(self) -> Caveats:
        """Who is trusted, and what else follows from the way that replies travel."""

    def working_bytes(self, state: TrainingState) -> int:
        """The most memory that `collect` takes."""

    def open(self, state: TrainingState, cohort: Cohort) -> Collection: ...
