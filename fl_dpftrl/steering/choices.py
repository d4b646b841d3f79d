"""The norm, the step and the momentum, for a run that was given no norm.

The first rounds only measure the typical norm of an update. The norm and a first step follow from
that and from public facts. The step is then corrected by how far the updates have added up.
docs/explanation/settings.md gives the reasons, and the tasks that the constants were fitted on.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from fl_dpftrl.mechanisms.contract import Doubles
from fl_dpftrl.parts.contract import RoundPart
from fl_dpftrl.parts.norms import CENTRES, LARGEST_SCALE, Balance, Clipped, Lengths, bells
from fl_dpftrl.plans.plan import Plan

MEASURING_NORM = 1e9
"""No node's own clipping may hide the norm of its update."""
IDLE_SHARE = 1e-4
"""The layout of a run's vector is fixed, so what a round has no use for gets next to nothing."""

# In pairs, the second is for a model with few outputs.
_QUIET_RATIOS, _NORMS, _QUIET_NORM = (0.002, 0.02), (0.03, 0.7), 2.5
_CERTAIN, _BALANCE = 5.5, 3.0
_VOTE_SHARE, _CLIPPED = 0.05, 0.005
_LINEAR, _DEEPER, _NODES, _NOISE_FLOOR = 1.0, 0.26, 0.15, 0.01
_USUAL_ERRORS, _SHORT = (0.15, 2.0), 15
_GOAL, _GOAL_FLOOR, _SWINGS = 0.35, 0.05, 0.4
_MOMENTUM, _MEMORIES, _LONG = 0.85, 3, 100
_AVERAGED, _AVERAGED_IF_QUIET = 0.3, 0.6


def momentum_for(rounds: int) -> float:
    return min(_MOMENTUM, max(0.0, 1 - _MEMORIES / rounds))


def can_measure(plan: Plan, cohort: int, excess: float) -> bool:
    """Whether a whole cohort with equal norms would show them in the first half of the run."""
    rounds = np.arange(1, plan.rounds // 2 + 1)
    noise = plan.noise_multiplier * np.sqrt(excess * plan.factorization.row_errors()[: len(rounds)])
    return bool((rounds * cohort > _CERTAIN * noise).any())


def bias_of(shapes: Mapping[str, tuple[int, ...]]) -> str | None:
    """The key of the bias, if these look like a linear model's weights and bias."""
    keys = sorted(shapes, key=lambda key: (len(shapes[key]), shapes[key]))
    linear = len(keys) == 2 and len(shapes[keys[0]]) < 2 and len({*shapes.values()}) == 2
    return keys[0] if linear else None


@dataclass(frozen=True)
class Facts:
    """What is public. `noise` is the plan's rmse over the cohort."""

    shapes: tuple[tuple[int, ...], ...]
    of_nodes: bool
    rounds: int
    noise: float
    bias: str | None = None
    """The key of a linear model's bias, where silos can scale its gradient."""

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes))

    @property
    def deeper(self) -> bool:
        return sum(len(shape) > 1 for shape in self.shapes) > 1

    @property
    def few_outputs(self) -> bool:
        """Whether it looks like a model of a risk or a number, and not of one of many classes."""
        narrow = any(len(shape) == 2 and min(shape) <= 2 for shape in self.shapes)
        return narrow or all(len(shape) < 2 for shape in self.shapes)

    @property
    def quiet(self) -> bool:
        """Whether the run can afford to clip almost nobody."""
        return self.noise * math.sqrt(self.size) / self.rounds <= _QUIET_RATIOS[self.few_outputs]

    @property
    def averaged_after(self) -> int:
        """The last model is the mean of those of the later rounds."""
        return math.floor(self.rounds * (1 - (_AVERAGED_IF_QUIET if self.quiet else _AVERAGED)))


