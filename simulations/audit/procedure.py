"""An audit from start to end: scout, calibrate, play the canaries, probe, report."""

import logging
import math
import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from importlib.metadata import version

import numpy as np
from flwr.app import Message
from flwr.serverapp.strategy import Strategy

from fl_dpftrl import checks
from fl_dpftrl.simulations.audit import statistics
from fl_dpftrl.simulations.audit.measuring import measure
from fl_dpftrl.simulations.audit.probes.answers import probe_answers
from fl_dpftrl.simulations.audit.probes.draws import probe_draws
from fl_dpftrl.simulations.audit.probes.gaps import probe_gaps
from fl_dpftrl.simulations.audit.probes.replies import probe_replies
from fl_dpftrl.simulations.audit.probes.runs import probe_runs
from fl_dpftrl.simulations.audit.probes.shares import probe_shares
from fl_dpftrl.simulations.audit.probes.uploads import probe_uploads
from fl_dpftrl.simulations.audit.report import Report
from fl_dpftrl.simulations.audit.schedule import find_limits
from fl_dpftrl.simulations.audit.trials.inside import layers_of, ours_in, prepare
from fl_dpftrl.simulations.audit.trials.scouting import scout
from fl_dpftrl.simulations.audit.trials.subject import MAX_POPULATION, MAX_ROUNDS

ARRAYS = ("dense.weight", "dense.bias", "output.weight", "output.bias")
METRICS = ("loss", "train_loss", "accuracy")

_MOST_CANARIES = 1_000_000
_USUAL_DELTA = 1e-5
# Its digits are unlikely to turn up in a result by chance, and float32 holds it exactly.
_METRIC_VALUE = float(np.float32(0.7318264))


def audit(
    make_strategy: Callable[[], Strategy],
    *,
    rounds: int | None = None,
    claimed_epsilon: float | None = None,
    delta: float | None = None,
    population: int | None = None,
    canaries: int | None = None,
    arrays: Collection[str] = ARRAYS,
    metrics: Collection[str] = METRICS,
    seed: int | None = None,
    progress: Callable[[int, int], None] = lambda done, total: None,
    silo: Callable[..., Message] | None = None,
) -> Report:
    """Measure a strategy's ε with canary nodes, and probe the assumptions behind it.

    Parameters
    ----------
    make_strategy
        Returns a new Flower strategy at each call. It is called hundreds of times, so make a plan
        outside it. A strategy with a `state_dir` is refused.
    rounds
        The rounds of each run. By default, whatever the strategy's `start` runs.
    claimed_epsilon, delta
        The claim to test. Each defaults to the strategy's `privacy_spent()` after a run.
    population
        The nodes to connect. By default, enough for the strategy to start. For a plan that
        protects records, the people in all silos.
    canaries
        How many to pool, from 5,000. By default, enough for an error of about 2%, up to 40,000.
    arrays, metrics
        The names of the stand-in model's arrays, and of the metrics that its nodes report. The
        metrics default to `loss`, `train_loss` and `accuracy`, beside `num-examples`.
    seed
        Seeds the audit's own choices. The strategy's noise is its own affair.
    progress
        Called with the canaries done so far and their total.
    silo
        For a plan that protects records: what each silo runs. It defaults to
        `fl_dpftrl.silos.answer`, and is called as that is, with a message, `ids` and `gradients`.
        A consortium adds `folder`, and a question has `table` or `predictions` for `gradients`.

    Examples
    --------
    >>> from fl_dpftrl import make_plan
    >>> from fl_dpftrl.strategies import DPFTRL
    >>> plan = make_plan(rounds=6, min_separation=3, epsilon=8.0, delta=1e-5)
    >>> report = audit(lambda: DPFTRL(plan, clipping_norm=1.0, num_sampled_clients=200))
    >>> report.claimed_epsilon
    8.0
    """
    if rounds is not None:
        rounds = checks.whole("rounds", rounds, at_most=MAX_ROUNDS)
    if claimed_epsilon is not None:
        claimed_epsilon = checks.real("claimed_epsilon", claimed_epsilon, at_least=0)
    if delta is not None:
        delta = checks.real("delta", delta, above=0, below=1)
    if population is not None:
        population = checks.whole("population", population, at_most=MAX_POPULATION)
    if canaries is not None:
        fewest = statistics.FEWEST_CANARIES
        canaries = checks.whole("canaries", canaries, at_least=fewest, at_most=_MOST_CANARIES)
    rng = np.random.default_rng(None if seed is None else checks.whole("seed", seed, at_least=0))
    reported = dict.fromkeys(_names("metrics", metrics), _METRIC_VALUE)

    def claim(strategy: Strategy) -> tuple[float, float]:
        return _claim(strategy, claimed_epsilon, delta)

    with _quiet():
        build = _builder(make_strategy)
        subject, run = scout(
            build, _names("arrays", arrays), reported, rounds, population, rng, silo
        )
        claim(run.strategy)  # Without one, refuse before the long part.
        limits = find_limits(subject)
        measured = measure(subject, limits, claim, canaries, rng, progress)
        probes = [
            *probe_replies(subject, rng),
            *([] if subject.silos else [probe_uploads(subject, rng)]),
            *(probe_draws(subject, subject.turns, rng) if subject.turns else []),
            *probe_runs(subject, limits, measured.refuted),
            probe_gaps(subject, rng),
        ]
        if (silos := subject.silos) and (ours := ours_in(run.strategy)):
            probes += probe_shares(subject, silos, ours[0].plan) if silos.in_consortium else []
            probes += probe_answers(subject, ours[0].plan, rng)

    notes = []
    if silos and silos.in_consortium:
        notes.append(
            f"This is a consortium of {silos.count:,} silos. The figures are what the server sees "
            f"with {silos.colluders:,} of them on its side, whose noise it can take out."
        )
    if subject.secret:
        notes.append(
            "The sample is secret. The estimate joins the measured noise to the plan's coins, "
            "which the probes check. The lower bound rests on the models alone."
        )
    if not (subject.steerable or subject.turns):
        notes.append(
            f"The strategy does not run with only its cohort connected, so it chose the canaries' "
            f"rounds, among {subject.population:,} nodes. A node that is chosen more often has a "
            "larger ε than the one measured. The audit knows who was asked, so it cannot test a "
            "claim that rests on a secret sample, except under a sampled plan."
        )
    if measured.estimate_interval[1] < measured.claimed_epsilon / 2:
        notes.append(
            "The canaries show less than half of the claim. Either the claim is loose, or the "
            "strategy hides from this test, and a pass then says little."
        )
    return Report(
        **asdict(measured),
        strategy=type(run.strategy).__name__,
        rounds=subject.rounds,
        cohort=subject.cohort,
        probes=tuple(probes),
        notes=tuple(notes),
        unit="record" if subject.silos else "node",
        versions={package: version(package) for package in ("fl-dpftrl", "flwr")},
    )


