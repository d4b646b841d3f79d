"""The questions of `score`, for each task and for nodes' own metrics."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from fl_dpftrl import checks
from fl_dpftrl.parts.cells import MOST_CATEGORIES
from fl_dpftrl.parts.counts import Histogram
from fl_dpftrl.parts.moments import Moments
from fl_dpftrl.parts.source import MOST_MODELS, SMALLEST_PROBABILITY, TASKS, Source
from fl_dpftrl.questions.asking import Inquiry
from fl_dpftrl.questions.describing import MOST_COLUMNS, RANGING
from fl_dpftrl.questions.estimate import Estimate, listed
from fl_dpftrl.questions.reading import risks
from fl_dpftrl.questions.reading.counts import CERTAIN, Counting, Counts, ask, count
from fl_dpftrl.questions.reading.distribution import Distribution, Layout
from fl_dpftrl.questions.reading.ranging import Bounds, Sketch, sketch
from fl_dpftrl.questions.scores import Scores, compared
from fl_dpftrl.questions.statistics import LARGEST_BOUND, checked_bounds

RISK_RANGING = 0.12
"""The part of the budget that finds where the risks of two classes lie."""
BINARY_SHARES = {"log_odds": 0.62, "log_loss": 0.14, "brier": 0.1, "correct": 0.07, "risk": 0.07}
_UNIT = Layout((0.0, 1.0))
_LOSSES = Layout((0.0, 2.0, 4.5, -math.log(SMALLEST_PROBABILITY)))
_COUNTING_CLASSES = 0.05
_CLASSES_FOUND = 100
_TOO_FEW = (
    "Too few {}: the noise is large, so the intervals are wide. Hold more out, or score {} at once."
)
_TIED = "Many risks are equal or nearly so. Their unknown order widens the AUC's interval."
_USABLE = {
    "binary": "a probability from 0 to 1, and an observed 0 or 1",
    "classes": "a probability for each class, and an observed class that is counted from 0",
    "regression": "one finite prediction, and a finite observed value",
}


@dataclass(frozen=True)
class Task:
    """The checked arguments of `score`."""

    kind: str
    names: tuple[str, ...]
    classes: tuple[str, ...] | None
    bounds: Bounds | None


def checked_task(
    task: object, names: object, *, classes: object = None, bounds: object = None
) -> Task:
    """Check the arguments of `score`. `classes` is their number, or a list of their names."""
    kind = checks.choice("task", task, TASKS)
    if classes is not None and kind != "classes":
        raise ValueError(f"classes is for task='classes', and the task is {kind!r}.")
    if bounds is not None and kind != "regression":
        raise ValueError(f"bounds is for task='regression', and the task is {kind!r}.")
    labels = None
    if classes is not None:
        if not isinstance(classes, list | tuple):
            classes = range(checks.whole("classes", classes, at_least=2, at_most=MOST_CATEGORIES))
        labels = _distinct("classes", list(map(str, classes)), 2, MOST_CATEGORIES)
    ends = None if bounds is None else checked_bounds("bounds", bounds)
    return Task(kind, _distinct("The models", names, 1, MOST_MODELS), labels, ends)


def score(
    inquiry: Inquiry, task: object, names: object, *, classes: object = None, bounds: object = None
) -> list[Scores]:
    """Scores for each name, in the order of `Units.predicted`. It asks up to three questions."""
    checked = checked_task(task, names, classes=classes, bounds=bounds)
    ways = {"binary": _binary, "classes": _classes, "regression": _regression}
    return compared(ways[checked.kind](inquiry, checked))


def checked_metrics(ranges: object) -> dict[str, Bounds]:
    """Check the `metrics` argument of `score`."""
    if not isinstance(ranges, Mapping):
        raise ValueError(f"metrics must map names to bounds (low, high), and is {ranges!r}.")
    names = _distinct("metrics", list(ranges), 1, MOST_COLUMNS)
    return {name: checked_bounds(f"metrics[{name!r}]", ranges[name]) for name in names}


def score_metrics(inquiry: Inquiry, ranges: object, name: str = "") -> Scores:
    """Each metric's mean over the nodes that gave it. One question, since nodes evaluate for it."""
    checked = checked_metrics(ranges)
    parts = [Moments(Source("metric", key), bounds) for key, bounds in checked.items()]
    found = dict(zip(checked, count(inquiry, parts, 1.0), strict=True))
    means = {key: _mean(checked[key], counts) for key, counts in found.items()}
    nodes = {key: counts.people(counts.present) for key, counts in found.items()}
    notes = []
    if few := [key for key, counts in found.items() if counts.too_few]:
        notes.append(_TOO_FEW.format(f"nodes gave {listed(few)}", "fewer metrics"))
    if absent := [key for key, counts in found.items() if counts.share(-1).low > 0.5]:
        notes.append(f"Most nodes gave no number for {listed(absent)}. Check the spelling.")
    first = next(iter(found.values()))
    answered = first.people(np.ones(len(first.values)))
    return Scores(name, "metrics", answered, means, tuple(notes), nodes=nodes)


