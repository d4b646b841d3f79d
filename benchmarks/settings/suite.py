"""The tasks, in two halves. Rules are developed on the first, and only reported on the second.

Whoever changes a rule after seeing its results on `REPORTED` needs new tasks to report it on.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from benchmarks.settings import texts
from benchmarks.settings.data import Rows, clothes, digits, halved, measurement, outcome
from benchmarks.settings.layers import patches, relu, tanh
from benchmarks.settings.models import Model, cnn, linear, lora, mlp, next_word
from benchmarks.settings.tasks import LocalTraining as Local
from benchmarks.settings.tasks import Task

EPSILONS = (1, 8)

Kind = Literal["silos, linear", "silos, deeper", "nodes"]


@dataclass(frozen=True)
class Entry:
    """A task is built only when it is needed. With `rare`, its mean risk is judged too."""

    kind: Kind
    build: Callable[[], Task]
    rare: bool = False


def _table(rows: Rows, *hidden: int) -> tuple[Rows, Model]:
    """A table's rows, with a model of one output."""
    inputs = rows.features.shape[1]
    return rows, mlp(inputs, *hidden, 1) if hidden else linear(inputs, 1)


def _small_clothes(scale: float = 1) -> Rows:
    return clothes().mapped(lambda images: scale * halved(images))


# After the rows and the model come the target, the population, the cohort and the rounds.
DEVELOPMENT = {
    "rare deaths": Entry(
        "silos, linear",
        lambda: Task(*_table(outcome("flchain", within=730)), "binary", 5500, 550, 100),
        rare=True,
    ),
    "digits": Entry(
        "silos, linear", lambda: Task(digits(), linear(784, 10), "classes", 4000, 200, 100)
    ),
    "physiology score": Entry(
        "silos, linear",
        lambda: Task(*_table(measurement("support2", "num_sps")), "regression", 6000, 600, 30),
    ),
    "heart disease, unscaled": Entry(
        "silos, linear",
        lambda: Task(*_table(outcome("Framingham", scaled=False)), "binary", 3200, 320, 100),
    ),
    "head on verbs": Entry(
        "silos, linear",
        lambda: Task(texts.embeddings("verb"), linear(384, 8), "classes", 4500, 300, 50),
    ),
    "MLP on digits": Entry(
        "silos, deeper", lambda: Task(digits(), mlp(784, 32, 10), "classes", 4000, 200, 100)
    ),
    "CNN on clothes": Entry(
        "silos, deeper",
        lambda: Task(clothes()[:12_000].mapped(patches), cnn(tanh), "classes", 10_000, 250, 100),
    ),
    "MLP on survival estimates": Entry(
        "silos, deeper",
        lambda: Task(
            *_table(measurement("support2", "num_surv6m"), 32, 32), "regression", 7000, 350, 100
        ),
    ),
    "MLP on clothes, unscaled": Entry(
        "silos, deeper",
        lambda: Task(_small_clothes(255), mlp(196, 32, 10), "classes", 18_000, 300, 200),
    ),
    "nodes: digits": Entry(
        "nodes", lambda: Task(digits(), linear(784, 10), "classes", 2000, 100, 100, Local(2, 0.1))
    ),
    "nodes: MLP on clothes, skewed": Entry(
        "nodes",
        lambda: Task(
            _small_clothes(), mlp(196, 24, 10), "classes", 1500, 75, 60, Local(12, 0.02, 3, True)
        ),
    ),
    "nodes: LoRA on verbs": Entry(
        "nodes",
        lambda: Task(texts.first_tokens("verb"), lora(8), "classes", 1600, 50, 32, Local(3, 0.5)),
    ),
    "nodes: deaths in hospital": Entry(
        "nodes",
        lambda: Task(
            *_table(outcome("support2", within=30)), "binary", 600, 60, 40, Local(10, 0.01, 5)
        ),
    ),
}

REPORTED = {
    "rare cancer deaths": Entry(
        "silos, linear",
        lambda: Task(*_table(outcome("prostateSurvival")), "binary", 10_000, 500, 100),
        rare=True,
    ),
    "clothes": Entry(
        "silos, linear",
        lambda: Task(clothes()[:12_000], linear(784, 10), "classes", 10_000, 400, 150),
    ),
    "blood pressure": Entry(
        "silos, linear",
        lambda: Task(*_table(measurement("Framingham", "num_sbp")), "regression", 3200, 200, 80),
    ),
    "relapse, unscaled": Entry(
        "silos, linear",
        lambda: Task(*_table(outcome("nwtco", scaled=False)), "binary", 2800, 400, 70),
    ),
    "head on nouns": Entry(
        "silos, linear",
        lambda: Task(texts.embeddings("noun"), linear(384, 6), "classes", 3000, 300, 30),
    ),
    "MLP on clothes": Entry(
        "silos, deeper",
        lambda: Task(_small_clothes(), mlp(196, 48, 24, 10), "classes", 18_000, 400, 150),
    ),
    "CNN on digits": Entry(
        "silos, deeper",
        lambda: Task(digits().mapped(patches), cnn(relu), "classes", 4000, 250, 80),
    ),
    "MLP on intensive care": Entry(
        "silos, deeper",
        lambda: Task(*_table(measurement("rhc", "num_aps1"), 32), "regression", 4400, 400, 60),
    ),
    "LoRA on nouns": Entry(
        "silos, deeper", lambda: Task(texts.first_tokens("noun"), lora(6), "classes", 4500, 150, 40)
    ),
    "nodes: CNN on digits": Entry(
        "nodes",
        lambda: Task(
            digits().mapped(patches),
            cnn(relu, normalised=True),
            "classes",
            1000,
            50,
            60,
            Local(4, 0.05, 2),
        ),
    ),
    "nodes: next word": Entry(
        "nodes",
        lambda: Task(texts.words(), next_word(), "classes", 2400, 80, 60, Local(16, 0.3, 2)),
    ),
    "nodes: head on nouns, skewed": Entry(
        "nodes",
        lambda: Task(
            texts.embeddings("noun"), linear(384, 6), "classes", 800, 40, 40, Local(6, 1.0, 3, True)
        ),
    ),
    "nodes: clothes": Entry(
        "nodes",
        lambda: Task(
            _small_clothes(), linear(196, 10), "classes", 3000, 100, 120, Local(6, 0.003, 2)
        ),
    ),
}
