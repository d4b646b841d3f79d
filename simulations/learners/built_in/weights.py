"""A model's weights travel as one flat array: Flower spends more on an array than on its bytes."""

from typing import TypeAlias

import numpy as np
from flwr.app import ArrayRecord
from numpy.typing import NDArray

from fl_dpftrl.strategies.model.npy import array_of

Weights: TypeAlias = NDArray[np.float32]


def as_record(weights: Weights) -> ArrayRecord:
    record = ArrayRecord()
    record["weights"] = array_of(np.asarray(weights, np.float32))
    return record


def weights_of(record: ArrayRecord) -> Weights:
    return np.asarray(record["weights"].numpy(), dtype=np.float32).ravel()