def _builder(make_strategy: Callable[[], Strategy]) -> Callable[[], Strategy]:
    """Check each strategy before any of its methods is called."""
    if not callable(make_strategy):
        raise ValueError("make_strategy must be a function that returns a new strategy.")
    previous = None

    def build() -> Strategy:
        nonlocal previous
        try:
            strategy = make_strategy()
        except Exception as error:  # The function is the user's code, and may raise anything.
            raise ValueError(
                f"Building the strategy raised {type(error).__name__}: {error}"
            ) from error
        if not isinstance(strategy, Strategy):
            raise ValueError(
                "The function must return a flwr.serverapp.strategy.Strategy, and returned "
                f"{type(strategy).__name__}."
            )
        if any(getattr(layer, "state_dir", None) is not None for layer in layers_of(strategy)):
            raise ValueError(
                "The strategy has a state_dir, so an audit would spend its real budget. "
                "Build it without one."
            )
        if strategy is previous:
            raise ValueError("The function must build a new strategy at each call.")
        previous = strategy
        prepare(strategy)
        return strategy

    return build


def _claim(strategy: Strategy, epsilon: float | None, delta: float | None) -> tuple[float, float]:
    spent = getattr(strategy, "privacy_spent", lambda: None)()
    if epsilon is not None:
        return epsilon, delta or getattr(spent, "delta", _USUAL_DELTA)
    if spent is None or not getattr(spent, "epsilon", math.nan) >= 0:
        raise ValueError(
            "The strategy has no privacy_spent() that gives an ε to test. Give claimed_epsilon."
        )
    if delta not in (None, spent.delta):
        raise ValueError(
            f"delta is {delta:g}, and the strategy's claim is at δ = {spent.delta:g}. "
            "Leave delta out, or give claimed_epsilon too."
        )
    return float(spent.epsilon), float(spent.delta)


def _names(argument: str, names: Collection[str]) -> list[str]:
    listed = isinstance(names, Collection) and not isinstance(names, str)
    if not (listed and names and all(isinstance(name, str) for name in names)):
        raise ValueError(f"{argument} must be a list of at least one name, and is {names!r}.")
    return list(names)


@contextmanager
def _quiet() -> Iterator[None]:
    """Hundreds of runs with odd replies would fill the screen with logs and warnings."""
    logger = logging.getLogger("flwr")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            yield
    finally:
        logger.setLevel(level)