def _binary(inquiry: Inquiry, task: Task) -> list[Scores]:
    models = range(len(task.names))
    wanted = [(Source("binary", "log_odds", model), risks.LOG_ODDS) for model in models]
    outcomes = Histogram(Source("binary", "observed"), (0.5,), share=0.3)
    sketches, (split,) = sketch(inquiry, wanted, RISK_RANGING, [outcomes])
    own = (1 - RISK_RANGING) * BINARY_SHARES["log_odds"] / len(models)
    rarer = max(split.totals[:2].min(), split.noise[0], 1.0)
    bins = risks.bins_for(rarer * inquiry.mu * math.sqrt(own))
    edges = [risks.edges_for(found, bins) for found in sketches]
    layouts = {"log_loss": _LOSSES, "brier": _UNIT, "correct": _UNIT, "risk": _UNIT}
    asked: list[dict[str, Counting]] = [
        {"log_odds": Histogram(wanted[model][0], edges[model], 2, BINARY_SHARES["log_odds"])}
        | {
            key: Moments(Source("binary", key, model), layout.knots, BINARY_SHARES[key])
            for key, layout in layouts.items()
        }
        for model in models
    ]
    scores = []
    for model, found in enumerate(_count_each(inquiry, asked, 1 - RISK_RANGING)):
        curve = risks.Risks(sketches[model], edges[model], found["log_odds"])
        estimates = {
            "auc": curve.auc,
            "log_loss": Distribution(_LOSSES, found["log_loss"]).mean,
            "brier": _mean((0, 1), found["brier"]),
            "accuracy": _mean((0, 1), found["correct"]),
            "mean_risk": _mean((0, 1), found["risk"]),
            "observed_risk": curve.observed,
        }
        plain = _scores(task, model, estimates, found["correct"], curve.too_few)
        if curve.tied:
            plain = replace(plain, notes=(*plain.notes, _TIED))
        scores.append(
            replace(
                plain, calibration=curve.calibration, roc=curve.roc, correction=curve.correction
            )
        )
    return scores


def _classes(inquiry: Inquiry, task: Task) -> list[Scores]:
    labels = task.classes or _find_classes(inquiry)
    asked: list[dict[str, Counting]] = []
    for model in range(len(task.names)):
        correct = Source("classes", "correct", model)
        loss = Moments(Source("classes", "log_loss", model), _LOSSES.knots, 0.3)
        asked.append({"correct": Moments(correct, _UNIT.knots, 0.3), "log_loss": loss})
        if labels:
            asked[-1]["each"] = Histogram(correct, (0.5,), len(labels), 0.4)
    scores = []
    fraction = 1.0 if task.classes else 1 - _COUNTING_CLASSES
    for model, found in enumerate(_count_each(inquiry, asked, fraction)):
        estimates = {
            "accuracy": _mean((0, 1), found["correct"]),
            "log_loss": Distribution(_LOSSES, found["log_loss"]).mean,
        }
        each = {label: _of_class(found["each"], place) for place, label in enumerate(labels)}
        plain = _scores(task, model, estimates, found["correct"])
        notes = list(plain.notes)
        if not labels:
            notes.append(
                "The number of classes was not found. Give classes= for each one's recall."
            )
        elif found["each"].share(-1).minus(found["correct"].share(-1)).low > 0.02:
            notes.append(f"Some people's class is past the {len(labels):,} that are listed.")
        if rare := [
            key for key, own in each.items() if own["recall"].high - own["recall"].low > 0.5
        ]:
            notes.append(f"Too few people for the recall of {listed(rare)}.")
        scores.append(replace(plain, classes=each, notes=tuple(notes)))
    return scores


def _find_classes(inquiry: Inquiry) -> tuple[str, ...]:
    """Every row has as many probabilities as there are classes, so one bin holds everyone."""
    part = Histogram(Source("classes", "classes"), tuple(range(1, _CLASSES_FOUND + 2)))
    (answer,) = ask(inquiry, [part], _COUNTING_CLASSES)
    classes = int(np.argmax(answer.totals[:-1]))
    certain = answer.totals[classes] > CERTAIN * answer.noise[classes]
    return tuple(map(str, range(classes))) if certain and 2 <= classes <= _CLASSES_FOUND else ()


