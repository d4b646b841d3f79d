"""The ε of several runs on the same data."""

import math
from collections import Counter
from collections.abc import Iterable
from itertools import product

from fl_dpftrl import checks
from fl_dpftrl.plans.guarantee import Guarantee
from fl_dpftrl.privacy import amplification
from fl_dpftrl.privacy.accounting import Releases

_MOST_HISTORIES = 256


def total_epsilon(plans: Iterable[Guarantee], *, delta: float) -> float:
    """The ε of running each of these plans once, to its end, on the same data.

    A later run may start from an earlier one's model. Each needs noise and coins of its own, so
    no two may share a seed. Statistics and scores are included, also for a unit that trains in one
    run and is scored in another.

    Parameters
    ----------
    plans : iterable of Plan
        Plans of one unit, sampled or not. List a plan once for each time that it is run.
    delta : float
        The δ of the total. The plans' own play no part.

    Examples
    --------
    >>> from fl_dpftrl import make_plan
    >>> plan = make_plan(rounds=100, min_separation=20, epsilon=2.0, delta=1e-5)
    >>> round(total_epsilon([plan, plan], delta=1e-5), 2)
    2.95
    """
    delta = checks.real("delta", delta, above=0, below=1)
    return max(amplification.epsilon_for(runs, delta) for runs in histories_of(plans))


def histories_of(plans: Iterable[Guarantee]) -> set[amplification.Runs]:
    """All that the plans can release of one unit, which each run may train or hold out.

    What is not sampled adds up exactly, to one Gaussian release.
    """
    listed = list(plans) if isinstance(plans, Iterable) else [None]
    runs = [plan for plan in listed if isinstance(plan, Guarantee)]
    if len(runs) < len(listed):
        raise ValueError("plans must be a list of plans, from make_plan or Plan.load.")
    if len({plan.rule.unit for plan in runs}) > 1:
        raise ValueError(
            'Plans with unit="node" and with unit="record" cannot be added up: one hides a whole '
            "node, and the other one person in it."
        )
    squares, sampled, either = 0.0, [], Counter[tuple[Releases, float]]()
    for run in runs:
        training = run.rule.releases(run.factorization, run.noise_multiplier, run.rounds)
        squares += run._statistics_mu**2
        if training.probability == 1:
            squares += max(training.count * training.mu**2, run._scores_mu**2)
        elif run._scores_mu:
            either[training, run._scores_mu] += 1
        else:
            sampled.append(training)
    # For each kind of run, in how many of them the unit trains and in how many it is scored.
    fates = [[(k, count - k) for k in range(count + 1)] for count in either.values()]
    if math.prod(map(len, fates)) > _MOST_HISTORIES:  # Doing both everywhere bounds them all.
        fates = [[(count, count)] for count in either.values()]
    histories = set()
    for fate in product(*fates):
        pairs = list(zip(either, fate, strict=True))
        trained = [training for (training, _), (k, _) in pairs for _ in range(k)]
        mu = math.sqrt(squares + sum(k * scores**2 for (_, scores), (_, k) in pairs if k))
        histories.add((*sampled, *trained, Releases(mu)) if mu else (*sampled, *trained))
    return histories
