"""Finds out how to drive a strategy, by trying: its rounds, cohort, arrays and worst update size.

A few attributes of the strategy serve as hints for the set-up. No measurement rests on them.
"""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np
from flwr.app import Message
from flwr.serverapp.strategy import Strategy

from fl_dpftrl import checks
from fl_dpftrl.plans.plan import Plan
from fl_dpftrl.silos import answer
from fl_dpftrl.simulations.audit.trials.inside import consortium_in
from fl_dpftrl.simulations.audit.trials.play import StoppedError, Transcript, play
from fl_dpftrl.simulations.audit.trials.shifts import Shift, measure_shift
from fl_dpftrl.simulations.audit.trials.stand_in import SMALLEST_ARRAY, StandInModel
from fl_dpftrl.simulations.audit.trials.subject import (
    MAX_COHORT,
    MAX_POPULATION,
    MAX_ROUNDS,
    OVERSIZED,
    Reply,
    Silos,
    Subject,
    everyone,
)

_POPULATIONS = (1_000, 10_000, 100_000)
_SILOS = (2, 4, 8, 16, 32, 64, 128)
_SPARE_PER_ROUND, _MOST_SPARE = 32, 8192
_SMALLEST_SIZE = 1e-5


def scout(
    build: Callable[[], Strategy],
    names: Sequence[str],
    metrics: Mapping[str, float],
    rounds: int | None,
    population: int | None,
    rng: np.random.Generator,
    silo: Callable[..., Message] | None = None,
) -> tuple[Subject, Transcript]:
    """The subject, and one ordinary run of it."""
    example = build()
    plan = stated if isinstance(stated := getattr(example, "plan", None), Plan) else None
    records = plan is not None and plan.unit == "record"
    if silo is not None and not (records and callable(silo)):
        raise ValueError('silo must be a function, and goes with a plan of unit="record".')
    if plan:
        checks.whole("rounds", rounds or plan.rounds, at_most=min(plan.rounds, MAX_ROUNDS))
    names = list(dict.fromkeys([*names, *_named_keys(example)]))
    subject = Subject(build, StandInModel(names, names, SMALLEST_ARRAY), metrics, 0, 0, rounds or 0)
    if plan and (turns := plan.rule.turns):
        population = checks.whole(
            "population", population or plan.population, at_most=MAX_POPULATION
        )
        cohort = max(1, round(population * (1 - plan.holdout) * turns.probability / turns.groups))
        cohort = checks.whole("cohort", cohort, at_most=MAX_COHORT)
        subject = replace(subject, turns=turns, cohort=cohort, holdout=plan.holdout)
    sizes = [population] if population else _populations(example)
    options = {size: replace(subject, population=size, crowd=size) for size in sizes}
    if records:
        ways = _silos(example, silo or answer)
        options = {silos.count: replace(options[sizes[0]], silos=silos) for silos in ways}
    subject, run = _first_run(options)

    moved = (run.changes != 0).reshape(len(run.asked), len(names), -1).any(axis=2)
    if not moved.any():
        raise ValueError("The strategy never changed the model, so there is nothing to audit.")
    rounds, cohort = moved.shape[0], subject.cohort or len(run.asked[0])
    trained = list(itertools.compress(names, moved.any(axis=0)))
    subject = replace(
        subject,
        rounds=rounds,
        cohort=cohort,
        first_step=int(moved.any(axis=1).argmax()),
        looks=run.looks,
    )
    subject = replace(
        subject, model=StandInModel(names, trained, _array_size(subject, len(trained)))
    )
    subject = replace(subject, absent=None if _bears_silence(subject) else Reply())
    if not subject.turns and _steerable(subject):
        subject = replace(subject, crowd=cohort)
    return replace(subject, size=_worst_size(subject, rng)), run


def _silos(strategy: Strategy, silo: Callable[..., Message]) -> list[Silos]:
    """As many as the strategy names, or else the numbers to try."""
    if found := consortium_in(strategy):
        count, colluders = len(found[0].consortium.keys), found[0].consortium.colluders
        return [Silos(silo, count, in_consortium=True, colluders=min(colluders, count - 1))]
    named = getattr(getattr(getattr(strategy, "_run", None), "selection", None), "silos", 0)
    return [Silos(silo, count) for count in ([named] if named else _SILOS)]


def _named_keys(strategy: Strategy) -> list[str]:
    """The keys that our strategies' arguments name, and that a model must therefore have."""
    settings = getattr(getattr(strategy, "_run", None), "settings", None)
    return [*settings.frozen_keys, *(settings.nonnegative_keys or ())] if settings else []


def _populations(strategy: Strategy) -> Sequence[int]:
    """Flower's DP wrappers need just as many nodes as make their FedAvg sample the right number."""
    inner = getattr(strategy, "strategy", strategy)
    cohort = getattr(strategy, "num_sampled_clients", 0)
    fraction = getattr(inner, "fraction_train", 0)
    if not (cohort and fraction):
        return _POPULATIONS
    fewest = next(n for n in itertools.count(int(cohort / fraction)) if n * fraction >= cohort)
    return [max(fewest, getattr(inner, "min_available_nodes", 0))]


def _first_run(options: Mapping[int, Subject]) -> tuple[Subject, Transcript]:
    """Every node sends a small update. Connect more of them until the strategy runs."""
    errors = []
    for subject in options.values():
        try:
            return subject, play(subject, everyone(Reply(1e-7)))
        except StoppedError as error:
            errors.append(error)
    tried = ", then ".join(f"{nodes:,}" for nodes in options)
    raise ValueError(
        f"An ordinary run failed with {tried} nodes. If it needs other nodes, arrays or metrics, "
        f"give population, arrays or metrics. {errors[0]}"
    ) from errors[0]


def _array_size(subject: Subject, arrays: int) -> int:
    """Room for a direction for each canary or round, and for spare ones that show only noise."""
    width = max(subject.seats, subject.rounds) + min(_SPARE_PER_ROUND * subject.rounds, _MOST_SPARE)
    return SMALLEST_ARRAY * math.ceil(width / arrays / SMALLEST_ARRAY)


def _steerable(subject: Subject) -> bool:
    try:
        run = play(replace(subject, crowd=subject.cohort), everyone(subject.absent), impatient=True)
    except StoppedError:
        return False
    return all(len(asked) == subject.cohort for asked in run.asked)


def _bears_silence(subject: Subject) -> bool:
    """Whether the strategy still steps when nobody answers."""
    try:
        return bool(play(subject, everyone(None)).changes[subject.first_step].any())
    except StoppedError:
        return False


def _worst_size(subject: Subject, rng: np.random.Generator) -> float:
    """Far above any clipping norm, so that the strategy's own clipping sets the size.

    A strategy that discards large updates instead gets about the largest that it accepts.
    """

    def shift(size: float) -> Shift:
        try:
            return measure_shift(subject, rng, lambda unit: Reply(size * unit), most_runs=32)
        except StoppedError:
            return Shift(0.0, 0.0, 1)

    oversized = shift(OVERSIZED)
    if oversized.visible:
        return OVERSIZED
    size = OVERSIZED / 4
    while not shift(size).exceeds(oversized):
        size /= 4
        if size < _SMALLEST_SIZE:
            return OVERSIZED
    for step in 2 ** (0.5 ** np.arange(6)):
        if shift(size * step).exceeds(oversized):
            size *= float(step)
    return size
