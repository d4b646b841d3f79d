"""The global random generators, which Flower's strategies, Keras and users' apps all draw from.

Callers give them back afterwards. Otherwise an app that seeds them would make Flower's strategies
repeat their cohorts and their noise, which it could not do from a process of its own.
"""

import random
import sys

import numpy as np


def seed_generators(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)  # noqa: NPY002
    if torch := sys.modules.get("torch"):
        # `manual_seed` is slow until CUDA has started, since it queues a call with its traceback.
        (torch if torch.cuda.is_initialized() else torch.default_generator).manual_seed(seed)
