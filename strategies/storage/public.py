"""What a state folder may show: progress, plan and model. Nothing here locks it or has a secret."""

import hashlib
import json
import logging
import math
import zipfile
from collections.abc import Callable, Collection, Iterator, Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from fl_dpftrl.files import durable
from fl_dpftrl.files.lock import LOCK_FILES, read_holder
from fl_dpftrl.plans.plan import Plan
from fl_dpftrl.questions.card import model_card
from fl_dpftrl.questions.scores import Scores
from fl_dpftrl.questions.statistics import Statistics
from fl_dpftrl.strategies.run.caveats import with_remarks
from fl_dpftrl.strategies.run.queries import digest_of_model
from fl_dpftrl.strategies.run.state import results_of
from fl_dpftrl.strategies.storage.commit import Commit, Document, is_state_file
from fl_dpftrl.strategies.storage.encoding import decode_released
from fl_dpftrl.strategies.storage.reading import read_commit

T = TypeVar("T")
log = logging.getLogger("flwr.dpftrl")


def read_plan(folder: Path) -> tuple[Plan, int]:
    """The stored plan, and the number of rounds that are released."""
    return _read(folder, lambda commit: (commit.plan(), commit.header["round"]))


def read_status(folder: Path) -> Document:
    progress, stored_format, time = _read(
        folder, lambda commit: (_progress(commit), commit.run["format"], commit.header["time"])
    )
    holder = read_holder(folder)
    # The versions that wrote format 1 leave no note, and trying their lock could turn one away.
    unknown = stored_format == 1 and not holder and not progress["finished"]
    return progress | {
        "last_commit": datetime.fromtimestamp(time, UTC).isoformat(),
        "held": None if unknown else holder is not None,
        "holder": holder and {"pid": holder["pid"], "host": holder["host"]},
        "waiting": holder and holder["waiting"],
    }


def export_model(folder: Path, out: Path) -> tuple[Document, list[Path]]:
    """Write the last released model to `out`. Return its statement, and the files beside it."""
    if out.is_dir():
        raise ValueError(f"{out} is a folder. Name a file, such as {out / 'model.npz'}.")
    if out.parent.resolve() == folder.resolve() and (
        is_state_file(out.name) or out.name in LOCK_FILES
    ):
        raise ValueError(f"{out} is one of the state folder's own files. Choose another name.")
    stem = out.name.removesuffix(".npz") or out.name
    beside, twin = (out.with_name(stem + end) for end in (".statement.json", ".npz"))
    if (twin := out.with_name(stem) if twin == out else twin).is_file():
        raise ValueError(f"{out} would share its statement with {twin}. Choose another name.")
    model, report, notes = _read(
        folder, lambda commit: (commit.model(), _progress(commit), decode_released(commit).notes)
    )
    if not model:
        raise ValueError(f"The run in {folder} has only asked questions, and has no model yet.")
    _check_keys(model)
    out.parent.mkdir(parents=True, exist_ok=True)
    with durable.replacing(out, 0o666) as file:
        # Not np.savez, which takes the keys "file" and "allow_pickle" for its own arguments.
        with zipfile.ZipFile(file, "w") as archive:
            for key, values in model.items():
                with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                    np.save(member, values, allow_pickle=False)
        file.seek(0)
        report["model_sha256"] = hashlib.file_digest(file, "sha256").hexdigest()
        # First, so that a kill never leaves a model beside a smaller ε than its own.
        with durable.replacing(beside, 0o666) as statement_file:
            statement_file.write(json.dumps(report, indent=2, ensure_ascii=False).encode() + b"\n")
    return report, [beside, *_export_answers(out.with_name(stem), model, report, notes)]


def _export_answers(
    stem: Path, model: Mapping[str, NDArray[Any]], report: Document, notes: Mapping[str, Any]
) -> Iterator[Path]:
    """The statistics that silos encode with, the scores, and the model card. Stale ones go."""
    statistics = next(reversed(results_of(notes, "statistics")), None)
    digest = digest_of_model(model)
    scores = [
        {"of_this_model": each["model"] == digest, **each["scores"]}
        for call in results_of(notes, "scores")
        for each in call
    ]
    titles = {True: "Scores of this model", False: "Scores of another model"}
    titled = [(titles[own["of_this_model"]], Scores.of_json(own)) for own in scores]
    texts = {
        ".statistics.json": statistics and json.dumps(statistics, indent=2),
        ".scores.json": scores and json.dumps(scores, indent=2),
        ".card.html": model_card(report, statistics and Statistics.of_json(statistics), titled),
    }
    for end, text in texts.items():
        path = stem.with_name(stem.name + end)
        if not text:
            path.unlink(missing_ok=True)
            continue
        with durable.replacing(path, 0o666) as file:
            file.write(text.encode(errors="backslashreplace"))
        yield path


def _check_keys(keys: Collection[str]) -> None:
    for key in keys:
        if zipfile.ZipInfo(member := f"{key}.npy").filename != member or member in keys:
            raise ValueError(
                f"NumPy could not read the key {key!r} back from an .npz file of this model. "
                "Take the model from strategy.arrays instead."
            )


def _progress(commit: Commit) -> Document:
    header, plan = commit.header, commit.plan()
    if header["round"] == plan.rounds and commit.run["format"] > 1:
        _warn_of_leftovers(commit)
    epsilon = decode_released(commit).epsilon
    return {
        "rounds_done": header["round"],
        "rounds": plan.rounds,
        "finished": header["round"] == plan.rounds,
        "epsilon_spent": epsilon if math.isfinite(epsilon) else None,
        "delta": plan.delta,
        "statement": with_remarks(header["statement"], header["remarks"]),
    }


def _warn_of_leftovers(commit: Commit) -> None:
    """A kill just after the last commit leaves old noise in a folder that looks safe to keep."""
    used = {file for file, _ in commit.header["files"].values()}
    old = [file for file in commit.path.glob("*.arrays") if file.name not in used]
    if old and not read_holder(commit.path):
        log.warning(
            "%s still holds secret noise, because the run was killed as it ended. Start the run "
            "once more, which deletes that and sends nothing.",
            commit.path,
        )


def _read(folder: Path, use: Callable[[Commit], T]) -> T:
    found = read_commit(folder, use)
    if found is None:
        raise ValueError(f"{folder} holds no run. Give the folder that was passed as state_dir.")
    return found
