"""The files of a state folder, and one commit of them, checked as it is read.

    run.json           the format's version and the fixed arguments; written once
    stored-plan.json   the plan, with its matrix; written once
    rounds.jsonl       a line for each round, appended
    NAME.ROUND.arrays  NumPy arrays, one after another; written in that round and never changed
    commit.json        the header: the round, the keys, and which of the above belong to it

Replacing commit.json is the commit. It holds the digests of the other files, and its own.
"""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from fl_dpftrl.files import checked
from fl_dpftrl.files.checked import digest_of
from fl_dpftrl.plans import plan_file
from fl_dpftrl.plans.plan import Plan

Document: TypeAlias = dict[str, Any]

FORMAT = 3
RUN, PLAN, ROUNDS, HEADER = "run.json", "stored-plan.json", "rounds.jsonl", "commit.json"
FORMAT_1_COMMIT = "commit.npz"
FORMER_RUN = "former run.json"
ARRAY_FILE = re.compile(r"[\w-]+\.(?P<round>\d+)\.arrays")


class DamagedFolderError(ValueError):
    pass


def damaged(file: Path, how: str = "does not match its checksum") -> DamagedFolderError:
    return DamagedFolderError(
        f"The state folder is damaged: {file} {how}. Nothing was changed. "
        "Restore the whole folder from a backup: a new folder would spend the budget again."
    )


@dataclass(frozen=True, repr=False)
class Commit:
    """Each method reads only the files that it needs."""

    path: Path
    run: Document
    header: Document

    def plan(self) -> Plan:
        data = (self.path / PLAN).read_bytes()
        self.check(PLAN, digest_of(data))
        return plan_file.loads(data, str(self.path / PLAN), Plan)

    def rounds(self) -> list[Document]:
        with open(self.path / ROUNDS, "rb") as file:
            lines = file.read(self.header["rounds_bytes"]).splitlines(keepends=True)
        digest = ""
        for line in lines:
            digest = chained(digest, line)
        self.check(ROUNDS, digest)
        return [json.loads(line) for line in lines]

    def model(self) -> dict[str, NDArray[Any]]:
        keys, untrained = self.header["keys"], set(self.header["untrained_keys"])
        trained_arrays, others = iter(self.arrays("trained")), iter(self.arrays("untrained"))
        return {key: next(others if key in untrained else trained_arrays) for key in keys}

    def matrix(self, name: str) -> NDArray[Any]:
        """Each row has a file of its own, unless it is still zero."""
        matrix = np.zeros(*self.header["matrices"][name])
        for place in range(len(matrix)):
            for row in self.arrays(f"{name}-{place}"):
                matrix[place] = row
        return matrix

    def arrays(self, name: str) -> list[NDArray[Any]]:
        if name not in self.header["files"]:
            return []
        file_name, digest = self.header["files"][name]
        if (arrays := checked.read_arrays(self.path / file_name, digest)) is None:
            raise damaged(self.path / file_name)
        return arrays

    def check(self, name: str, digest: str) -> None:
        digests = self.header["digests"]
        # An upgrade replaces the header first, and run.json after it.
        if digest != digests[name] and (name, digest) != (RUN, digests.get(FORMER_RUN)):
            raise damaged(self.path / name)


def unsealed(data: bytes, file: Path) -> Document:
    if (header := checked.unsealed(data)) is None:
        raise damaged(file)
    return header


def chained(digest: str, line: bytes) -> str:
    """A digest that grows with a file, at a cost that does not."""
    return digest_of(digest.encode() + line)


def is_state_file(name: str) -> bool:
    fixed_names = (RUN, PLAN, ROUNDS, HEADER, FORMAT_1_COMMIT)
    return name in fixed_names or ARRAY_FILE.fullmatch(name) is not None
