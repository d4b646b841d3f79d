"""The results document's format: the keys that older ones lack, and how it holds a matrix."""

import base64
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fl_dpftrl.mechanisms.contract import Mechanism

FORMAT = 2
"""Format 1 did not count the replies that a strategy could use."""
SHOWN_ROUNDS = 100


def upgraded(results: Mapping[str, Any]) -> dict[str, Any]:
    """The document with every key that this version writes. Keys were only ever added."""
    if results.get("format") not in (1, FORMAT):
        raise ValueError(
            f"These results have format {results.get('format')!r}, and this version of fl-dpftrl "
            f"reads formats 1 and {FORMAT}."
        )
    added = {"metric": {"name": "accuracy", "minimize": False}, "baseline": None}
    runs = [upgraded_run(run) for run in results["runs"]]
    return {**added, "noising_matrices": {}, **results, "runs": runs}


def upgraded_run(run: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "metrics": {} if run["failure"] else {"accuracy": run["accuracy"]},
        "metrics_by_round": {"accuracy": run["accuracy_by_round"]},
        "client_errors": {"count": 0, "first": None},
        "usable_replies": None,
        "unusable_replies": None,
        "unusable_by_round": [],
        "chosen_by_round": None,
        "update_norm": None,
        "stop": None,
        "useless": "it failed" if run["failure"] else None,
        "sampled": run["strategy"].endswith("-sampled"),
        **run,
    }


def picture_of(mechanism: Mechanism) -> dict[str, Any]:
    """The noising matrix's first rows, relative to their largest entry, as JSON."""
    matrix = first_rows(mechanism, SHOWN_ROUNDS)
    packed = zlib.compress((matrix / np.abs(matrix).max()).astype("<f2").tobytes())
    return {
        "rounds": mechanism.rounds,
        "shape": list(matrix.shape),
        "float16_zlib_base64": base64.b64encode(packed).decode(),
    }


def matrix_in(picture: Mapping[str, Any]) -> NDArray[np.float64]:
    raw = zlib.decompress(base64.b64decode(picture["float16_zlib_base64"]))
    return np.frombuffer(raw, "<f2").astype(np.float64).reshape(picture["shape"])


def first_rows(mechanism: Mechanism, rounds: int) -> NDArray[np.float64]:
    """The noising matrix's first rows, with a column for each draw that they use.

    The whole matrix grows with the square of the rounds. Streaming unit vectors in place of the
    noise gives these rows alone.
    """
    rounds = min(rounds, mechanism.rounds)
    used = set()

    def record(t: int, index: int) -> NDArray[np.float64]:
        used.add((t, index))
        return np.zeros(1)

    buffers = np.zeros((mechanism.stored, 1))
    for t in range(rounds):
        mechanism.step(t, record, buffers)
    units = dict(zip(sorted(used), np.eye(len(used)), strict=True))

    def unit(t: int, index: int) -> NDArray[np.float64]:
        return np.array(units[t, index])

    buffers = np.zeros((mechanism.stored, len(used)))
    return np.array([np.array(mechanism.step(t, unit, buffers)) for t in range(rounds)])
