"""The memory and the disk that a run needs."""

from collections.abc import Iterable
from dataclasses import dataclass

from rich.filesize import decimal

from fl_dpftrl.aggregation.filtering import rows_kept
from fl_dpftrl.aggregation.noise import changed_buffers
from fl_dpftrl.strategies.run.collector import Collector
from fl_dpftrl.strategies.run.state import TrainingState
from fl_dpftrl.strategies.selection.history import Identity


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


def footprint(
    state: TrainingState, collector: Collector, counted: Iterable[Identity] = ()
) -> Footprint:
    """`counted` is what a round stores of its cohort."""
    mechanism, copy = state.plan.factorization, state.weights.nbytes
    model = sum(len(array.data) for array in state.model.values())
    untrained = sum(map(len, state.layout.untrained(state.model).values()))
    unrounded = sum(state.weights[span].nbytes for span in state.layout.rounded_spans)
    rewritten = model - untrained + unrounded + state.moments.nbytes
    record = sum(2 * len(node) + 4 if isinstance(node, bytes) else 22 for node in counted)
    commit = rewritten + sum(changed_buffers(mechanism, 0)) * copy + record
    # Under a secret rule the first round alone lists nodes.
    records = record * (1 if state.plan.rule.secret else state.plan.rounds)
    kept = mechanism.stored if collector.adds_noise else rows_kept(mechanism)
    noise = kept * copy
    return Footprint(
        memory=model + copy + collector.working_bytes(state) + state.moments.nbytes + noise,
        disk=untrained + rewritten + noise + commit + records,
        commit=commit,
        noise_copies=kept,
    )
