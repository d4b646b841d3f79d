"""From a round's noisy mean to the next weights. All of this is post-processing."""

import math
from dataclasses import asdict, replace
from typing import Protocol

import numpy as np

from fl_dpftrl.aggregation.optimizers import Optimizer
from fl_dpftrl.mechanisms.contract import Doubles, Floats
from fl_dpftrl.parts.contract import Reading
from fl_dpftrl.parts.norms import Clipped, Lengths
from fl_dpftrl.parts.vote import NORM_METRIC
from fl_dpftrl.steering.choices import Choices
from fl_dpftrl.strategies.run.settings import Settings
from fl_dpftrl.strategies.run.state import TrainingState

RATE_METRIC = "server-learning-rate"


class Stepper(Protocol):
    def take(self, span: slice, noisy: Doubles) -> None:
        """A tile of the noisy sum of updates, while it is in the processor's cache."""

    def finish(self, reading: Reading, excess: float) -> None:
        """`excess` is how many times the plan's variance the noise has."""


def stepper_of(state: TrainingState, settings: Settings) -> Stepper:
    return (_Chosen if "choices" in state.notes else _Given)(state, settings)


class _Given:
    """The user's own norm and optimiser."""

    def __init__(self, state: TrainingState, settings: Settings) -> None:
        self._state, self._optimizer = state, settings.optimizer
        # While the count takes more, the update is weaker and the noise is not: it must cancel.
        self._scale = math.sqrt(state.vector.update_share / state.usual_share) / state.cohort

    def take(self, span: slice, noisy: Doubles) -> None:
        state = self._state
        noisy *= self._scale
        _step(state, self._optimizer, span, state.moments, noisy, 1.0)

    def finish(self, reading: Reading, excess: float) -> None:
        return None


class _Chosen:
    """The first two moments are the sum of the mean updates, in clipping norms, and the average.

    With our own step, weights = initial weights + step · smooth, where smooth follows that sum.
    An optimiser of the user's takes the sum as it comes, and leaves it at zero.
    """

    def __init__(self, state: TrainingState, settings: Settings) -> None:
        self._state, self._settings, self._squares = state, settings, list[float]()
        self._scale = math.sqrt(state.vector.update_share) / state.clipping_norm / state.cohort

    def take(self, span: slice, noisy: Doubles) -> None:
        noisy *= self._scale
        self._state.moments[0, span] += noisy
        self._squares.append(_square(noisy))

    def finish(self, reading: Reading, excess: float) -> None:
        state, number = self._state, self._state.round + 1
        old, facts, optimizer = (
            Choices(**state.notes["choices"]),
            state.facts,
            self._settings.optimizer,
        )
        votes = old.votes + float(reading.measured.get(Clipped, [0])[0])
        new = replace(old, votes=votes, swings=old.swings + math.fsum(self._squares))
        in_sum = excess * state.variances.of_stretches([0], number)[0] / state.cohort**2
        in_rounds = excess * state.variances.of_rounds(number) / state.cohort**2
        if old.typical:
            new = self._move(new, reading, in_sum, in_rounds)
            new = self._average(new, number)
        elif Lengths in reading.measured:
            new = new.measured(facts, reading.measured, math.sqrt(in_sum))
            if new.typical and self._settings.rate_is_given and optimizer.name == "sgd":
                rate = float(np.mean(optimizer.learning_rates))
                new = new.for_a_rate(facts, rate, optimizer.momentum) if rate else new
        reading.clipping_norm = new.norm(facts, number)
        state.notes = {**state.notes, "choices": asdict(new)}

    def _move(self, new: Choices, reading: Reading, in_sum: float, in_rounds: Doubles) -> Choices:
        state, optimizer = self._state, self._settings.optimizer
        total, unit = state.moments[0], 1 / (self._scale * state.cohort)
        reading.metrics[NORM_METRIC] = state.clipping_norm
        if state.arguments["chooses the step"]:
            step = new.corrected_step(
                state.facts, optimizer.momentum, _square(total), in_sum, in_rounds
            )
            own, smooth = state.layout.statistics, state.moments[2]
            averaged = state.weights[own] + unit * (total[own] - smooth[own])
            move = -new.step * smooth
            smooth += (1 - optimizer.momentum) * (total - smooth)
            move += step * smooth
            for slot in state.layout.slots:
                if slot.key == state.facts.bias:
                    move[slot.span] *= new.bias_scale
            state.weights += move
            state.weights[own], smooth[own] = averaged, total[own]
            reading.metrics[RATE_METRIC] = step * (1 - optimizer.momentum) / unit
            return replace(new, step=step)
        if not self._settings.rate_is_given:  # An adaptive optimiser divides by the means' spread.
            spread = math.sqrt(in_rounds.mean() + 1 / (state.cohort * state.layout.size))
            rate = reading.metrics[RATE_METRIC] = new.first_step(state.facts) * (
                spread + optimizer.tau
            )
            optimizer = replace(optimizer, learning_rates=(rate,) * state.plan.rounds)
        plain = optimizer.name == "sgd"
        mean = total * (unit if plain else 1.0)
        _step(
            state, optimizer, slice(0, len(total)), state.moments[2:], mean, 1.0 if plain else unit
        )
        total[:] = 0
        return new

    def _average(self, new: Choices, number: int) -> Choices:
        state, average = self._state, self._state.moments[1]
        if number <= state.facts.averaged_after:
            return new
        average += (state.weights - average) / (new.averaged + 1)
        if number == state.plan.rounds:
            state.weights[:] = average
        return replace(new, averaged=new.averaged + 1)


def _step(
    state: TrainingState,
    optimizer: Optimizer,
    span: slice,
    moments: Floats,
    mean: Floats,
    unit: float,
) -> None:
    """Running statistics take the plain mean, times `unit`. Momentum would carry them past it."""
    statistics = state.layout.statistics
    own = statistics[slice(*statistics.searchsorted([span.start, span.stop]))]
    averaged = state.weights[own] + unit * mean[own - span.start]
    optimizer.step(state.round + 1, state.weights[span], moments[:, span], mean)
    state.weights[own] = averaged


def _square(values: Floats) -> float:
    return float(np.einsum("i,i", values, values, dtype=np.float64))
