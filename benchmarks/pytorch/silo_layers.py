"""Recurrent layers, bags, and a row at a time.

A silo's step with the first two is compared with Opacus, as in `silo_step`. With other models it
is compared with a loop that takes, clips and adds one row's gradient after another.
"""

import logging
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from opacus.layers import DPGRU, DPLSTM
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.checkpoint import checkpoint
from torch.utils.data import TensorDataset

from benchmarks.harness import Row, in_turn, ratio, seconds, timed
from benchmarks.pytorch.silo_step import fastest_opacus, ours

ROWS, STEPS = 128, 24


class Net(nn.Module):  # type: ignore[misc]
    def __init__(self, body: nn.Module, call: Callable[[Any, Any], Any], width: int) -> None:
        super().__init__()
        self.body, self.call, self.head = body, call, nn.Linear(width, 10)

    def forward(self, x: torch.Tensor) -> Any:
        return self.head(self.call(self.body, x))


def last_step(layer: Any, x: torch.Tensor) -> Any:
    return layer(x)[0][:, -1]


def with_offsets(layer: Any, words: torch.Tensor) -> Any:
    """Opacus takes bags only in this form."""
    return layer(words.flatten(), torch.arange(0, words.numel(), words.shape[1]))


def packed(layer: Any, x: torch.Tensor) -> Any:
    lengths = (x[..., 0] > -1).sum(1).clamp(min=1)
    return layer(pack_padded_sequence(x, lengths, batch_first=True))[1][0][-1]


def loop(model: nn.Module, dataset: TensorDataset) -> Callable[[], None]:
    trained = list(model.parameters())

    def step() -> None:
        totals = [torch.zeros_like(p) for p in trained]
        for row in range(len(dataset)):
            x, label = dataset[row : row + 1]
            model.zero_grad()
            nn.functional.cross_entropy(model(x), label).backward()
            nn.utils.clip_grad_norm_(trained, 1.0)
            for total, p in zip(totals, trained, strict=True):
                total.add_(p.grad)

    return step


def row_of(name: str, mine: Any, peer: str, theirs: Any, target: float) -> Row:
    times, others = in_turn(partial(timed, mine), partial(timed, theirs), repeats=9)
    median, text = ratio(times, others)
    against = f"{peer}: {seconds(others)}"
    return Row(name, seconds(times), against, text, f"≤ {target:g}×", median <= target)


def labelled(inputs: torch.Tensor) -> TensorDataset:
    return TensorDataset(inputs, torch.randint(10, (len(inputs),)))


def against_opacus(name: str, model: nn.Module, twin: nn.Module, inputs: torch.Tensor) -> Row:
    dataset = labelled(inputs)
    return row_of(name, ours(model, dataset), *fastest_opacus(twin, dataset), 2)


def against_a_loop(name: str, model: nn.Module, inputs: torch.Tensor) -> Row:
    dataset = labelled(inputs)
    return row_of(name, ours(model, dataset), "a loop", loop(model, dataset), 1.5)


def of_width(width: int) -> Iterator[Row]:
    x, words = torch.randn(ROWS, STEPS, width), torch.randint(16 * width, (ROWS, STEPS))
    for kinds in ((nn.LSTM, DPLSTM), (nn.GRU, DPGRU)):
        model, twin = (Net(k(width, width, batch_first=True), last_step, width) for k in kinds)
        yield against_opacus(f"{kinds[0].__name__}, {width} wide", model, twin, x)
    bag = Net(nn.EmbeddingBag(16 * width, width), with_offsets, width)
    yield against_opacus(f"EmbeddingBag, {width} wide", bag, bag, words)

    encoder = nn.TransformerEncoder(
        nn.TransformerEncoderLayer(width, 2, 4 * width, batch_first=True), 1
    ).eval()
    cases: dict[str, tuple[nn.Module, Callable[[Any, Any], Any]]] = {
        "`randn_like`": (nn.Linear(width, width), lambda f, x: f(x + torch.randn_like(x)).mean(1)),
        "masked encoder": (encoder, lambda f, x: f(x, src_key_padding_mask=x[..., 0] > 2)[:, 0]),
        "packed LSTM": (nn.LSTM(width, width), packed),
        "checkpointed encoder": (encoder, lambda f, x: checkpoint(f, x, use_reentrant=False)[:, 0]),
        "linear layer with `item()`": (
            nn.Linear(width, width),
            lambda f, x: f(x / x.max().item()).mean(1),
        ),
    }
    for name, case in cases.items():
        yield against_a_loop(f"{name}, {width} wide", Net(*case, width), x)


def run() -> Iterator[Row]:
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.manual_seed(0)
    torch.set_num_threads(1)
    for width in (32, 128):
        yield from of_width(width)
