"""Finished runs on disk, one file each, so that an interrupted study goes on where it stopped."""

import hashlib
import json
import os
import shutil
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fl_dpftrl.simulations.studies.formats import FORMAT, upgraded_run
from fl_dpftrl.simulations.studies.settings import Study

# These say which runs there are, or how they are shown. Any other may change a run's result.
_NOT_INPUTS = ("strategy", "epsilon", "seed", "seeds", "tune", "metric", "minimize", "save_models")
_MODEL = ".not-private.npz"
_WARNING = """These models are NOT private, whatever ε their names give. Do not publish them.
A study's seed is in its results, and whoever knows the seed can remove the noise.
For a private model, train with the row's settings and without a seed.
"""


def inputs_of(study: Study) -> dict[str, Any]:
    """The settings that may change a run's result."""
    return {name: value for name, value in asdict(study).items() if name not in _NOT_INPUTS}


class SavedRuns:
    """A run's file is named by a hash of all that decides its result, so none is ever stale.

    That includes the packages' versions, so a run that another version saved is left as it is.
    With no folder, nothing is kept.
    """

    def __init__(self, out: Path | None) -> None:
        self._out = out
        if out is not None:
            (out / "runs").mkdir(parents=True, exist_ok=True)

    def find(self, inputs: dict[str, Any], with_model: bool = False) -> dict[str, Any] | None:
        if self._out is None or not (path := self._path(inputs, ".json")).exists():
            return None
        if with_model and not self._path(inputs, _MODEL).exists():
            return None
        try:
            stored = json.loads(path.read_bytes())
            version = stored["format"]
            if version in (1, FORMAT):
                return upgraded_run(stored["run"])
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(f"{path} is damaged. Delete it to repeat that run.") from error
        raise ValueError(f"{path} has format {version!r}, and this version reads 1 and {FORMAT}.")

    def keep(
        self, inputs: dict[str, Any], run: dict[str, Any], model: dict[str, NDArray[Any]] | None
    ) -> None:
        if self._out is None:
            return
        draft = self._out / "runs" / f"{os.getpid()}.part"
        if model is not None:
            with draft.open("wb") as file:
                np.savez(file, allow_pickle=False, **model)
            draft.replace(self._path(inputs, _MODEL))
        stored = {"format": FORMAT, "inputs": inputs, "run": run}
        draft.write_text(json.dumps(stored, allow_nan=False), encoding="utf-8")
        draft.replace(self._path(inputs, ".json"))

    def hand_over_model(self, inputs: dict[str, Any], name: str) -> None:
        """Copy a kept model into `models/`, under a name that a person can read."""
        model = self._path(inputs, _MODEL)
        folder = model.parents[1] / "models"
        folder.mkdir(exist_ok=True)
        (folder / "NOT-PRIVATE.txt").write_text(_WARNING, encoding="utf-8")
        shutil.copyfile(model, folder / f"{name}{_MODEL}")

    def _path(self, inputs: dict[str, Any], suffix: str) -> Path:
        assert self._out is not None
        name = hashlib.sha256(json.dumps(inputs, sort_keys=True).encode()).hexdigest()[:24]
        return self._out / "runs" / f"{name}{suffix}"
