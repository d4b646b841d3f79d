"""The global generators of Python, NumPy and PyTorch, which the user's code may draw from.

Under an app's own seed, one row's draws would shift those of every later row.
"""

import random
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from fl_dpftrl.aggregation.randomness import keystream

# A saved state of PyTorch's Mersenne Twister has three words of header, and then these.
_TWISTER = slice(3, 3 + 624)
_WORDS = 8 + 624

Result = TypeVar("Result")


class DrawsError(RuntimeError):
    """The work drew from a global generator."""


@contextmanager
def restored() -> Iterator[None]:
    """Give the app its generators back as they were."""
    torch = sys.modules.get("torch")
    python, numpy = random.getstate(), np.random.get_state(legacy=False)  # noqa: NPY002
    tensors = torch.get_rng_state() if torch else None
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)  # noqa: NPY002
        if torch:
            torch.set_rng_state(tensors)


def seed(key: bytes) -> None:
    _seed(keystream(key, _WORDS))


def _seed(words: NDArray[np.uint64]) -> None:
    random.seed(int.from_bytes(words[:4].tobytes()))
    np.random.seed(words[4:8].view(np.uint32))  # noqa: NPY002
    if torch := sys.modules.get("torch"):
        # `manual_seed` alone would keep only 32 bits.
        state = torch.default_generator.manual_seed(0).get_state()
        state.numpy().view(np.uint64)[_TWISTER] = words[8:] >> 32
        torch.set_rng_state(state)


class Tripwire:
    """Finds out whether some work draws. Its rows would then share one stream."""

    def __init__(self, key: bytes) -> None:
        self._words = keystream(key, _WORDS)
        self._first: list[float] = []

    def run(self, work: Callable[[], Result]) -> Result:
        had_torch = "torch" in sys.modules
        if len(self._first) != 2 + had_torch:
            _seed(self._words)
            self._first = _next_values()
        _seed(self._words)
        result = work()
        if "torch" in sys.modules and not had_torch:  # Its generator was not watched.
            return self.run(work)
        if _next_values() != self._first:
            raise DrawsError(
                "The code draws from a global random generator, which people must not share."
            )
        return result


def _next_values() -> list[float]:
    """Reading a whole state takes several times as long."""
    values = [random.random(), np.random.random()]  # noqa: NPY002
    if torch := sys.modules.get("torch"):
        values.append(torch.rand((), dtype=torch.float64, device="cpu").item())
    return values
