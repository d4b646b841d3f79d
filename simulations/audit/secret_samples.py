"""What changes when ε rests on a secret sample.

The estimate's canaries are seats that whoever is drawn takes in turn, so they show the noise as if
the sample were known. The plan's coins, which the probes check, then turn that into ε. The lower
bound may assume no such thing: its canaries are fixed before any draw, and it sees only the models.
"""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray
from scipy.special import logsumexp

from fl_dpftrl.privacy import amplification
from fl_dpftrl.privacy.accounting import Releases
from fl_dpftrl.rules.turns import Turns
from fl_dpftrl.simulations.audit import statistics
from fl_dpftrl.simulations.audit.canaries import Response, components_of
from fl_dpftrl.simulations.audit.trials.play import play
from fl_dpftrl.simulations.audit.trials.stand_in import Directions, Values
from fl_dpftrl.simulations.audit.trials.subject import FIRST_ID, MOST_SEATS, Reply, Subject


def amplified_curve(
    turns: Turns, rounds: int, response: Response, delta: float
) -> Callable[[float], float]:
    """From the seats' μ to ε. In a banded plan, k turns have at most √k times the μ of one.

    Noise that ties a group's turns together gives a larger μ, and so a larger ε.
    """
    root, count = math.sqrt(np.count_nonzero(response.pattern)), math.ceil(rounds / turns.groups)
    return lambda mu: amplification.epsilon_for(
        (Releases(max(mu, 0) / root, turns.probability, count),), delta
    )


def blind_lower_bound(
    subject: Subject,
    turns: Turns,
    response: Response,
    whitener: Values,
    canaries: int,
    delta: float,
    rng: np.random.Generator,
) -> float:
    """A first set of canaries picks the number of guesses, and a second gives the bound."""
    seats = min(subject.population, subject.model.width, MOST_SEATS)
    everybody = range(FIRST_ID, FIRST_ID + subject.population)
    energies = (response.whitened**2).sum(axis=0)[:, np.newaxis]

    def trial() -> tuple[Values, NDArray[np.bool_]]:
        directions = Directions(subject.model.width, rng)
        updates, present = subject.size * directions.first(seats), rng.random(seats) < 0.5

        def answer(t: int, place: int, unit: int) -> Reply | None:
            seat = unit - FIRST_ID
            return Reply(updates[seat]) if seat < seats and present[seat] else subject.absent

        run = play(subject, answer, returning=lambda t, asked: everybody)
        seen = response.whitened.T @ whitener @ components_of(directions, run)[:, :seats]
        # The likelihood ratio: of each turn over its coin, and of each canary over its group.
        q = turns.probability
        ratios = np.logaddexp(math.log(1 - q or 1e-300), math.log(q) + seen - energies / 2)
        groups = range(min(turns.groups, subject.rounds))
        return logsumexp([ratios[g :: turns.groups].sum(axis=0) for g in groups], axis=0), present

    def pooled() -> tuple[Values, NDArray[np.bool_]]:
        scores, coins = zip(*(trial() for _ in range(math.ceil(canaries / seats))), strict=True)
        return np.concatenate(scores), np.concatenate(coins)

    def bound(scores: Values, present: NDArray[np.bool_], guesses: int) -> float:
        """Only high scores tell much: a canary that was not drawn looks absent."""
        right = int(present[np.argsort(scores)[-guesses:]].sum())
        return statistics.bound_from_guesses(len(scores), guesses, right, delta)

    rehearsal = pooled()
    guesses = max(statistics.guess_options(canaries), key=lambda count: bound(*rehearsal, count))
    return bound(*pooled(), guesses)
