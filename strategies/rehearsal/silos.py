"""What a rehearsal looks for in silos, which send their findings and no sum."""

from collections.abc import Iterator

from flwr.app import Message

from fl_dpftrl.silos import protocol
from fl_dpftrl.silos.sealing import Opener
from fl_dpftrl.strategies.config.settings import Settings
from fl_dpftrl.strategies.rehearsal.report import Finding
from fl_dpftrl.strategies.rehearsal.updates import unchanged_finding
from fl_dpftrl.strategies.rounds.operator_log import shortened, swamped
from fl_dpftrl.strategies.rounds.training_state import TrainingState

_LINES_OF_A_SILO, _LINE_LENGTH = 3, 600


class SiloInspector:
    def __init__(self, state: TrainingState, settings: Settings, opener: Opener) -> None:
        self._state, self._settings, self._opener = state, settings, opener
        self._warnings: list[Finding] = []
        self._unchanged: list[set[str]] = []

    def inspect(self, reply: Message) -> list[str]:
        try:
            found = protocol.read_rehearsal(reply, self._opener)
        except protocol.UnusableSumError as error:
            return [f"{shortened(str(error))}. Return what fl_dpftrl.silos.answer gives, as it is."]
        for line in _lines(found.warnings):
            self._warnings.append(Finding("warning", f"Node {reply.metadata.src_node_id}: {line}"))
        if not found.errors:
            self._unchanged.append(set(found.unchanged))
        return _lines(found.errors)

    def findings(self) -> Iterator[Finding]:
        yield from self._warnings
        keys = [slot.key for slot in self._state.layout.slots] if self._unchanged else []
        if unchanged := [key for key in keys if all(key in own for own in self._unchanged)]:
            yield unchanged_finding(unchanged)
        if warning := swamped(self._state, self._settings, self._settings.cohort):
            yield Finding("warning", warning)


def _lines(sentences: tuple[str, ...]) -> list[str]:
    return [shortened(sentence, _LINE_LENGTH) for sentence in sentences[:_LINES_OF_A_SILO]]
