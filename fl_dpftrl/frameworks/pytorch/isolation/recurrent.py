"""RNN, GRU and LSTM step by step, since `vmap` has no rule for PyTorch's fused ones."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fl_dpftrl.frameworks.pytorch import private
from fl_dpftrl.frameworks.pytorch.isolation.allowed import differs_by_row
from fl_dpftrl.frameworks.pytorch.isolation.draws import RowDraws
from fl_dpftrl.frameworks.pytorch.isolation.layers import SharedLayers

# From the input's part of the gates, the state's part and the state, the next state.
_Cell = Callable[[Tensor, Tensor, list[Tensor]], list[Tensor]]


def _lstm(_: Tensor, gates: Tensor, state: list[Tensor]) -> list[Tensor]:
    enter, forget, new, leave = gates.chunk(4, 1)
    cell = forget.sigmoid() * state[1] + enter.sigmoid() * new.tanh()
    return [leave.sigmoid() * cell.tanh(), cell]


def _gru(given: Tensor, gates: Tensor, state: list[Tensor]) -> list[Tensor]:
    sizes = [2 * state[0].shape[1], state[0].shape[1]]
    (given_two, given_new), (own_two, own_new) = given.split(sizes, 1), gates.split(sizes, 1)
    reset, keep = (given_two + own_two).sigmoid().chunk(2, 1)
    new = (given_new + reset * own_new).tanh()
    return [new + keep * (state[0] - new)]


CELLS: dict[Any, _Cell] = {
    torch.lstm: _lstm,
    torch.gru: _gru,
    torch.rnn_tanh: lambda _, gates, __: [gates.tanh()],
    torch.rnn_relu: lambda _, gates, __: [gates.relu()],
}


def run(
    cell: _Cell, layers: SharedLayers, draws: RowDraws, x: Tensor, start: Any, *arguments: Any
) -> tuple[Tensor, ...] | None:
    """None for packed sequences, projections, and weights that a row computes."""
    if isinstance(arguments[0], Tensor) or not isinstance(arguments[1], bool):
        return None
    weights, has_biases, depth, dropout, training, bidirectional, batch_first = arguments
    each, ways = 2 + 2 * has_biases, 1 + bidirectional
    computed = any(differs_by_row(w) and layers.key(w) is None for w in weights)
    if len(weights) != each * ways * depth or computed or dropout == 1:
        return None
    x, ends = x.transpose(0, 1) if batch_first else x, []
    starts = list(start) if cell is _lstm else [start]
    for level in range(depth):
        x, outputs = draws.dropout(x, dropout, training, inplace=False) if level else x, []
        for way in range(ways):
            place = level * ways + way
            own = [*weights[place * each : (place + 1) * each], None, None][:4]
            state = [s[place] for s in starts]
            out, *end = _one_way(cell, layers, x.flip(0) if way else x, state, own)
            outputs.append(out.flip(0) if way else out)
            ends.append(end)
        x = torch.cat(outputs, 2) if bidirectional else outputs[0]
    return x.transpose(0, 1) if batch_first else x, *map(torch.stack, zip(*ends, strict=True))


def _one_way(
    cell: _Cell, layers: SharedLayers, x: Tensor, start: list[Tensor], weights: Sequence[Any]
) -> list[Tensor]:
    """All hidden states, and then the last state. Outside `vmap`, each line is one row's."""
    of_input, of_state, input_bias, state_bias = weights
    given = layers.linear(x, of_input, input_bias)
    given = layers.whole(functional.linear(x, of_input, input_bias) if given is None else given)
    state = [layers.whole(s) for s in start]
    matrix, bias = layers.shared(of_state), layers.shared(state_bias)
    with private.outside_vmap():
        rows, _, batch, _ = given.shape
        given, state = given.transpose(0, 1).flatten(1, 2), [s.flatten(0, 1) for s in state]
        # The gradient of `offsets` is that of the state's product with its matrix, in every step.
        offsets = torch.zeros_like(given) if cell is _gru else given
        offsets = offsets + (0 if bias is None else bias.detach())
        is_trained = torch.is_grad_enabled() and (layers.key(of_state) or layers.key(state_bias))
        if is_trained and not offsets.requires_grad:
            offsets.requires_grad_()
        hidden, matrix = [state[0]], matrix.detach().T
        for now, offset in zip(given.unbind(), offsets.unbind(), strict=True):
            state = cell(now, torch.addmm(offset, state[0], matrix), state)
            hidden.append(state[0])

        def by_row(values: Tensor) -> Tensor:
            return values.unflatten(1, (rows, batch)).transpose(0, 1)

        states = torch.stack(hidden)
        if is_trained:
            before = by_row(states[:-1]).flatten(1, 2)
            layers.keep_product(before, before, offsets, (of_state, state_bias), arrange=by_row)
        results = [by_row(states[1:]).contiguous(), *(s.view(rows, batch, -1) for s in state)]
    return [layers.by_row(result) for result in results]
