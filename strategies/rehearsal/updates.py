"""What a rehearsal looks for in the models that nodes return."""

import hashlib
import math
import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from flwr.app import Array, RecordDict

from fl_dpftrl.strategies.model.key_patterns import a_few
from fl_dpftrl.strategies.model.layout import UnusableReplyError
from fl_dpftrl.strategies.rehearsal.report import Finding
from fl_dpftrl.strategies.run.operator_log import FAR_BELOW_THE_NORM, shortened, swamped
from fl_dpftrl.strategies.run.state import TrainingState
from fl_dpftrl.strategies.transport.messages import arrays_of

_TIES_SHOWN = 3
_SAME_ARRAYS = (
    "Return the arrays that were sent, under the same keys and in the same shapes. The functions "
    "arrays(model) and load(model, arrays) in fl_dpftrl.frameworks see to that."
)


class UpdateInspector:
    needs_all = False

    def __init__(self, state: TrainingState) -> None:
        self._state, self.nodes = state, 5
        self.config: dict[str, Any] = {"server-round": 1, "clipping_norm": state.clipping_norm}
        self._sent = state.layout.read(state.model)
        self._norms: list[float] = []
        self._changed: set[str] = set()
        # Of every value that an array has had: arrays with equal digests have stayed identical.
        self._digests = {
            slot.key: hashlib.sha256(sent.data)
            for slot, sent in zip(state.layout.slots, self._sent, strict=True)
        }

    def inspect(self, node: int | str, reply: RecordDict) -> list[str]:
        layout = self._state.layout
        try:
            arrays = arrays_of(reply)
            if differences := self._differences(arrays):
                return [f"{'; '.join(differences)}. {_SAME_ARRAYS}"]
            trained = layout.read(arrays)
        except UnusableReplyError as error:
            return [f"The reply is unusable: {shortened(str(error))}. {_SAME_ARRAYS}"]
        with np.errstate(all="ignore"):
            norms = {
                slot.key: float(np.linalg.norm(np.subtract(new, old, dtype=np.float64)))
                for slot, new, old in zip(layout.slots, trained, self._sent, strict=True)
            }
        if broken := [key for key, norm in norms.items() if not math.isfinite(norm)]:
            return [
                f"There is NaN or infinity in {a_few(broken)}. Check the node's data, or lower its "
                "learning rate."
            ]
        self._norms.append(math.hypot(*norms.values()))
        self._changed |= {key for key, norm in norms.items() if norm}
        for slot, values in zip(layout.slots, trained, strict=True):
            self._digests[slot.key].update(values.data)
        return []

    def findings(self) -> Iterator[Finding]:
        if not self._norms:
            return
        if not self._changed:
            yield Finding(
                "error",
                "No node changed any array, so the run would release noise alone. Check that the "
                "ClientApp trains, and returns the trained arrays.",
            )
            return
        if unchanged := [key for key in self._digests if key not in self._changed]:
            yield unchanged_finding(unchanged)
        ties = defaultdict(list)
        for key, digest in self._digests.items():
            if key in self._changed:
                ties[digest.digest()].append(key)
        for keys in [keys for keys in ties.values() if len(keys) > 1][:_TIES_SHOWN]:
            yield Finding(
                "warning",
                f"The arrays {a_few(keys)} stay identical, so they seem to be one tied weight. "
                "Each copy would get other noise, and their difference would use up the clipping "
                "norm. Send it once, as arrays(model) in fl_dpftrl.frameworks does.",
            )
        yield from self._of_the_norms()

    def _differences(self, arrays: Mapping[str, Array]) -> list[str]:
        model, slots = self._state.model, self._state.layout.slots
        kinds = {
            "The model has no": [key for key in arrays if key not in model],
            "The reply lacks": [slot.key for slot in slots if slot.key not in arrays],
            "These differ in shape:": [
                f"{slot.key} is {tuple(arrays[slot.key].shape)}, not {slot.shape}"
                for slot in slots
                if slot.key in arrays and tuple(arrays[slot.key].shape) != slot.shape
            ],
        }
        return [f"{words} {a_few(keys)}" for words, keys in kinds.items() if keys]

    def _of_the_norms(self) -> Iterator[Finding]:
        limit, median = self._state.clipping_norm, statistics.median(self._norms)
        if "choices" in self._state.notes:
            return
        seen = (
            f"The updates have norms from {min(self._norms):.3g} to {max(self._norms):.3g}, and "
            f"the clipping norm is {limit:.3g}."
        )
        if median < FAR_BELOW_THE_NORM * limit:
            yield Finding(
                "warning",
                f"{seen} The noise grows with the clipping norm, so lower that to about "
                f"{median:.1g} or less. A round figure gives away little of the nodes' data.",
            )
        elif median > limit:
            yield Finding(
                "note",
                f"{seen} Most are clipped, which is good: clipping_norm × server_learning_rate "
                "then sets the size of the step.",
            )
        else:
            yield Finding("note", f"{seen} That fits, and a smaller clipping norm would work too.")
        signal = self._state.cohort * min(median / limit, 1)
        if warning := swamped(self._state, signal):
            yield Finding("warning", warning)


def unchanged_finding(keys: list[str]) -> Finding:
    return Finding(
        "warning",
        f"No node changed {a_few(keys)}. If training never changes these, they would only collect "
        "noise: name them in frozen_keys, or do not send them. An array that starts to move only "
        "after the first step, such as LoRA's A matrix, must stay.",
    )
