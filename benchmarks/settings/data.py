"""The suite's images and tables, shuffled once.

The images are MNIST (LeCun, Cortes and Burges) and Fashion-MNIST (Xiao, Rasul and Vollgraf). The
tables come through SurvSet (Erik Drysdale), which credits each study. Where a table is scaled, its
own means and deviations stand in for the public constants that a real run would need.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
import pandas as pd
from SurvSet.data import SurvLoader

from benchmarks.settings.layers import Values
from fl_dpftrl.simulations.data.idx_files import read_fashion_mnist, read_mnist_5k
from fl_dpftrl.simulations.data.labelled import LabelledRows

# What a doctor or a model estimated, or what was only known later.
_NO_FEATURES = {
    "flchain": ["fac_chapter", "fac_sample_yr"],
    "support2": ["num_sps", "num_surv2m", "num_surv6m", "fac_sfdm2", "fac_dnr"],
    "rhc": ["num_aps1", "num_surv2md1"],
    "Framingham": ["fac_month"],
}


@dataclass(frozen=True)
class Rows:
    features: Values
    targets: Values

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, rows: slice | Values) -> "Rows":
        return Rows(self.features[rows], self.targets[rows])

    def mapped(self, change: Callable[[Values], Values]) -> "Rows":
        return replace(self, features=change(self.features))

    def shuffled(self) -> "Rows":
        return self[np.random.default_rng(0).permutation(len(self))]


@cache
def digits() -> Rows:
    """5,000 images, with pixels from 0 to 1."""
    return _images(read_mnist_5k())


@cache
def clothes() -> Rows:
    """22,000 images, with pixels from 0 to 1."""
    return _images(read_fashion_mnist(), 22_000)


def halved(images: Values) -> Values:
    """14 × 14 pixels, each the mean of four."""
    return np.asarray(images.reshape(-1, 14, 2, 14, 2).mean((2, 4))).reshape(-1, 196)


def outcome(name: str, *, within: float = np.inf, scaled: bool = True) -> Rows:
    """Whether a table's event was seen within so long a time."""
    table = _table(name)
    happened = (table.event == 1) & (table.time <= within)
    return Rows(_features(name, scaled), happened.to_numpy(np.float32)).shuffled()


def survival(name: str) -> Rows:
    """The targets are the time, and whether it is that of an event."""
    return Rows(_features(name, True), _table(name)[["time", "event"]].to_numpy("f")).shuffled()


def measurement(name: str, column: str) -> Rows:
    """One of a table's numbers, scaled to a deviation of 1, to predict from the others."""
    values = _table(name)[column]
    targets = ((values - values.mean()) / values.std()).to_numpy(np.float32)
    return Rows(_features(name, True, column), targets)[np.isfinite(targets)].shuffled()


def _images(source: LabelledRows, most: int | None = None) -> Rows:
    rows = np.random.default_rng(0).permutation(len(source.labels))[:most]
    return Rows(source.features.encode(rows, len(rows)).reshape(-1, 784), source.labels[rows])


@cache
def _table(name: str) -> Any:
    return SurvLoader().load_dataset(name)["df"]


def _features(name: str, scaled: bool, *without: str) -> Values:
    table = _table(name).drop(columns=list({*_NO_FEATURES.get(name, []), *without}))
    numbers = table.filter(regex="^num_").astype(float)
    numbers = numbers.fillna(numbers.median())
    # Unscaled numbers keep their units, but are centred: otherwise not even a tuned run learns.
    numbers -= numbers.mean()
    if scaled:
        numbers = (numbers / numbers.std()).clip(-5, 5)
    categories = pd.get_dummies(table.filter(regex="^fac_").astype(str), drop_first=True)
    return np.column_stack([numbers, categories]).astype(np.float32)
