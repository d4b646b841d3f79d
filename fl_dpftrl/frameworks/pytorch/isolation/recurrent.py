"""RNN, GRU and LSTM step by step, since `vmap` has no rule for PyTorch's fused ones."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fl_dpftrl.frameworks.pytorch import private
from fl_dpftrl.frameworks.pytorch.isolation.allowed import differs_by_row
from fl_dpftrl.frameworks.pytorch.isolation.cells import Cell, Steps
from fl_dpftrl.frameworks.pytorch.isolation.draws import RowDraws
from fl_dpftrl.frameworks.pytorch.isolation.layers import SharedLayers


def run(
    cell: Cell, layers: SharedLayers, draws: RowDraws, x: Tensor, start: Any, *arguments: Any
) -> tuple[Tensor, ...] | None:
    """None for packed sequences, projections, and weights that a row computes."""
    if isinstance(arguments[0], Tensor) or not isinstance(arguments[1], bool):
        return None
    weights, has_biases, depth, dropout, training, bidirectional, batch_first = arguments
    each, ways = 2 + 2 * has_biases, 1 + bidirectional
    if len(weights) != each * ways * depth or _computed(layers, weights) or dropout == 1:
        return None
    x, ends = x.transpose(0, 1) if batch_first else x, []
    starts = [start] if isinstance(start, Tensor) else start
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


def step(cell: Cell, layers: SharedLayers, x: Tensor, start: Any, *weights: Any) -> Any:
    """An `LSTMCell` and its like are a sequence of one step."""
    if len(weights) != 4 or x.ndim != 2 or _computed(layers, weights):
        return None
    is_one = isinstance(start, Tensor)
    _, *end = _one_way(cell, layers, x[None], [start] if is_one else list(start), weights)
    return end[0] if is_one else tuple(end)


def _computed(layers: SharedLayers, weights: Sequence[Any]) -> bool:
    return any(differs_by_row(w) and layers.key(w) is None for w in weights)


def _one_way(
    cell: Cell, layers: SharedLayers, x: Tensor, start: list[Tensor], weights: Sequence[Any]
) -> list[Tensor]:
    """All hidden states, and then the last state. Outside `vmap`, each line is one row's."""
    of_input, of_state, input_bias, state_bias = weights
    given = layers.linear(x, of_input, input_bias)
    given = layers.whole(functional.linear(x, of_input, input_bias) if given is None else given)
    first = torch.stack([layers.whole(s) for s in start])
    matrix, bias = layers.shared(of_state), layers.shared(state_bias)
    with private.outside_vmap():
        rows, _, batch, _ = given.shape
        given = given.transpose(0, 1).flatten(1, 2)
        # The gradient of `offsets` is that of the state's product with its matrix, in every step.
        offsets = (given.new_zeros(()) if bias is None else bias.detach()).expand_as(given)
        is_trained = torch.is_grad_enabled() and any(map(layers.key, (of_state, state_bias)))
        offsets.requires_grad_(is_trained)
        states = Steps.apply(cell, matrix.detach(), first.flatten(1, 2), given, offsets)

        def by_row(values: Tensor) -> Tensor:
            return values.unflatten(1, (rows, batch)).transpose(0, 1)

        if is_trained:
            before = by_row(states[0, :-1]).flatten(1, 2)
            layers.keep_product(before, before, offsets, (of_state, state_bias), arrange=by_row)
        # Copies, since the model may change them in place.
        results = [by_row(states[0, 1:]), *states[:, -1].unflatten(1, (rows, batch))]
        results = [x.clone(memory_format=torch.contiguous_format) for x in results]
    return [layers.by_row(result) for result in results]
