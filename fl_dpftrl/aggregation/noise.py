"""A mechanism's correlated noise, one round at a time, and the grid that noisy values lie on."""

from collections.abc import Callable
from dataclasses import dataclass, field
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from fl_dpftrl.aggregation import randomness
from fl_dpftrl.aggregation.kernels import numpy_noise
from fl_dpftrl.aggregation.kernels.parallel import map_tiles
from fl_dpftrl.aggregation.precision import grid_for, precision_of
from fl_dpftrl.mechanisms.contract import Doubles, Floats, Mechanism

UseTile: TypeAlias = Callable[[slice, Doubles], None]
"""Takes a span and its noisy values, which it may overwrite. Threads call it side by side."""

# Coordinates to a tile: few enough that a draw and its buffers stay in the processor's cache.
_TILE = 1 << 15
# Runs of fewer values in all would seldom win back the time that compiling takes.
_COMPILE_FROM = 1 << 26


@dataclass(frozen=True, eq=False)
class NoiseState:
    """What a stream keeps between rounds. Whoever has `buffers` or `keys` can remove noise."""

    round: int
    """The number of rounds done."""
    buffers: Floats = field(repr=False)
    keys: tuple[bytes, ...] = field(repr=False)
    """The keys of the last `lookback` rounds, oldest first."""
    dithers: tuple[bytes, ...] = field(repr=False)
    """For each buffer, the key of the dither that it was rounded with, or nothing."""


class NoiseStream:
    """The rows of M·Z, in order and once each, for `size` coordinates.

    Each round has a fresh key, so a stream restored from a `state` repeats no draw of a later
    round, unless it has a `seed`. The stream changes the state's buffers in place: store a state
    before the next round.

    All arithmetic is in float64, and `dtype` is that of the buffers. Float32 buffers are rounded
    with a secret dither, which is taken off again when they are read. The error that is left is
    independent of the noise, so it only adds noise of its own.
    """

    def __init__(
        self,
        mechanism: Mechanism,
        size: int,
        dtype: DTypeLike = np.float32,
        *,
        seed: int | None = None,
        state: NoiseState | None = None,
    ) -> None:
        shape = (mechanism.stored, size)
        if state is None:
            state = NoiseState(0, np.zeros(shape, dtype), (), (b"",) * mechanism.stored)
        elif (
            (state.buffers.shape, state.buffers.dtype) != (shape, np.dtype(dtype))
            or not 0 <= state.round <= mechanism.rounds
            or len(state.keys) != min(state.round, mechanism.lookback)
        ):
            raise ValueError("The noise state belongs to another mechanism or another model.")
        self._mechanism, self._seed = mechanism, seed
        self._loops: ModuleType = numpy_noise
        # Compile now, so that a broken install fails before a round is sent.
        if size * mechanism.rounds >= _COMPILE_FROM and find_spec("numba"):
            self._loops = import_module("fl_dpftrl.aggregation.kernels.numba_noise")
        self._state: NoiseState | None = state

    @property
    def state(self) -> NoiseState:
        if self._state is None:
            raise RuntimeError(
                "A round was interrupted while its noise was drawn, so this stream cannot go on. "
                "Resume from a stored state."
            )
        return self._state

    def added_to(self, total: Floats, scale: float) -> Doubles:
        """Return `total` plus `scale` times the next round's noise, rounded to the grid."""
        noisy = np.empty(len(total))
        self.add_by_tile(total, scale, noisy.__setitem__)
        return noisy

    def add_by_tile(self, total: Floats, scale: float, use: UseTile) -> None:
        """Hand the same to `use` tile by tile."""
        mechanism, state, loops = self._mechanism, self.state, self._loops
        t, buffers, size = state.round, state.buffers, state.buffers.shape[1]
        if t >= mechanism.rounds:
            raise ValueError(f"The noise of all {mechanism.rounds:,} rounds has been used.")
        if total.shape != (size,):
            raise ValueError(f"total must have the shape {(size,)}, and has {total.shape}.")
        keys = (*state.keys, randomness.new_key(self._seed, "noise", t))
        grid = grid_for(scale * mechanism.fresh_noise) if scale else 0.0
        narrow = buffers.dtype == np.float32 and mechanism.stored > 0
        step = precision_of(mechanism).stored_step if narrow else 0.0
        written = np.flatnonzero(changed_buffers(mechanism, t)).tolist() if narrow else []
        dithers = {row: randomness.derive(keys[-1], "dither", row) for row in written}

        def add_tile(start: int) -> None:
            span = slice(start, min(start + _TILE, size))
            count = span.stop - start

            def draw(round: int, index: int) -> Doubles:
                if not 0 <= t - round < len(keys):
                    raise LookupError(f"Round {t} has no key for the draws of round {round}.")
                key = randomness.derive(keys[round - t - 1], "draw", index)
                return randomness.normal(key, count, start=start, loops=loops)

            rows: Any = np.empty((len(buffers), count)) if narrow else buffers[:, span]
            for row, key in enumerate(state.dithers if narrow else ()):
                if key:
                    loops.widen(buffers[row, span], randomness.dither(key, span), step, rows[row])
                else:
                    rows[row] = buffers[row, span]
            noisy = mechanism.step(t, draw, rows)
            for row, key in dithers.items():
                loops.narrow(rows[row], randomness.dither(key, span), step, buffers[row, span])
            noisy *= scale
            noisy += total[span]
            use(span, on_grid(noisy, grid) if grid else noisy)

        # Buffers that are advanced only in part would give later rounds the wrong noise.
        self._state = None
        map_tiles(add_tile, range(0, size, _TILE))
        self._state = NoiseState(
            t + 1,
            buffers,
            keys[max(0, len(keys) - mechanism.lookback) :],
            tuple(dithers.get(row, key) for row, key in enumerate(state.dithers)),
        )


def on_grid(noisy: Doubles, grid: float) -> Doubles:
    """Round in place. The digits below the grid could show what the noise was added to."""
    offset = 1.5 * 2.0**52 * grid  # Near this number, float64's own steps are the grid's.
    noisy += offset
    noisy -= offset
    return noisy


def changed_buffers(mechanism: Mechanism, t: int) -> list[bool]:
    """Which buffers `step` changes in round t, counted from 0.

    A step is linear and treats all coordinates alike, so one coordinate of random values shows it.
    A hostile matrix can be made to leave those very values as they were, but never a draw of NaN.
    """
    random = np.random.default_rng(0)
    before = random.normal(size=(mechanism.stored, 1)).repeat(2, axis=1)
    after = before.copy()
    mechanism.step(t, lambda *_: np.array([random.normal(), np.nan]), after)
    return [bool(row) for row in (after != before).any(axis=1)]
