"""Plays the canaries, and turns their scores into an estimate of ε and a lower bound."""

from collections.abc import Callable
from functools import partial

import numpy as np
from flwr.serverapp.strategy import Strategy

from fl_dpftrl.privacy.accounting import epsilon_for
from fl_dpftrl.privacy.participation import Participation
from fl_dpftrl.simulations.audit import statistics
from fl_dpftrl.simulations.audit.canaries import measure_response, rehearse, run_trial
from fl_dpftrl.simulations.audit.report import Measurement
from fl_dpftrl.simulations.audit.secret_samples import amplified_curve, blind_lower_bound
from fl_dpftrl.simulations.audit.trials.subject import Subject


def measure(
    subject: Subject,
    limits: Participation,
    claim: Callable[[Strategy], tuple[float, float]],
    canaries: int | None,
    rng: np.random.Generator,
    progress: Callable[[int, int], None],
) -> Measurement:
    # The test, the number of canaries and the share of guesses all come from earlier runs.
    response = measure_response(subject, limits, rng)
    whitener, rehearsed = rehearse(subject, response, rng)
    canaries = canaries or statistics.canaries_for(response.mu)

    all_scores, coins, claims, turns, done = [], [], [], 0, 0
    while done < canaries:
        trial = run_trial(subject, response.pattern, rng)
        all_scores.append(trial.scores(response, whitener))
        coins.append(trial.present)
        claims.append(claim(trial.strategy))
        turns += int(np.count_nonzero(trial.patterns))
        done += len(trial.present)
        progress(min(done, canaries), canaries)

    scores, present = np.concatenate(all_scores), np.concatenate(coins)
    epsilon, delta = max(claims)
    separation = statistics.separation(scores, present)
    curve: Callable[[float], float] = partial(epsilon_for, delta=delta)
    if subject.secret and subject.turns:
        curve = amplified_curve(subject.turns, subject.rounds, response, delta)
        bound = blind_lower_bound(subject, subject.turns, response, whitener, done, delta, rng)
    else:
        guesses = statistics.choose_guesses(rehearsed.mu, done, delta)
        bound = statistics.lower_bound(scores, present, guesses, delta)
    low, high = map(curve, separation.interval())
    return Measurement(
        claimed_epsilon=epsilon,
        delta=delta,
        estimated_epsilon=curve(separation.mu),
        estimate_interval=(low, high),
        epsilon_lower_bound=bound,
        canaries=done,
        canary_rounds=turns / done,
    )
