"""The global random generators, which Flower's strategies, Keras and users' apps all draw from.

Callers give them back afterwards. Otherwise an app that seeds them would make Flower's strategies
repeat their cohorts and their noise, which it could not do from a process of its own.
"""

import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from fl_dpftrl.silos import generators
from fl_dpftrl.simulations.user_functions import blamed_on, without_flowers_log


def seed_generators(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)  # noqa: NPY002
    if torch := sys.modules.get("torch"):
        # `manual_seed` is slow until CUDA has started, since it queues a call with its traceback.
        (torch if torch.cuda.is_initialized() else torch.default_generator).manual_seed(seed)


@contextmanager
def as_user(name: str, seed: int) -> Iterator[None]:
    """For a block that runs the user's code, which is called `name` if it raises."""
    with generators.restored(), without_flowers_log(), blamed_on(name):
        seed_generators(seed)
        yield
