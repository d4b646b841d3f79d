"""A silo's step against Opacus.

Ours is the whole of `answer`, from the message to the sealed reply. Opacus's is a forward pass, a
backward pass and its optimiser's step, on batches that are already tensors. It is tried in each of
its modes, on the whole batch and in four parts, and the fastest is the peer. A second row adds
what Opacus needs under Flower: loading the message's arrays, and making those of the reply.
"""

import copy
import ctypes
import gc
import itertools
import re
import statistics
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch
from flwr.app import ArrayRecord, ConfigRecord, RecordDict
from opacus import PrivacyEngine
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from transformers import BertConfig, BertForSequenceClassification

from benchmarks.harness import Row, figure, in_turn, ratio, seconds, timed
from fl_dpftrl.frameworks import pytorch
from fl_dpftrl.silos import answer
from fl_dpftrl.silos.protocol import Request, most_units
from fl_dpftrl.silos.sealing import Opener
from fl_dpftrl.simulations.network.nodes import train_message

MODES = {
    "hooks": "hooks",
    "ghost": "ghost clipping",
    "ew": "expanded weights",
    "functorch": "functorch",
}
PARTS = {1: "one batch", 4: "four batches"}


def mlp() -> tuple[nn.Module, torch.Tensor]:
    layers = [nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10)]
    return nn.Sequential(*layers), torch.randn(512, 784)


def cnn() -> tuple[nn.Module, torch.Tensor]:
    """The shapes of Opacus's own MNIST example."""
    model = nn.Sequential(
        *(nn.Conv2d(1, 16, 8, 2, 3), nn.ReLU(), nn.MaxPool2d(2, 1)),
        *(nn.Conv2d(16, 32, 4, 2), nn.ReLU(), nn.MaxPool2d(2, 1)),
        *(nn.Flatten(), nn.Linear(512, 32), nn.ReLU(), nn.Linear(32, 10)),
    )
    return model, torch.randn(512, 1, 28, 28)


def transformer() -> tuple[nn.Module, torch.Tensor]:
    sizes = {"hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = BertConfig(vocab_size=1000, intermediate_size=512, num_labels=10, **sizes)
    model = get_peft_model(BertForSequenceClassification(config), LoraConfig("SEQ_CLS", r=8))
    model.register_forward_hook(lambda _, __, outputs: outputs.logits)
    return model, torch.randint(1000, (256, 16))


def ours(model: nn.Module, dataset: TensorDataset) -> Callable[[], object]:
    arrays, rows = pytorch.arrays(model), len(dataset)
    sizes = (most_units(rows), tuple(arrays), rows)
    request = Request(1, 1.0, 1, 1.0, bytes(32), 2.0, 1e-5, *sizes, Opener().public_key)
    content = RecordDict({"arrays": arrays, "config": ConfigRecord(request.entries())})
    message = train_message(content, 2, name="benchmark")
    loss, ids = nn.CrossEntropyLoss(), range(rows)
    return lambda: answer(message, ids=ids, gradients=pytorch.gradients(model, loss, dataset))


def opacus(model: nn.Module, dataset: TensorDataset, mode: str, parts: int) -> Callable[[], None]:
    model, loss = copy.deepcopy(model), nn.CrossEntropyLoss()
    made = PrivacyEngine().make_private(
        module=model,
        optimizer=torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=1e-3),
        criterion=loss,
        data_loader=DataLoader(dataset, len(dataset)),
        noise_multiplier=1.0,
        max_grad_norm=1.0,
        poisson_sampling=False,
        grad_sample_mode=mode,
    )
    model, optimizer, loss = made[0], made[1], made[2] if mode == "ghost" else loss
    batches = list(zip(*(x.chunk(parts) for x in dataset.tensors), strict=True))

    def step() -> None:
        for number, (inputs, labels) in enumerate(batches, 1):
            optimizer.signal_skip_step(number < parts)
            loss(model(inputs), labels).backward()
            optimizer.step()
            optimizer.zero_grad(set_to_none=True)

    return step


def fastest_opacus(model: nn.Module, dataset: TensorDataset) -> tuple[str, Callable[[], None]]:
    """Its name and its step, among the modes that work for this model."""
    steps = {}
    for mode, parts in itertools.product(MODES, PARTS):
        with suppress(Exception):
            step = opacus(model, dataset, mode, parts)
            step()
            steps[f"Opacus ({MODES[mode]}, {PARTS[parts]})"] = step
    return min(steps.items(), key=lambda peer: min(timed(peer[1]) for _ in range(2)))


def peak_megabytes(work: Callable[[], object]) -> float:
    """How far the work raises the resident memory (Linux)."""

    def status(name: str) -> float:
        return int(re.findall(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1e3

    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS")
    work()
    return status("VmHWM") - before


def compare(name: str, target: float, model: nn.Module, inputs: torch.Tensor) -> Iterator[Row]:
    dataset = TensorDataset(inputs, torch.randint(10, (len(inputs),)))
    peer, step = fastest_opacus(model, dataset)
    sent, twin = pytorch.arrays(model), copy.deepcopy(model)

    def with_messages() -> object:
        twin.load_state_dict(sent.to_torch_state_dict(), strict=False)
        step()
        return ArrayRecord({key: x for key, x in twin.state_dict().items() if key in sent})

    works = (ours(model, dataset), step, with_messages)
    peers = (peer, f"{peer}, with its messages")
    mine, *others = in_turn(*(partial(timed, work) for work in works), repeats=15)
    for label, theirs in zip(peers, others, strict=True):
        median, text = ratio(mine, theirs)
        against = f"{label}: {seconds(theirs)}"
        yield Row(name, seconds(mine), against, text, f"≤ {target:g}×", median <= target)
    mine, *others = in_turn(*(partial(peak_megabytes, work) for work in works), repeats=3)
    for label, theirs in zip(peers, others, strict=True):
        median, text = ratio(mine, theirs)
        ours_size, size = (f"{figure(statistics.median(x))} MB" for x in (mine, theirs))
        yield Row(f"{name}, peak memory", ours_size, f"{label}: {size}", text, "≤ 1×", median <= 1)


def run() -> Iterator[Row]:
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    torch.set_num_threads(1)
    yield from compare("MLP, 512 records", 2, *mlp())
    yield from compare("CNN, 512 records", 1.6, *cnn())
    yield from compare("Transformer with LoRA, 256 records", 1.6, *transformer())
