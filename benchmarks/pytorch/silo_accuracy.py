"""Silos with a trusted server and in a consortium, against Opacus in each silo.

A linear model learns a study's 4,000 MNIST digits in five epochs, at δ = 1e-5. Our rows are those
of a study without tuning, and take one step a round. Opacus runs under Flower's FedAvg with
clipping norm 1, and takes 100 local steps however many rounds there are. It gets four learning
rates, judged by one seed on the 1,000 test digits, and then reports other seeds.
"""

import logging
import statistics
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.serverapp.strategy import FedAvg
from opacus import GradSampleModule
from opacus.accountants.utils import get_noise_multiplier
from opacus.optimizers import DPOptimizer
from opacus.utils.uniform_sampler import UniformWithReplacementSampler
from scipy import stats
from torch import nn

from benchmarks.harness import Row, seconds
from fl_dpftrl.simulations import run_study
from fl_dpftrl.simulations.data import Examples, load_federation
from fl_dpftrl.simulations.network.grid import LocalGrid
from fl_dpftrl.simulations.studies.settings import Study

DIGITS, EPOCHS, STEPS, DELTA = 4000, 5, 100, 1e-5
FEW_SEEDS, SOME_SEEDS, MANY_SEEDS = 3, 8, 20
LOSS = nn.CrossEntropyLoss()


@dataclass(frozen=True)
class Runs:
    accuracies: Sequence[float]
    seconds: float
    """The processor time of one."""
    remark: str = ""

    def __str__(self) -> str:
        mean, count = statistics.fmean(self.accuracies), len(self.accuracies)
        margin = stats.t.ppf(0.975, count - 1) * stats.sem(self.accuracies)
        return f"{mean:.1f} ± {margin:.1f}% of {count}{self.remark}, in {seconds([self.seconds])}"


@cache
def ours(strategy: str, silos: int, seeds: int, epsilon: float, rounds: int, **world: Any) -> Runs:
    world |= {"silos": silos, "rounds": rounds, "cohort": DIGITS * EPOCHS // rounds}
    began = time.process_time()
    runs = run_study(unit="record", strategy=strategy, epsilon=epsilon, seeds=seeds, **world)
    void, stopped = runs.rounds_lost.mean(), runs.stop.notna().sum()
    remark = f", {void:.0f} void rounds, {stopped} stopped" if void or stopped else ""
    return Runs(list(100 * runs.accuracy), (time.process_time() - began) / seeds, remark)


@cache
def digits(silos: int) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Each silo's as a study deals them, and then the test digits."""

    def tensors(examples: Examples) -> tuple[torch.Tensor, torch.Tensor]:
        return torch.tensor(examples.features).flatten(1), torch.tensor(examples.labels).long()

    data = load_federation(Study(unit="record", silos=silos))
    images, labels = (x.tensor_split(data.offsets[1:-1].tolist()) for x in tensors(data.train))
    return [*zip(images, labels, strict=True), tensors(data.test)]


def opacus(silos: int, noise_multiplier: float, rounds: int, rate: float, seed: int) -> float:
    torch.manual_seed(seed)
    model, share = nn.Linear(784, 10), EPOCHS / STEPS
    for parameter in model.parameters():
        nn.init.zeros_(parameter)
    private = GradSampleModule(model)
    optimizer = DPOptimizer(
        torch.optim.SGD(model.parameters(), lr=rate),
        noise_multiplier=noise_multiplier,
        max_grad_norm=1.0,
        expected_batch_size=round(DIGITS * share / silos),
    )

    def reply(message: Message) -> Message:
        images, labels = digits(silos)[message.metadata.dst_node_id - 10]
        model.load_state_dict(message.content.array_records["arrays"].to_torch_state_dict())
        for rows in UniformWithReplacementSampler(
            num_samples=len(labels), sample_rate=share, steps=STEPS // rounds
        ):
            optimizer.zero_grad()
            LOSS(private(images[rows]), labels[rows]).backward()
            optimizer.step()
        metrics = MetricRecord({"num-examples": len(labels)})
        content = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics})
        return Message(content, reply_to=message)

    grid = LocalGrid(range(10, 10 + silos), partial(map, reply))
    strategy = FedAvg(fraction_evaluate=0, min_available_nodes=silos)
    result = strategy.start(grid, ArrayRecord(model.state_dict()), rounds)
    model.load_state_dict(result.arrays.to_torch_state_dict())
    images, labels = digits(silos)[-1]
    return 100 * float((model(images).argmax(1) == labels).float().mean())


