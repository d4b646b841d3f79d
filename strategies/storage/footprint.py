"""The memory and the disk that a run needs."""

import errno
import logging
import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from rich.filesize import decimal

from fl_dpftrl.aggregation.noise import changed_buffers
from fl_dpftrl.strategies.rounds.roster import Identity
from fl_dpftrl.strategies.rounds.training_state import TrainingState
from fl_dpftrl.strategies.storage.encoding import rounded_spans, untrained_arrays

log = logging.getLogger("flwr.dpftrl")

# The sum and the replies that are being added to it, as benchmarks/memory.py measures them.
_COPIES_IN_A_ROUND = 4
# For the header, and for the blocks that small files leave partly empty.
_SPARE_BYTES = 1 << 20


@dataclass(frozen=True)
class Footprint:
    """Bytes at the run's peak. `commit` is what one commit writes beside the last."""

    memory: int
    disk: int
    commit: int
    noise_copies: int

    def describe(self, with_folder: bool) -> str:
        disk = f", and {decimal(self.disk)} of disk" if with_folder else ""
        return (
            f"The run will reach about {decimal(self.memory)} of memory for its arrays{disk}. "
            f"Copies of the trained arrays that the noise keeps: {self.noise_copies:,}."
        )


def footprint(state: TrainingState, counted: Iterable[Identity] = ()) -> Footprint:
    """For any state of the run. `counted` is what a round stores of its cohort."""
    mechanism, copy = state.plan.factorization, state.weights.nbytes
    model = sum(len(array.data) for array in state.model.values())
    untrained = sum(map(len, untrained_arrays(state).values()))
    unrounded = sum(state.weights[span].nbytes for span in rounded_spans(state.layout))
    rewritten = model - untrained + unrounded + state.moments.nbytes
    record = sum(2 * len(node) + 4 if isinstance(node, bytes) else 22 for node in counted)
    commit = rewritten + sum(changed_buffers(mechanism, 0)) * copy + record
    # Under a secret rule a node is listed once, when it is first seen.
    records = record * (1 if state.plan.rule.secret else state.plan.rounds)
    noise = mechanism.stored * copy
    working = (1 + _COPIES_IN_A_ROUND + (not state.layout.lossless)) * copy
    return Footprint(
        memory=model + working + state.moments.nbytes + noise,
        disk=untrained + rewritten + noise + commit + records,
        commit=commit,
        noise_copies=mechanism.stored,
    )


def check_resources(
    state: TrainingState, counted: Iterable[Identity], folder: Path | None, report: bool
) -> None:
    """Refuse a round whose commit would not fit. With `report`, log what the whole run needs."""
    if not (folder or report):
        return
    needs = footprint(state, counted)
    if report:
        log.info("%s", needs.describe(with_folder=folder is not None))
    # Some mounted stores give no size at all.
    if not (folder and (usage := shutil.disk_usage(folder)).total):
        return
    if usage.free < (room := needs.commit + _SPARE_BYTES):
        raise OSError(
            errno.ENOSPC,
            f"Round {state.round + 1} was not sent: its commit needs {decimal(room)} in {folder}, "
            f"and the disk has {decimal(usage.free)} free. Make room, and start again.",
        )
    if report:
        growth = needs.disk - sum(file.stat().st_size for file in folder.glob("*.arrays"))
        if usage.free < growth:
            log.warning(
                "The state folder will grow by about %s, and its disk has %s free. The run will "
                "stop when a round no longer fits, and can go on once there is room.",
                *(decimal(growth), decimal(usage.free)),
            )