def _of_class(counts: Counts, place: int) -> dict[str, Estimate]:
    members, right = np.zeros((2, len(counts.values)))
    members[2 * place : 2 * place + 2] = right[2 * place + 1] = 1
    return {"share": counts.ratio(members, counts.present), "recall": counts.ratio(right, members)}


def _regression(inquiry: Inquiry, task: Task) -> list[Scores]:
    low, high = task.bounds or (-LARGEST_BOUND, LARGEST_BOUND)
    sizes = [Source("regression", "absolute_error", model) for model in range(len(task.names))]
    observed = Source("regression", "observed")
    wanted = [(observed, (low, high)), *((source, (0.0, high - low)) for source in sizes)]
    sketches, _ = sketch(inquiry, wanted, RANGING)
    outcome, *errors = [(own if task.bounds else _narrowed(own)).layout() for own in sketches]
    signed = [Layout((*(-x for x in own.knots[:0:-1]), *own.knots[1:])) for own in errors]
    asked: list[dict[str, Counting]] = [{"observed": Moments(observed, outcome.knots, 0.7)}]
    for source, unsigned, both in zip(sizes, errors, signed, strict=True):
        error = Moments(replace(source, name="error"), both.knots, 0.3)
        asked.append({"size": Moments(source, unsigned.knots), "error": error})
    first, *rest = _count_each(inquiry, asked, 1 - RANGING)
    spread, scores = Distribution(outcome, first["observed"]), []
    for model, found in enumerate(rest):
        size = Distribution(errors[model], found["size"])
        core = len(errors[model].knots) - 2
        estimates = {
            "rmse": size.root_mean_square,
            "mae": size.mean,
            "mean_error": Distribution(replace(signed[model], core=core), found["error"]).mean,
            "r2": spread.explained(size),
        }
        lost = not (sketches[0].found and sketches[1 + model].found)
        plain = _scores(task, model, estimates, found["size"], lost)
        limits = (
            f"An error counts as at most {errors[model].knots[-1]:,.4g}, and for 'r2' an observed "
            f"value is clamped to between {outcome.knots[0]:,.4g} and {outcome.knots[-1]:,.4g}."
        )
        advice = "" if task.bounds else " These limits were found with noise. bounds= sets them."
        scores.append(replace(plain, notes=(*plain.notes, limits + advice)))
    return scores


def _narrowed(found: Sketch) -> Sketch:
    """With bounds of its own, some way past where people were found."""
    (low, high), median = found.bounds, found.quantiles(0.5)
    start, end = median + 3 * (found.edges[[0, -1]] - median)
    return replace(found, bounds=(0.0 if low == 0 else max(start, low), min(end, high)))


def _count_each(
    inquiry: Inquiry, asked: Sequence[Mapping[str, Counting]], fraction: float
) -> list[dict[str, Counts]]:
    found = iter(count(inquiry, [part for own in asked for part in own.values()], fraction))
    return [{key: next(found) for key in own} for own in asked]


def _mean(bounds: Bounds, counts: Counts) -> Estimate:
    """Of a `Moments` with one piece."""
    low, high = bounds
    return counts.ratio(np.array([low, (low + high) / 2, high, 0.0]), counts.present, bounds)


def _scores(
    task: Task, model: int, estimates: dict[str, Estimate], counts: Counts, few: bool = False
) -> Scores:
    notes = []
    if few or counts.too_few:
        whom = "people, or too few with one outcome" if task.kind == "binary" else "people"
        notes.append(_TOO_FEW.format(whom, "fewer models"))
    left_out = counts.share(-1)
    if left_out.low > left_out.value / 2 + 1e-9:  # About four standard deviations.
        notes.append(f"{left_out:.0%} were left out. A row needs {_USABLE[task.kind]}.")
    people = counts.people(counts.present)
    return Scores(task.names[model], task.kind, people, estimates, tuple(notes))


def _distinct(what: str, names: object, fewest: int, most: int) -> tuple[str, ...]:
    if not isinstance(names, list | tuple) or not fewest <= len(names) <= most:
        raise ValueError(f"{what} must number {fewest} to {most:,}.")
    if not all(isinstance(name, str) for name in names) or len(set(names)) < len(names):
        raise ValueError(f"{what} must be named by different strings, and are {names!r}.")
    return tuple(names)
