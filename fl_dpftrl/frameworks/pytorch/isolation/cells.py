"""The steps of an RNN, a GRU and an LSTM, forwards and backwards, with one line for each row.

Autograd would take three times as many kernels, each of which a tape would have to record.

`states` has the axes kind (hidden, and an LSTM's cell), time from the start on, line and feature.
A step's gates are made of `given`, which is the input's part, and of the state's part: `offsets`
plus the product of the hidden state and `matrix`. No operation reaches across the lines.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fl_dpftrl.frameworks.pytorch.isolation.tape import opaque


class Cell(NamedTuple):
    forward: Callable[..., tuple[Tensor, ...]]
    """(matrix, states, given, offsets) fills in the states, and returns what `backward` needs."""
    backward: Callable[..., tuple[Tensor, Tensor]]
    """(matrix, states, pulls, *kept) returns the gradients of `given` and `offsets`.

    It adds to `pulls`, the states' gradients, what each state does through the later ones.
    """


class Steps(torch.autograd.Function):  # type: ignore[misc]
    """`Steps.apply(cell, matrix, start, given, offsets)` gives the states."""

    @staticmethod
    def forward(context: Any, cell: Cell, matrix: Tensor, *inputs: Tensor) -> Any:
        def run(matrix: Tensor, start: Tensor, given: Tensor, offsets: Tensor) -> Any:
            states = start.new_empty(len(start), 1 + len(given), *start.shape[1:])
            states[:, 0] = start
            return states, *cell.forward(matrix, states, given, offsets)

        states, *kept = opaque(run, matrix, *inputs)
        context.cell = cell
        context.save_for_backward(matrix, states, *kept)
        return states

    @staticmethod
    def backward(context: Any, pulls: Tensor) -> Any:
        backward = context.cell.backward

        def run(pulls: Tensor, matrix: Tensor, states: Tensor, *kept: Tensor) -> Any:
            pulls = _copy(pulls)
            return pulls[:, 0], *backward(matrix, states, pulls, *kept)

        return None, None, *opaque(run, pulls, *context.saved_tensors)


def _copy(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format)


def _rnn(squash: Any, matrix: Tensor, states: Tensor, given: Tensor, offsets: Tensor) -> Any:
    hidden = states[0].unbind()
    torch.add(given, offsets, out=states[0, 1:])
    for t in range(len(given)):
        squash(hidden[t + 1].addmm_(hidden[t], matrix.T))
    return ()


def _rnn_back(slope: Any, matrix: Tensor, states: Tensor, pulls: Tensor) -> Any:
    found, on_hidden = slope(states[0, 1:]), pulls[0].unbind()
    for t in reversed(range(len(found))):
        on_hidden[t].addmm_(found[t].mul_(on_hidden[t + 1]), matrix)
    return found, found


def _lstm(matrix: Tensor, states: Tensor, given: Tensor, offsets: Tensor) -> Any:
    gates, (hidden, cells) = _copy(given).add_(offsets), map(Tensor.unbind, states)
    for t, now in enumerate(gates):
        enter, forget, new, leave = now.addmm_(hidden[t], matrix.T).chunk(4, 1)
        torch.mul(forget.sigmoid_(), cells[t], out=cells[t + 1])
        cells[t + 1].addcmul_(enter.sigmoid_(), new.tanh_())
        torch.tanh(cells[t + 1], out=hidden[t + 1]).mul_(leave.sigmoid_())
    return (gates,)


def _lstm_back(matrix: Tensor, states: Tensor, pulls: Tensor, gates: Tensor) -> Any:
    (enter, forget, new, leave), squashed = gates.chunk(4, 2), states[1, 1:].tanh()
    slopes = [
        _through_sigmoid(new, enter),
        _through_sigmoid(states[1, :-1], forget),
        _through_tanh(enter, new),
        _through_sigmoid(squashed, leave),
    ]
    found, carried = torch.stack(slopes, 2), _through_tanh(leave, squashed)
    (into_cell, into_hidden), (on_hidden, on_cells) = found.split(3, 2), map(Tensor.unbind, pulls)
    for t in reversed(range(len(gates))):
        into_cell[t].mul_(on_cells[t + 1].addcmul_(on_hidden[t + 1], carried[t])[:, None])
        into_hidden[t].mul_(on_hidden[t + 1][:, None])
        on_hidden[t].addmm_(found[t].flatten(1), matrix)
        on_cells[t].addcmul_(on_cells[t + 1], forget[t])
    return found.flatten(2), found.flatten(2)


def _gru(matrix: Tensor, states: Tensor, given: Tensor, offsets: Tensor) -> Any:
    gates, own, hidden = _copy(given), _copy(offsets), states[0].unbind()
    two = 2 * states.shape[-1]
    for t, now in enumerate(gates):
        own_two, own_new = own[t].addmm_(hidden[t], matrix.T).split(two, 1)
        reset, keep = now[:, :two].add_(own_two).sigmoid_().chunk(2, 1)
        torch.lerp(
            now[:, two:].addcmul_(reset, own_new).tanh_(), hidden[t], keep, out=hidden[t + 1]
        )
    return gates, own


def _gru_back(matrix: Tensor, states: Tensor, pulls: Tensor, gates: Tensor, own: Tensor) -> Any:
    (reset, keep, new), on_hidden = gates.chunk(3, 2), pulls[0].unbind()
    of_new = _through_tanh(1 - keep, new)
    of_reset = _through_sigmoid(of_new * own.chunk(3, 2)[2], reset)
    of_keep = _through_sigmoid(states[0, :-1] - new, keep)
    of_given, of_own = (torch.stack([of_reset, of_keep, x], 2) for x in (of_new, of_new * reset))
    for t in reversed(range(len(gates))):
        on_hidden[t].addmm_(of_own[t].mul_(on_hidden[t + 1][:, None]).flatten(1), matrix)
        on_hidden[t].addcmul_(on_hidden[t + 1], keep[t])
    return of_given.mul_(pulls[0, 1:, :, None]).flatten(2), of_own.flatten(2)


# Each multiplies its first argument by the function's slope where the function gave its second.
_through_sigmoid, _through_tanh = torch.ops.aten.sigmoid_backward, torch.ops.aten.tanh_backward

CELLS: dict[Any, Cell] = {
    torch.lstm: Cell(_lstm, _lstm_back),
    torch.gru: Cell(_gru, _gru_back),
    torch.rnn_tanh: Cell(partial(_rnn, Tensor.tanh_), partial(_rnn_back, lambda x: 1 - x * x)),
    torch.rnn_relu: Cell(partial(_rnn, Tensor.relu_), partial(_rnn_back, torch.sign)),
}
ONE_STEP = {getattr(torch, f"{func.__name__}_cell"): cell for func, cell in CELLS.items()}
