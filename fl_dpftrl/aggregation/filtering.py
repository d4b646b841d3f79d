"""C and its inverse M, applied round by round to sums that arrive, and not to draws.

In a consortium each silo applies C to its own sums, and the server applies M to what they send.
Both run the mechanism's own `step`, so neither can drift from the matrix that was accounted for.
"""

import numpy as np

from fl_dpftrl.aggregation.noise import NoiseState, UseTile, changed_buffers
from fl_dpftrl.mechanisms.contract import Doubles, Floats, Mechanism

_TILE = 1 << 15


def rows_kept(mechanism: Mechanism) -> int:
    """The mechanism's buffers, and after them a ring of the inputs that it looks back on."""
    return mechanism.stored + mechanism.lookback


def changed_rows(mechanism: Mechanism, t: int) -> list[bool]:
    ring = mechanism.lookback
    return changed_buffers(mechanism, t) + [place == t % ring for place in range(ring)]


def apply_c(mechanism: Mechanism, t: int, rows: Floats, sums: Doubles) -> Doubles:
    """Row t of C·G, given row t of G. That is the input for which M gives the row back."""
    inputs = np.empty(len(sums))
    unit = _step(mechanism, t, np.zeros((len(rows), 1)), np.ones(1))
    for start in range(0, len(sums), _TILE):
        span = slice(start, start + _TILE)
        from_the_past = _step(mechanism, t, np.array(rows[:, span], float), 0 * sums[span])
        inputs[span] = (sums[span] - from_the_past) / unit
        _advance(mechanism, t, rows[:, span], inputs[span])
    return inputs


class Decoder:
    """Applies M to sums that have their noise already. It is post-processing, and has no secret."""

    def __init__(
        self, mechanism: Mechanism, size: int, dtype: type, state: NoiseState | None
    ) -> None:
        kept = rows_kept(mechanism)
        self._mechanism = mechanism
        self.state = state or NoiseState(0, np.zeros((kept, size), dtype), (), (b"",) * kept)

    def decode_by_tile(self, total: Floats | None, norm: float, use: UseTile) -> None:
        """`total` is row t of C·G + Z, times `norm`. None is a void round, which decodes to zero.

        Its row is then the one that gives zero. A row of zeros would take earlier rounds back.
        """
        state, mechanism = self.state, self._mechanism
        for start in range(0, state.buffers.shape[1], _TILE):
            rows = state.buffers[:, start : start + _TILE]
            span, decoded = slice(start, start + rows.shape[1]), np.zeros(rows.shape[1])
            if total is None:
                apply_c(mechanism, state.round, rows, decoded)
            else:
                decoded = _advance(
                    mechanism, state.round, rows, np.divide(total[span], norm, dtype=float)
                )
            use(span, decoded * norm)
        self.state = NoiseState(state.round + 1, state.buffers, (), state.dithers)


def _advance(mechanism: Mechanism, t: int, rows: Floats, inputs: Doubles) -> Doubles:
    wide = np.array(rows, float)
    outputs = _step(mechanism, t, wide, inputs)
    rows[: mechanism.stored] = wide[: mechanism.stored]
    if mechanism.lookback:
        rows[mechanism.stored + t % mechanism.lookback] = inputs
    return outputs


def _step(mechanism: Mechanism, t: int, rows: Doubles, inputs: Doubles) -> Doubles:
    buffers, ring = rows[: mechanism.stored], rows[mechanism.stored :]
    return mechanism.step(
        t, lambda s, _: np.array(inputs if s == t else ring[s % len(ring)]), buffers
    )
