"""Between a `TrainingState` and a commit, which writes only the arrays that a round changed."""

from collections.abc import Collection, Iterable
from typing import Any

from flwr.app import Array
from numpy.typing import NDArray

from fl_dpftrl.aggregation.filtering import changed_rows
from fl_dpftrl.aggregation.noise import NoiseState
from fl_dpftrl.aggregation.randomness import derive
from fl_dpftrl.strategies.model.layout import Layout
from fl_dpftrl.strategies.run import caveats
from fl_dpftrl.strategies.run.settings import Settings
from fl_dpftrl.strategies.run.state import Released, TrainingState, history_of
from fl_dpftrl.strategies.storage.commit import Commit, Document

_TWO_SPELLINGS = (
    "A person whose id has several spellings, such as 'p7' and 'p7 ', or '7' and '007'. Version "
    "0.1 began this run and took each for a person. Each keeps its group, so ε holds for each "
    "spelling by itself."
)


def encode(
    state: TrainingState, stored: Collection[str]
) -> tuple[Document, dict[str, Iterable[NDArray[Any]]], list[str]]:
    """The header's entries, the files to write, and those of `stored` that still hold.

    `stored` names the files of the round before. It is empty where everything must be written.
    """
    layout = state.layout
    untrained, spans = layout.untrained(state.model), layout.rounded_spans
    matrices = {f"noise_{part}": noise.buffers for part, noise in state.noise.items()}
    matrices["moments"] = state.moments
    entries = {
        "round": state.round,
        "keys": list(state.model),
        "untrained_keys": list(untrained),
        "nonnegative_keys": [slot.key for slot in layout.slots if slot.nonnegative],
        "unrounded_spans": [(span.start, span.stop) for span in spans],
        "matrices": {name: (rows.shape, rows.dtype.str) for name, rows in matrices.items()},
        "clipping_norm": state.clipping_norm,
        "cohort_key": state.cohort_key.hex(),
        "noise_keys": {part: [k.hex() for k in noise.keys] for part, noise in state.noise.items()},
        "dither_keys": {part: [k.hex() for k in n.dithers] for part, n in state.noise.items()},
        "present": [identity.hex() for identity in state.history.present],
        "remarks": state.remarks,
        "notes": state.notes,
    }
    trained = (array.numpy() for key, array in state.model.items() if key not in untrained)
    new: dict[str, Iterable[NDArray[Any]]] = {"trained": trained}
    kept = []
    if spans:
        new["unrounded"] = [state.weights[span] for span in spans]
    if "untrained" in stored:
        kept.append("untrained")
    elif untrained:
        new["untrained"] = (state.model[key].numpy() for key in untrained)
    changed = changed_rows(state.plan.factorization, state.round - 1) if state.noise else []
    for matrix, rows in matrices.items():
        for place, row in enumerate(rows):
            name = f"{matrix}-{place}"
            if name in stored and matrix != "moments" and not changed[place]:
                kept.append(name)
            elif row.any():
                new[name] = [row]
    return entries, new, kept


def decode(commit: Commit, settings: Settings) -> TrainingState:
    header, released, model = commit.header, decode_released(commit), decode_model(commit)
    layout = Layout(model, settings.frozen_keys, header["nonnegative_keys"])
    weights = layout.flatten(model)
    for span, values in zip(header["unrounded_spans"], commit.arrays("unrounded"), strict=True):
        weights[slice(*span)] = values
    history, rounds = history_of(released.plan, released.notes), commit.rounds()
    for record in rounds:
        cohort = (bytes.fromhex(n) if isinstance(n, str) else n for n in record["cohort"])
        history.record(record["round"], cohort)
    history.present = [*map(bytes.fromhex, header.get("present", ()))] or history.present
    return TrainingState(
        plan=released.plan,  # Optimising again might give another matrix.
        arguments=commit.run["arguments"],
        layout=layout,
        round=released.rounds,
        model=model,
        weights=weights,
        moments=commit.matrix("moments"),
        clipping_norm=header["clipping_norm"],
        noise={part: _noise_state(commit, part) for part in header["noise_keys"]},
        cohort_key=bytes.fromhex(header["cohort_key"]),
        history=history,
        metrics={record["round"]: record["metrics"] for record in rounds if record["metrics"]},
        remarks=released.remarks,
        notes=released.notes,
    )


def _noise_state(commit: Commit, part: str) -> NoiseState:
    header, buffers = commit.header, commit.matrix(f"noise_{part}")
    dithers = header.get("dither_keys", {}).get(part, [""] * len(buffers))  # From format 3 on.
    keys = ((*map(bytes.fromhex, texts),) for texts in (header["noise_keys"][part], dithers))
    return NoiseState(header["round"], buffers, *keys)


def decode_released(commit: Commit) -> Released:
    remarks = {kind: tuple(sentences) for kind, sentences in commit.header["remarks"].items()}
    older = caveats.BEFORE_THE_GRID.format(commit.header["round"])
    if commit.run["format"] < 3 and commit.header["round"] and older not in remarks["not_covered"]:
        remarks["not_covered"] += (older,)
    # Before format 3 a run had no id, and held nobody out.
    notes = {"run": derive(commit.header["cohort_key"].encode(), "run").hex()[:32], "holdout": ""}
    plan, kept = commit.plan(), commit.header.get("notes", notes | {"first_spellings": True})
    if plan.unit == "record" and "notes" not in commit.header:
        remarks["not_covered"] += (_TWO_SPELLINGS,)
    return Released(plan, commit.header["round"], remarks, kept)


def decode_model(commit: Commit) -> dict[str, Array]:
    return {key: Array(values) for key, values in commit.model().items()}
