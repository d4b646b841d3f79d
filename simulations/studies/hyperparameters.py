"""What is tuned, and what a row runs with if it is not."""

import math
import statistics
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from flwr.app import ConfigRecord, RecordDict

from fl_dpftrl.silos import generators
from fl_dpftrl.simulations.learners.contract import Learner
from fl_dpftrl.simulations.network.nodes import Node
from fl_dpftrl.simulations.studies.settings import Study
from fl_dpftrl.simulations.user_functions import without_flowers_log
from fl_dpftrl.strategies.model.layout import Layout, UnusableReplyError
from fl_dpftrl.strategies.transport.messages import arrays_of

_MEASURED_NODES = 20
# In each weight. A run of ours that chooses its own settings starts from about as much.
_TOLERATED_NOISE = 0.15


@dataclass(frozen=True)
class Hyperparameters:
    """None marks what a strategy does not have, or what one of ours is to choose."""

    learning_rate: float | None
    clipping_norm: float | None
    server_learning_rate: float | None
    server_momentum: float | None


def first_guess(study: Study, strategy: str) -> Hyperparameters:
    """For a row that does not choose its own settings, as far as it has them."""
    if study.unit == "record":
        # A larger cohort has less noise, and so can take a larger step.
        step = float(f"{0.01 * study.cohort**0.5:.2g}")
        return Hyperparameters(None, None if strategy == "non-private" else 1.0, step, 0.9)
    rate = None if study.app else 0.1  # An app has its own.
    if strategy == "flower-dp":  # Its accountant refuses any server optimiser.
        return Hyperparameters(rate, 0.1, None, None)
    if strategy == "non-private":
        return Hyperparameters(rate, None, 1.0, 0.9)
    if study.adaptive_clipping:  # Such a norm settles at the median, and needs a smaller step.
        return Hyperparameters(rate, study.adaptive_clipping, 0.5, 0.8)
    return Hyperparameters(rate, 0.1, 1.0, 0.9)


def flowers_norm(study: Study, noise_multiplier: float, update_norm: float) -> float:
    """The typical update's, unless its noise would swamp the model. It is also Flower's step."""
    noise = noise_multiplier * math.sqrt((study.rounds + 1) / 2) / study.cohort
    return float(f"{min(update_norm, _TOLERATED_NOISE / noise):.3g}")


def median_update(study: Study, learner: Learner) -> float | None:
    """The norm of a first update, from a few nodes and without noise. None if none has one."""
    arrays = learner.initial_arrays(0)
    config = learner.train_config(
        study.learning_rate or first_guess(study, "flower-dp").learning_rate
    )
    request = RecordDict({"arrays": arrays, "config": ConfigRecord({**config, "server-round": 1})})
    step = math.ceil(learner.nodes / _MEASURED_NODES)
    layout, norms = Layout(arrays), []
    with generators.restored(), without_flowers_log(), np.errstate(all="ignore"):
        for reply in learner.train(request, [Node(n, 0) for n in range(0, learner.nodes, step)]):
            if isinstance(reply, RecordDict):
                with suppress(UnusableReplyError):
                    layout.read(trained := arrays_of(reply))
                    update = layout.flatten(trained) - layout.flatten(arrays)
                    norms.append(float(np.linalg.norm(update)))
    norms = [norm for norm in norms if 0 < norm < math.inf]
    return statistics.median(norms) if norms else None
