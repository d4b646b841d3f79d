"""What a batch of one does to a loss, in every framework."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from fl_dpftrl import checks
from fl_dpftrl.silos.choosing import Rows
from fl_dpftrl.silos.computing.sources import CONSTANT_LOSS, Review, WrongSetupError

# For a batch with the inputs of some rows and the targets of some, a line for each row: the
# gradient of the loss in that row's outputs. It draws no random numbers.
Pull: TypeAlias = Callable[[Rows, Rows], NDArray[Any]]
ClassWeight: TypeAlias = Mapping[int, float] | Sequence[float] | None

# Odd, so that no other axis of an output is likely to be taken for the rows.
TRIED_ROWS = 7
ROUNDING, _MOST_CLASSES = 1e-4, 10**6
_CONSTANT = f"The loss has no gradient for one record, and has one for several. {CONSTANT_LOSS}"
_COMPARES = (
    "In a batch, a record's part in the loss depends on the other records' inputs. Here each "
    "record is a batch of one, so any term that compares records is lost."
)


def made_up(shape: Sequence[int], is_float: bool, seed: int) -> NDArray[Any]:
    """Rows that are nobody's, and valid as features, tokens, labels, events and times."""
    values = np.random.default_rng(seed).uniform(0.1, 0.9, (TRIED_ROWS, *shape))
    values[:2], values[2] = 1, 0
    return values if is_float else values.round()


def refuse_constant(pull: Pull, rows: int) -> None:
    """The rows must be made up, as this error leaves the silo."""
    if _is_constant(pull, rows):
        raise WrongSetupError(_CONSTANT)


def review(pull: Pull, rows: int) -> Review:
    if _is_constant(pull, rows):
        return Review([_CONSTANT], [])
    everyone = np.arange(rows)
    with suppress(Exception):
        first, again = (pull(inputs, everyone)[0] for inputs in (everyone, 0 * everyone))
        if np.linalg.norm(first - again) > 100 * ROUNDING * np.linalg.norm(first):
            return Review([], [_COMPARES])
    return Review([], [])


def _is_constant(pull: Pull, rows: int) -> bool:
    """A loss that goes record by record pulls no harder in a batch than on its rows alone."""
    everyone, alone = np.arange(rows), 0.0
    try:
        for row in everyone[:, None]:
            alone = np.fmax.reduce(np.abs(pull(row, row)), None, initial=alone)
            if alone > ROUNDING:
                return False
        return bool(alone < ROUNDING * np.abs(pull(everyone, everyone)).max())
    except Exception:  # The rounds and the rehearsal report what fails.
        return False


def weight_table(class_weight: ClassWeight) -> NDArray[np.float32] | None:
    """Each class's weight, and last that of any later class.

    As in Keras, a class that is not named has the weight 1. No later one is the heaviest.
    """
    if class_weight is None:
        return None
    named = class_weight if isinstance(class_weight, Mapping) else dict(enumerate(class_weight))
    weights = {
        checks.whole("A class in class_weight", label, at_least=0, at_most=_MOST_CLASSES): (
            checks.real("A weight in class_weight", float(weight), at_least=0, at_most=1e30)
        )
        for label, weight in named.items()
    }
    table = np.ones(max(weights, default=-1) + 1)
    table[list(weights)] = list(weights.values())
    if not table.any():
        raise ValueError("class_weight must give some class a weight above 0.")
    return np.array(np.append(table, min(1, table.max())), np.float32)


def dropped(name: str) -> str:
    return (
        f"The model changes {name!r} as it runs. That would carry one record into the next, so the "
        "change is dropped, and the layer may not work as it does in ordinary training."
    )