def tuned(train: Callable[[float, int], float], rate: float) -> Runs:
    """Try `rate` and its double, then twice the better neighbour of the best so far."""
    scores = {x: train(x, 0) for x in (rate, 2 * rate)}
    for _ in range(2):
        best, ends = max(scores, key=scores.__getitem__), (min(scores), max(scores))
        if best in ends:
            rate = best / 2 if best == ends[0] else best * 2
        else:
            rate = best * 2 ** (0.5 if scores[2 * best] > scores[best / 2] else -0.5)
        scores[rate] = train(rate, 0)
    rate, began = max(scores, key=scores.__getitem__), time.process_time()
    finals = [train(rate, 1 + seed) for seed in range(FEW_SEEDS)]
    return Runs(finals, (time.process_time() - began) / FEW_SEEDS, f" at rate {rate:.2g}")


def against_opacus(silos: int, epsilon: float, rounds: int, rows: dict[str, int]) -> Iterator[Row]:
    """`rows` gives each of ours its number of seeds."""
    noise = get_noise_multiplier(
        target_epsilon=epsilon,
        target_delta=DELTA,
        sample_rate=EPOCHS / STEPS,
        steps=STEPS,
        accountant="prv",
    )
    theirs = tuned(partial(opacus, silos, noise, rounds), 0.5)
    for strategy, seeds in rows.items():
        mine = ours(strategy, silos, seeds, epsilon, rounds)
        gain = statistics.fmean(mine.accuracies) - statistics.fmean(theirs.accuracies)
        work = f"{silos} silos, ε = {epsilon}, {rounds} rounds, {strategy}"
        yield Row(work, str(mine), f"Opacus: {theirs}", f"{gain:+.1f} points")


def against_auto(words: str, seeds: int, most: float, **world: Any) -> Row:
    """A target is met if the whole 95% interval of the loss lies within it."""
    mine = ours("consortium", 10, seeds, 2, STEPS, **world)
    trusted = ours("auto", 10, MANY_SEEDS, 2, STEPS)
    low, high = stats.ttest_ind(
        trusted.accuracies, mine.accuracies, equal_var=False
    ).confidence_interval()
    loss = f"{(low + high) / 2:.2f} points lower ({low:.2f} to {high:.2f})"
    work = f"a consortium of 10, {words}"
    return Row(work, str(mine), f"auto: {trusted}", loss, f"≤ {most:g}", bool(high <= most))


def run() -> Iterator[Row]:
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    ours("auto", 3, 1, 2, 5)  # The first study also loads TensorFlow.
    few = dict.fromkeys(("auto", "consortium"), FEW_SEEDS)
    yield against_auto("all present", MANY_SEEDS, 0.5)
    yield against_auto("each away for a tenth of the rounds", SOME_SEEDS, 1, online_share=0.9)
    yield against_auto("each silent in a tenth of the rounds", FEW_SEEDS, 1, dropout=0.1)
    many = dict.fromkeys(few, MANY_SEEDS) | {"silo-dp-sgd": FEW_SEEDS}
    yield from against_opacus(10, 2, STEPS, many)
    yield from against_opacus(3, 2, STEPS, few)
    yield from against_opacus(10, 2, 5, few)
    yield from against_opacus(50, 2, STEPS, few)
