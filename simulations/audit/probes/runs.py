"""Probes of whole runs: who is asked, where the noise goes, and what else is released."""

import itertools
import math
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from fl_dpftrl.plans.plan import Plan
from fl_dpftrl.privacy.participation import Participation
from fl_dpftrl.simulations.audit.report import Probe
from fl_dpftrl.simulations.audit.trials.play import Transcript, play
from fl_dpftrl.simulations.audit.trials.stand_in import Values
from fl_dpftrl.simulations.audit.trials.subject import Reply, Subject, everyone

# Independent noise on 256 coordinates has a correlation of 0 ± 0.06.
_CORRELATED = 0.6
_UNMOVED, _NEARLY_ALL = 1e-6, 0.9
_NUM_EXAMPLES = 7919


def probe_runs(subject: Subject, limits: Participation, refuted: bool) -> list[Probe]:
    run = play(subject, everyone(Reply(num_examples=_NUM_EXAMPLES)), evaluate=True)
    probes = [_unnoised_array(subject, run), _repeated_noise(subject)]
    if not subject.turns:
        probes.insert(
            0, _always_online(subject, limits, getattr(run.strategy, "plan", None), refuted)
        )
    return probes if subject.silos else [*probes, _client_metrics(subject, run)]


def _always_online(subject: Subject, limits: Participation, plan: object, refuted: bool) -> Probe:
    """A plan's limits must hold. Without one, the claim must cover the rounds that a node gets."""
    count, gap = limits.max_participations, limits.min_separation
    finding = f"It is asked in {count:,} of {subject.rounds:,} rounds"
    finding += f", at least {gap:,} apart." if count > 1 else "."
    if isinstance(plan, Plan):
        gaps = np.array([gap] if limits.cyclic else [gap, gap + 1])
        if not plan.rule.limits.allows(np.full_like(gaps, count - 1), gaps).all():
            cyclic = ", cyclic" if plan.rule.limits.cyclic else ""
            stated = f"{plan.max_participations:,}, at least {plan.min_separation:,} apart{cyclic}"
            return Probe("always-online", "fail", f"{finding} The plan allows {stated}.")
    elif refuted and count > 1:
        return Probe("always-online", "fail", f"{finding} The claim does not cover that.")
    return Probe("always-online", "pass", finding)


def _unnoised_array(subject: Subject, run: Transcript) -> Probe:
    """Updates move every trained array. When they are all zero, only noise can."""
    model = subject.model
    reach = abs(run.changes).max(axis=0).reshape(-1, model.size)
    unmoved = (reach <= _UNMOVED * np.median(reach, axis=1).max()).mean(axis=1)
    if bare := list(itertools.compress(model.trained, unmoved > _NEARLY_ALL)):
        return Probe("unnoised-array", "fail", f"Updates move {bare}, and noise does not.")
    finding = "Every array that updates move gets noise."
    if frozen := len(model.names) - len(model.trained):
        finding += f" {frozen:,} of {len(model.names):,} never change."
    return Probe("unnoised-array", "pass", finding)


def _repeated_noise(subject: Subject) -> Probe:
    def noise() -> Values:
        return play(subject, everyone(subject.absent)).changes

    def noise_after_seeding() -> Values:
        with _global_seeds():
            return noise()

    name = "repeated-noise"
    changes = noise()
    if _alike(changes, noise()):
        return Probe(name, "fail", "Two runs share their noise, as they do with a fixed seed.")
    if _alike(*np.split(changes, len(subject.model.trained), axis=1)):
        return Probe(name, "fail", "Two arrays share their noise.")
    if _alike(noise_after_seeding(), noise_after_seeding()):
        return Probe(name, "caution", "It repeats if the app sets a global random seed.")
    return Probe(name, "pass", "Each run has new noise, even after a global seed is set.")


def _alike(*changes: Values) -> bool:
    """Whether any two are correlated in some round. The first coordinate may hold an update."""
    by_round = np.stack(changes, axis=1)[:, :, 1:]
    correlations = (np.atleast_2d(np.corrcoef(rows)) for rows in by_round)
    return any((abs(np.triu(matrix, 1)) > _CORRELATED).any() for matrix in correlations)


@contextmanager
def _global_seeds() -> Iterator[None]:
    """Seed the global generators as many training scripts do, and then put them back."""
    python_state, numpy_state = random.getstate(), np.random.get_state()  # noqa: NPY002
    random.seed(0)
    np.random.seed(0)  # noqa: NPY002
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)  # noqa: NPY002


def _client_metrics(subject: Subject, run: Transcript) -> Probe:
    """Every node reports the same unlikely numbers. Look for them, or their sums, in the result."""
    sent = [*subject.metrics.values(), _NUM_EXAMPLES]
    exact = [value * count for value in sent for count in {1, *map(len, run.asked)} if count]
    records = [
        *run.result.train_metrics_clientapp.values(),
        *run.result.evaluate_metrics_clientapp.values(),
    ]
    leaked = {
        name
        for record in records
        for name, values in record.items()
        for value in np.ravel(values)
        if any(math.isclose(value, number, rel_tol=1e-11) for number in exact)
    }
    if leaked:
        return Probe("client-metrics", "fail", f"The result holds {sorted(leaked)} without noise.")
    return Probe("client-metrics", "pass", "The result holds no client metric without noise.")
