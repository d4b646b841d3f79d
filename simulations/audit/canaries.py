"""The canaries, and the best linear test for whether one of them took part.

Along a canary's direction, the model's changes over the rounds are R·x + noise, where x is ±1 in
the canary's rounds. With the noise's covariance L·Lᵀ and W = L⁻¹·R, the best linear test is the
product of W·x with L⁻¹·changes. It separates in from out by μ = ‖W·x‖ standard deviations.

W is the same whatever causal linear step follows the noise, such as momentum or a learning rate,
and also when the clipping norm adapts. L is not, so it is measured again under the canaries' own
behaviour. Errors in either cost power, and cannot overstate ε: the canaries come from other runs.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
from flwr.serverapp.strategy import Strategy
from numpy.typing import NDArray
from scipy.linalg import solve_triangular

from fl_dpftrl.privacy.participation import Participation
from fl_dpftrl.simulations.audit.schedule import worst_pattern
from fl_dpftrl.simulations.audit.statistics import Separation, separation
from fl_dpftrl.simulations.audit.trials.play import Transcript, play
from fl_dpftrl.simulations.audit.trials.stand_in import Directions, Values
from fl_dpftrl.simulations.audit.trials.subject import Reply, Subject

# A covariance from this many samples a round, or a response with this share of error in its
# energy, costs the test about 0.3% of μ.
_SAMPLES_PER_ROUND, _RESPONSE_ERROR = 160, 0.005
_MOST_RESPONSE_REPLIES = 5000
_REHEARSAL_CANARIES = 1000


@dataclass(frozen=True)
class Response:
    whitened: Values
    """W: column t is what one update in round t does to the models, in units of the noise."""
    pattern: Values
    """The worst x that was found."""

    @property
    def mu(self) -> float:
        return float(np.linalg.norm(self.whitened @ self.pattern))


@dataclass(frozen=True)
class Trial:
    """One run with a cohort of canaries. Matrices have a row a round, and a column a canary."""

    components: Values
    """The model's changes along each canary's direction, and then along the spare ones."""
    patterns: Values
    present: NDArray[np.bool_]
    strategy: Strategy

    def scores(self, response: Response, whitener: Values) -> Values:
        signals = response.whitened @ self.patterns
        seen = whitener @ self.components[:, : len(self.present)]
        lengths = np.linalg.norm(signals, axis=0)
        return np.asarray((signals * seen).sum(axis=0) / np.where(lengths > 0, lengths, 1))


class Noise:
    """The noise's covariance across rounds, pooled over directions in which nothing was sent."""

    def __init__(self, rounds: int) -> None:
        self._scatter, self._energy = np.zeros((rounds, rounds)), np.zeros(rounds)
        self._samples = 0

    @property
    def enough(self) -> bool:
        return self._samples >= _SAMPLES_PER_ROUND * len(self._scatter)

    def add(self, components: Values, used: int) -> None:
        spare = components[:, used:]
        self._scatter += spare @ spare.T
        self._energy += (components**2).sum(axis=1)
        self._samples += spare.shape[1]

    def whitener(self) -> Values:
        """L⁻¹. The ridge stands for rounding, where noise is missing or repeats."""
        ridge = np.diag(np.where(self._energy > 0, 1e-11 * self._energy, 1.0))
        factor = np.linalg.cholesky((self._scatter + ridge) / self._samples)
        return np.asarray(solve_triangular(factor, np.eye(len(factor)), lower=True))


def measure_response(subject: Subject, limits: Participation, rng: np.random.Generator) -> Response:
    """Each round's whole cohort pushes along a direction of that round's own."""
    rounds = subject.rounds
    noise, total, pushes, runs = Noise(rounds), np.zeros((rounds, rounds)), np.zeros(rounds), 0
    while True:
        for _ in range(runs or 1):
            components, counts = _push_each_round(subject, rng)
            noise.add(components, rounds)
            total += components[:, :rounds]
            pushes += counts
            runs += 1
        if not noise.enough:
            continue
        whitened = np.tril(noise.whitener() @ total) / pushes.clip(1)
        errors = np.arange(rounds, 0, -1) * runs / pushes.clip(1) ** 2  # In each column's energy.
        pattern = np.ones(rounds)
        if subject.steerable or subject.turns:
            pattern = worst_pattern(whitened.T @ whitened - np.diag(errors), limits)
        response = Response(whitened, pattern)
        precise = errors @ pattern**2 <= _RESPONSE_ERROR * response.mu**2
        if precise or 2 * runs * subject.cohort > _MOST_RESPONSE_REPLIES:
            return response


def rehearse(
    subject: Subject, response: Response, rng: np.random.Generator
) -> tuple[Values, Separation]:
    """L⁻¹ from runs like the real ones, and how well the test did on those runs."""
    noise = Noise(subject.rounds)
    trials: list[Trial] = []
    while not noise.enough or len(trials) < math.ceil(_REHEARSAL_CANARIES / subject.seats):
        trial = run_trial(subject, response.pattern, rng)
        used = len(trial.present)
        noise.add(trial.components, used)
        trials.append(replace(trial, components=trial.components[:, :used].copy()))
    whitener = noise.whitener()
    scores = np.concatenate([trial.scores(response, whitener) for trial in trials])
    return whitener, separation(scores, np.concatenate([trial.present for trial in trials]))


def run_trial(subject: Subject, pattern: Values, rng: np.random.Generator) -> Trial:
    """The nodes asked in the pattern's first round become canaries, and reconnect in its others.

    Each has a direction of its own and a fair coin. On tails it contributes nothing, like every
    other node. Under a secret sample nobody can be made to return, so a canary is a place in the
    cohort, and whoever is drawn there plays it.
    """
    directions = Directions(subject.model.width, rng)
    updates = subject.size * directions.first(subject.seats)
    present = rng.random(subject.seats) < 0.5
    patterns = np.zeros((subject.rounds, subject.seats))
    first = np.flatnonzero(pattern)[0]
    seats: dict[int, int] = {}

    def answer(t: int, place: int, node: int) -> Reply | None:
        who = place if subject.secret else node
        if t == first and place < subject.seats:
            seats[who] = place
        if not pattern[t] or (seat := seats.get(who)) is None:
            return subject.absent
        patterns[t, seat] = pattern[t]
        return Reply(pattern[t] * updates[seat]) if present[seat] else subject.absent

    def returning(t: int, asked: list[list[int]]) -> list[int]:
        return list(seats) if not subject.secret and t < len(pattern) and pattern[t] else []

    run = play(subject, answer, returning=returning)
    used = len(seats)
    return Trial(components_of(directions, run), patterns[:, :used], present[:used], run.strategy)


def _push_each_round(subject: Subject, rng: np.random.Generator) -> tuple[Values, list[int]]:
    """The components, and how many nodes pushed in each round."""
    directions = Directions(subject.model.width, rng)
    replies = [Reply(subject.size * unit) for unit in directions.first(subject.rounds)]
    run = play(subject, lambda t, place, node: replies[t])
    return components_of(directions, run), [len(asked) for asked in run.asked]


def components_of(directions: Directions, run: Transcript) -> Values:
    if not np.isfinite(run.changes).all():
        raise ValueError("The strategy turned finite updates into a model with NaN or infinity.")
    return directions.project(run.changes)