@dataclass(frozen=True)
class Choices:
    """What the run has found so far. Sums are of noised values over the cohort."""

    histogram: list[float] = field(default_factory=lambda: [0.0] * len(CENTRES))
    balances: list[float] = field(default_factory=lambda: [0.0] * len(CENTRES))
    bias_scale: float = 1.0
    """The bias is trained in units of this size, so that it keeps up with the weights."""
    error: float = 1.0
    """The typical norm of the bias's gradient, which is the model's error at the start."""
    typical: float = 0.0
    """The typical norm of an update, or 0 while it is being measured."""
    first_norm: float = MEASURING_NORM
    votes: float = 0.0
    swings: float = 0.0
    """The sum of the rounds' squared mean updates."""
    step: float = 0.0
    """How far the weights move for each clipping norm that the mean updates add up to."""
    averaged: int = 0

    def parts(self, facts: Facts, clipping_norm: float, room: float) -> list[RoundPart]:
        """`room` is the share that the run's other parts leave."""
        share = IDLE_SHARE if self.typical else (room - 2 * IDLE_SHARE) / (1 + bool(facts.bias))
        vote = _VOTE_SHARE if self.typical and facts.quiet else IDLE_SHARE
        parts: list[RoundPart] = [Lengths(share, clipping_norm), Clipped(vote)]
        return [*parts, Balance(share, facts.bias, self.bias_scale)] if facts.bias else parts

    def measured(self, facts: Facts, found: Mapping[type, Doubles], noise: float) -> Self:
        """`noise` is the deviation in a histogram's sum. It must not explain the peak."""
        lengths = np.add(self.histogram, found[Lengths])
        balances = np.add(self.balances, found.get(Balance, 0))
        typical, balance = _peak(lengths, noise), _peak(balances, noise) if facts.bias else _BALANCE
        if not (typical and balance):
            return replace(self, histogram=lengths.tolist(), balances=balances.tolist())
        scale = balance / _BALANCE
        error = typical / math.hypot(balance, 1) if facts.bias else 1.0
        if not 1 / LARGEST_SCALE < scale < LARGEST_SCALE:  # One of the two has no gradient.
            scale = error = 1.0
        typical *= math.hypot(balance, scale) / math.hypot(balance, 1)
        norm = typical * (_QUIET_NORM if facts.quiet else _NORMS[facts.few_outputs])
        known = replace(self, histogram=[], balances=[], bias_scale=scale, error=error)
        return replace(known, typical=typical, first_norm=norm)

    def for_a_rate(self, facts: Facts, rate: float, momentum: float) -> Self:
        """With a rate of the user's, the norm sets the step."""
        wanted = self.first_step(facts) * (1 - momentum) / rate
        norm = min(self.typical, max(1e-3 * self.typical, wanted))
        return self if facts.quiet else replace(self, first_norm=norm)

    def norm(self, facts: Facts, server_round: int) -> float:
        """In a quiet run it rises until hardly anyone is clipped, since clipping biases risks."""
        if not (self.typical and facts.quiet):
            return self.first_norm
        clipped = self.votes / math.sqrt(_VOTE_SHARE) - _CLIPPED * server_round
        gain = 0.05 / max(facts.noise, 0.05)
        return self.first_norm * math.exp(min(gain * max(0.0, clipped), 30.0))

    def first_step(self, facts: Facts) -> float:
        """It leaves about a fixed amount of noise in each weight."""
        if facts.of_nodes:  # A node's norm says more of its own learning rate than of the model.
            tolerated = _NODES
        elif facts.deeper:
            tolerated = _DEEPER / math.sqrt(max(1.0, self.typical))
        else:
            # An unusual error means a regression in other units, or a start near the goal.
            units = self.error / float(np.clip(self.error, *_USUAL_ERRORS))
            tolerated = _LINEAR * units**2 / self.typical
        if facts.quiet:  # Weights that jitter give too low a risk, and a long run has time.
            tolerated *= min(1.0, _LONG / facts.rounds)
        # A short run has no time to recover from a step that is too long.
        return tolerated / math.hypot(facts.noise, _NOISE_FLOOR * max(1.0, _SHORT / facts.rounds))

    def corrected_step(
        self, facts: Facts, momentum: float, square: float, in_sum: float, in_rounds: Doubles
    ) -> float:
        """Larger if the updates have added up to more than a good step would have let them.

        `square` is that of their sum. The last two are the noise's variances in one coordinate.
        """
        size, root = facts.size, math.sqrt(2 * facts.size)
        signal, doubt = max(0.0, square - size * in_sum), root * in_sum
        swings = self.swings - size * in_rounds.sum() - 2 * root * np.linalg.norm(in_rounds)
        goal = _GOAL * (facts.noise * math.sqrt(size) + _GOAL_FLOOR)
        goal *= math.sqrt(len(in_rounds) / facts.rounds)
        correction = (signal + doubt) / (goal + _SWINGS * max(0.0, swings) + doubt)
        # With less momentum than our own, a step of the same size is less stable.
        caution = min(1.0, (1 - momentum_for(facts.rounds)) / (1 - momentum))
        return float(self.first_step(facts) * caution * correction)


def _peak(histogram: Doubles, noise: float) -> float | None:
    candidates = np.exp(np.linspace(CENTRES[0], CENTRES[-1], 401))
    fits = bells(candidates) @ histogram
    return float(candidates[fits.argmax()]) if fits.max() > _CERTAIN * noise else None
