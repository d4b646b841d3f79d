"""Probes of a plan whose groups take turns: are the groups fixed, and are the coins as stated?

The audit watches who is asked while units come and go at random, in a new order each round.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from flwr.app import Message
from scipy import stats

from fl_dpftrl.rules.turns import Turns
from fl_dpftrl.simulations.audit.report import Probe
from fl_dpftrl.simulations.audit.trials.play import StoppedError, play
from fl_dpftrl.simulations.audit.trials.subject import FIRST_ID, Silos, Subject, everyone

# Who is connected, as a multiple of the population. A cap shows in a crowd, and filling in a lull.
_USUAL, _CROWD, _LULL = 1.0, 3.0, 0.6
_ONLINE = 0.8
_DRAWS, _ROUNDS = 10_000, 40
_CHANCE = 1e-7  # Of a false alarm, for each test.


@dataclass(frozen=True)
class _Round:
    number: int
    connected: set[int]
    asked: set[int]


def probe_draws(subject: Subject, turns: Turns, rng: np.random.Generator) -> list[Probe]:
    watched = {share: _watch(subject, share, rng) for share in (_USUAL, _CROWD)}
    with suppress(StoppedError):  # A strategy may wait for more nodes.
        watched[_LULL] = _watch(subject, _LULL, rng) if subject.rounds > 1 else []
    runs = [run for some in watched.values() for run in some]
    probes = [_fixed_groups(runs, turns), _draw_size(watched, turns, subject.holdout)]
    return [*probes, _fresh_coins(subject, runs, turns)] if turns.probability < 1 else probes


def _watch(subject: Subject, share: float, rng: np.random.Generator) -> list[list[_Round]]:
    """Everyone is connected in the first round, which a strategy may insist on."""
    pool = math.ceil(max(1, share / _ONLINE) * subject.population)
    units, online = np.arange(FIRST_ID, FIRST_ID + pool), round(share * subject.population)
    rounds = max(_ROUNDS, _DRAWS / (share * subject.cohort))
    runs = []
    for _ in range(math.ceil(rounds / subject.rounds)):
        rosters = [units.tolist()]
        rosters += [rng.permutation(units)[:online].tolist() for _ in range(subject.rounds)]
        run = play(
            replace(subject, population=pool, crowd=0),
            everyone(subject.absent),
            returning=lambda t, asked, rosters=rosters: rosters[t],  # type: ignore[misc]
        )
        runs.append([_Round(t, set(rosters[t]), set(asked)) for t, asked in enumerate(run.asked)])
    return runs


def _fixed_groups(runs: list[list[_Round]], turns: Turns) -> Probe:
    for run in runs:
        first: dict[int, int] = {}
        for now in run:
            gaps = {now.number - first.setdefault(unit, now.number) for unit in now.asked}
            if wrong := [gap for gap in gaps if gap % turns.groups]:
                finding = f"One is asked in rounds {min(wrong):,} apart, which changes its group"
                return Probe("fixed-groups", "fail", f"{finding}: there are {turns.groups:,}.")
    return Probe("fixed-groups", "pass", "Nobody changes group while others come and go.")


def _draw_size(watched: dict[float, list[list[_Round]]], turns: Turns, holdout: float) -> Probe:
    """A round's size is binomial. One run's groups keep their sizes, which ties its rounds."""
    name, rate = "draw-size", (1 - holdout) * turns.probability / turns.groups
    deviations: list[float] = []
    for share, runs in watched.items():
        if not runs:
            continue
        sizes = np.array([[len(now.asked) for now in run] for run in runs])
        means = rate * np.array([[len(now.connected) for now in run] for run in runs])
        ties = 1 + turns.probability * (math.ceil(sizes.shape[1] / turns.groups) - 1)
        # Over whole cycles the groups' sizes cancel, so the total has under twice its own variance.
        # Who is held out lasts for a run, which adds as much as its ties, times that share.
        variance = (2 + holdout * ties) * means.sum()
        if abs(sizes.sum() - means.sum()) > stats.norm.isf(_CHANCE) * math.sqrt(variance):
            finding = (
                f"With {share:g} times the population connected, it draws "
                f"{sizes.sum() / means.sum():.2f} times as many as the plan's coins would."
            )
            return Probe(name, "fail", finding)
        deviations += ((sizes - means) ** 2 / means).ravel().tolist()
    usual = stats.chi2(len(deviations))
    if sum(deviations) < (1 - turns.probability) * usual.ppf(_CHANCE):
        return Probe(name, "fail", "Its size varies less than that of independent coins.")
    if sum(deviations) > 2 * ties * usual.isf(_CHANCE):
        return Probe(name, "fail", "Its size varies more than that of independent coins.")
    shares = ", ".join(f"{share:g}" for share in sorted(watched) if watched[share])
    return Probe(name, "pass", f"It fits the plan's coins, with {shares} times the population.")


def _fresh_coins(subject: Subject, runs: list[list[_Round]], turns: Turns) -> Probe:
    """Having been drawn says nothing about the next coin."""
    name = "fresh-coins"
    next_turns = [
        (before.asked & now.connected, now.asked)
        for run in runs
        for before, now in zip(run, run[turns.groups :], strict=False)
    ]
    occasions = {"in their next turn": next_turns}
    # A consortium's silo repeats its reply, and draws nobody for that.
    if subject.silos and not subject.silos.in_consortium:
        occasions["when a silo gets the same message"] = list(_repeats(subject, subject.silos))
    for occasion, pairs in occasions.items():
        tried, again = sum(len(a) for a, _ in pairs), sum(len(a & b) for a, b in pairs)
        if tried and stats.binomtest(again, tried, turns.probability).pvalue < _CHANCE:
            finding = f"Of those drawn, {again / tried:.0%} are drawn again {occasion}"
            return Probe(name, "fail", f"{finding}. The plan says {turns.probability:.0%}.")
    if not any(occasions.values()):
        return Probe(name, "inconclusive", "No group has a second turn.")
    return Probe(name, "pass", "Having been drawn says nothing about the next coin.")


def _repeats(subject: Subject, silos: Silos) -> Iterator[tuple[set[int], set[int]]]:
    """The rows that a silo uses, when it answers each message twice."""
    used: list[set[int]] = []

    def twice(message: Message, *, ids: Any, gradients: Callable[..., Any]) -> Message:
        def watched(arrays: Any, rows: Any) -> Any:
            used[-1].update(rows.tolist())
            return gradients(arrays, rows)

        for _ in range(2):
            used.append(set())
            reply = silos.answer(message, ids=ids, gradients=watched)
        return reply

    for _ in range(math.ceil(_DRAWS / 10 / subject.cohort)):
        play(replace(subject, silos=replace(silos, answer=twice)), everyone(None), rounds=1)
    return zip(used[::2], used[1::2], strict=False)
