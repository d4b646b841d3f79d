"""What a rehearsal looks for in silos, which send their findings and no sum."""

from collections.abc import Iterator
from dataclasses import replace

from flwr.app import RecordDict

from fl_dpftrl.aggregation.randomness import new_key
from fl_dpftrl.silos import protocol
from fl_dpftrl.silos.folder.membership import Consortium
from fl_dpftrl.strategies.collectors.consortium import requests
from fl_dpftrl.strategies.collectors.consortium.roll import STRANGER, Greeting
from fl_dpftrl.strategies.collectors.silo_sums import SiloSums
from fl_dpftrl.strategies.rehearsal.report import Finding
from fl_dpftrl.strategies.rehearsal.updates import unchanged_finding
from fl_dpftrl.strategies.run.operator_log import shortened, swamped
from fl_dpftrl.strategies.run.state import TrainingState
from fl_dpftrl.strategies.selection.contract import Cohort

_LINES_OF_A_SILO, _LINE_LENGTH = 3, 600


class ConsortiumInspector:
    """A silo says only whether it would accept the run. The rest goes to its own log."""

    needs_all = True

    def __init__(self, consortium: Consortium, state: TrainingState) -> None:
        call = replace(requests.greeting(consortium, state, None), rehearsal=True)
        self._state, self._greeting = state, Greeting(consortium, call)
        self.nodes, self.config = len(consortium.keys), self._greeting.call.entries()
        self._seen: set[str] = set()

    def inspect(self, node: int | str, reply: RecordDict) -> list[str]:
        if not (member := self._greeting.member(reply)):
            return [f"It answered, but {STRANGER}."]
        if member.name in self._seen:
            return [f"The key of {member.name} is on two nodes. Stop one of them."]
        self._seen.add(member.name)
        return []

    def findings(self) -> Iterator[Finding]:
        yield Finding(
            "note",
            "Whether a silo's records give gradients is in that silo's own log alone, on the lines "
            "with 'Rehearsal'. Ask each silo to read them before the run.",
        )
        if warning := swamped(self._state, self._state.cohort):
            yield Finding("warning", warning)


class SiloInspector:
    needs_all = True

    def __init__(self, silos: int, state: TrainingState) -> None:
        sums = SiloSums(silos).open(state, Cohort((), 0), {})
        self._state, self._opener, self.nodes = state, sums.opener, silos
        self.config = replace(sums.request, group_key=new_key(None), rehearsal=True).entries()
        self._warnings: list[Finding] = []
        self._unchanged: list[set[str]] = []

    def inspect(self, node: int | str, reply: RecordDict) -> list[str]:
        try:
            found = protocol.read_rehearsal(reply, self._opener)
        except protocol.UnusableSumError as error:
            return [f"{shortened(str(error))}. Return what fl_dpftrl.silos.answer gives, as it is."]
        for line in _lines(found.warnings):
            self._warnings.append(Finding("warning", f"Node {node}: {line}"))
        if not found.errors:
            self._unchanged.append(set(found.unchanged))
        return _lines(found.errors)

    def findings(self) -> Iterator[Finding]:
        yield from self._warnings
        keys = [slot.key for slot in self._state.layout.slots] if self._unchanged else []
        if unchanged := [key for key in keys if all(key in own for own in self._unchanged)]:
            yield unchanged_finding(unchanged)
        if warning := swamped(self._state, self._state.cohort):
            yield Finding("warning", warning)


def _lines(sentences: tuple[str, ...]) -> list[str]:
    return [shortened(sentence, _LINE_LENGTH) for sentence in sentences[:_LINES_OF_A_SILO]]
