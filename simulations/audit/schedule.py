"""Which rounds a strategy lets one node take part in, and which of them reveal the most."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from fl_dpftrl.privacy.participation import Participation
from fl_dpftrl.simulations.audit.trials.play import StoppedError, play
from fl_dpftrl.simulations.audit.trials.stand_in import Values
from fl_dpftrl.simulations.audit.trials.subject import Reply, Subject, everyone


def find_limits(subject: Subject) -> Participation:
    """The limit that the strategy enforces when nobody is connected but nodes it has used.

    A gap too long to try counts as refused. If the strategy cannot be steered, this is what
    happened to nodes that stayed connected for one run. Groups that take turns are taken as stated,
    and have probes of their own.
    """
    if turns := subject.turns:
        return Participation(turns.groups, -(-subject.rounds // turns.groups), cyclic=True)
    if not subject.steerable:
        return _observed_limits(subject)
    separation = _least_gap(subject)
    if separation == subject.rounds:
        return Participation(separation, 1)
    cyclic = separation > 1 and _accepted(subject, [0, separation + 1]) < 2
    count = _accepted(subject, range(0, subject.rounds, separation))
    return Participation(separation, count, cyclic)


def worst_pattern(gram: Values, limits: Participation) -> Values:
    """A vector x over the rounds, ±1 in an allowed set and else 0, with a large xᵀ·gram·x.

    It keeps the best pattern for each count and last round. That can miss the very worst one,
    which makes the audit weaker and never wrong.
    """
    rounds = len(gram)
    places = np.arange(rounds)
    gaps = places - places[:, None]
    follows = limits.allows(np.ones_like(gaps), gaps)
    # Row t is the best pattern that ends in round t, and `pulls` is that pattern times gram.
    patterns, pulls, values = np.eye(rounds), gram, np.diag(gram)
    best, best_value = patterns[values.argmax()], values.max()
    for _ in range(limits.max_participations - 1):
        extended = np.where(follows, values[:, None] + 2 * abs(pulls) + np.diag(gram), -np.inf)
        before = extended.argmax(axis=0)
        signs = np.where(pulls[before, places] < 0, -1.0, 1.0)
        patterns = patterns[before] + np.diag(signs)
        pulls = pulls[before] + signs[:, None] * gram
        values = extended[before, places]
        if values.max() > best_value:
            best, best_value = patterns[values.argmax()], values.max()
    return np.asarray(best)


def _least_gap(subject: Subject) -> int:
    """Offering all earlier nodes at once tries every shorter gap too, with a single refusal."""
    if _accepted(subject, [0, 1]) == 2:
        return 1
    gap = subject.rounds
    while gap > 2 and (shorter := _gap_taken(subject, gap - 1)):
        gap = shorter
    return gap


def _gap_taken(subject: Subject, last: int) -> int | None:
    """The least gap among the nodes asked in round `last`, when only used ones are connected."""

    def returning(t: int, asked: list[list[int]]) -> list[int]:
        return [node for cohort in asked for node in cohort] if t == last else []

    try:
        answer = everyone(subject.absent)
        run = play(subject, answer, rounds=last + 1, returning=returning, impatient=True)
    except StoppedError:
        return None
    again = set(run.asked[last])
    return min((last - t for t in range(last) if again.intersection(run.asked[t])), default=None)


def _accepted(subject: Subject, schedule: Sequence[int]) -> int:
    """In how many rounds of `schedule` one cohort is asked, if it alone is connected in them."""
    cohorts: defaultdict[int, set[int]] = defaultdict(set)

    def answer(t: int, place: int, node: int) -> Reply | None:
        cohorts[t].add(node)
        return subject.absent

    with suppress(StoppedError):  # That is how a strategy refuses.
        play(
            subject,
            answer,
            rounds=min(schedule[-1] + 1, subject.rounds),
            returning=lambda t, asked: asked[0] if t in schedule else (),
            impatient=True,
        )
    return sum(not cohorts[0].isdisjoint(cohorts[t]) for t in schedule)


def _observed_limits(subject: Subject) -> Participation:
    run = play(subject, everyone(subject.absent), returning=lambda t, asked: asked[0])
    took_part = np.array([np.isin(run.asked[0], asked) for asked in run.asked]).T
    gaps = np.concatenate([np.diff(np.flatnonzero(node)) for node in took_part])
    separation = int(gaps.min(initial=subject.rounds))
    return Participation(
        separation, int(took_part.sum(axis=1).max()), not (gaps % separation).any()
    )
