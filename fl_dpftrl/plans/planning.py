"""`make_plan`: checks what was asked for, designs the mechanism and calibrates its noise."""

import hashlib
import json
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fl_dpftrl import checks
from fl_dpftrl.mechanisms import MAX_ROUNDS, MECHANISMS, OWN_MATRIX
from fl_dpftrl.mechanisms.design.objective import MAX_SCHEDULED_ROUNDS, OBJECTIVES, Objective
from fl_dpftrl.mechanisms.matrix import Matrix
from fl_dpftrl.plans.designing import Designer
from fl_dpftrl.plans.plan import Plan
from fl_dpftrl.plans.rule_choice import RuleChoice


def make_plan(
    *,
    rounds: int,
    delta: float,
    epsilon: float | None = None,
    noise_multiplier: float | None = None,
    min_separation: int | None = None,
    max_participations: int | None = None,
    population: int | None = None,
    cohort: int | None = None,
    unit: str = "node",
    participation: str | None = None,
    mechanism: str | NDArray[Any] = "auto",
    max_buffers: int | None = 16,
    bands: int | None = None,
    restart_every: int | None = None,
    objective: str = "mean",
    window: int | None = None,
    momentum: float = 0.0,
    learning_rates: Sequence[float] | NDArray[Any] | None = None,
    statistics: float = 0.0,
    holdout: float = 0.0,
) -> Plan:
    """Plan the noise of a run. No data is needed, and no privacy is spent.

    Parameters
    ----------
    rounds : int
        The number of rounds that the budget covers.
    delta : float
        The δ of the guarantee, between 0 and 1.
    epsilon, noise_multiplier : float
        Give exactly one. A multiplier needs a named mechanism, and 0 gives an infinite ε.
    min_separation : int, optional
        The least difference between two rounds of one node. Consecutive rounds are 1 apart.
    max_participations : int, optional
        The most rounds that one node takes part in. By default, as many as fit. With none of
        these two and no `population`, each node takes part once.
    population, cohort : int, optional
        The nodes that can be counted on, and the nodes in a round. Together they give
        `min_separation = population // cohort`. Sampled and record plans need both, and count
        people where `unit` is "record".
    unit : {"node", "record"}
        What the guarantee hides: a whole node, or the records that share an id inside a silo.
    participation : {"separated", "cyclic", "sampled"}, optional
        With "cyclic", a node returns only after a whole multiple of `min_separation` rounds.
        With "sampled", each round takes a random sample, which needs less noise and must stay
        secret. The default is "separated" for nodes, and the rule of least error for records.
    mechanism : str or numpy.ndarray
        "auto", "independent", "prefix", "tree-plain", "tree", "blt", "banded", "banded-inverse",
        "dense", or your own lower-triangular, invertible C.
    max_buffers : int or None
        The most model-sized arrays that the choice of "auto" keeps or regenerates in a round.
    bands : int, optional
        The bands of "banded" or "banded-inverse". A sampled plan has as many groups.
    restart_every : int, optional
        The rounds after which "tree" or "tree-plain" starts a new tree.
    objective : {"mean", "max", "windowed"}
        The error that learned mechanisms and "auto" minimise.
    window : int, optional
        The rounds in a window of the "windowed" objective.
    momentum : float
        The server momentum to optimise for.
    learning_rates : sequence of float, optional
        The server learning rate of each round, to optimise for. Only their ratios matter.
    statistics : float
        About the share of the budget, counted in μ², that `describe` may spend. It needs
        `unit="record"`.
    holdout : float
        The share of the units that never train, and that `score` asks. `population` has them too.

    Examples
    --------
    >>> plan = make_plan(rounds=100, min_separation=20, epsilon=2.0, delta=1e-5)
    >>> plan.max_participations, plan.epsilon
    (5, 2.0)
    """
    rounds = checks.whole("rounds", rounds, at_most=MAX_ROUNDS)
    delta = checks.real("delta", delta, above=0, below=1)
    name = _name(mechanism)
    epsilon, noise_multiplier = _budget(epsilon, noise_multiplier, name)
    statistics = checks.real("statistics", statistics, at_least=0, at_most=0.9)
    holdout = checks.real("holdout", holdout, at_least=0, below=1)
    sizes = min_separation, max_participations, population, cohort
    asked = RuleChoice(rounds, unit, participation, *sizes, holdout)
    if statistics and unit != "record":
        raise ValueError('statistics needs unit="record": describe reads the tables of silos.')
    designer = Designer(
        _objective(rounds, objective, window, momentum, learning_rates),
        delta,
        epsilon,
        noise_multiplier,
        name,
        mechanism if isinstance(mechanism, np.ndarray) else None,
        None if max_buffers is None else checks.whole("max_buffers", max_buffers, at_least=0),
        None if bands is None else checks.whole("bands", bands),
        None if restart_every is None else checks.whole("restart_every", restart_every),
        statistics,
    )
    design = asked.design(designer)

    # A state folder compares these. They hold nothing that a search chose, and no new entry for a
    # plan that could be asked for before.
    arguments = {
        "rounds": rounds,
        "delta": delta,
        "epsilon": epsilon,
        "noise_multiplier": noise_multiplier,
        **asked.arguments(),
        "mechanism": name,
        "max_buffers": designer.max_buffers,
        "bands": designer.bands,
        "restart_every": designer.restart_every,
        "objective": objective,
        "window": designer.objective.window,
        "momentum": designer.objective.momentum,
        "learning_rates": designer.objective.learning_rates,
    }
    arguments |= {name: x for name, x in (("statistics", statistics), ("holdout", holdout)) if x}
    if isinstance(design.factorization, Matrix) and name == OWN_MATRIX:
        entries = design.factorization.matrix.astype("<f8")
        arguments["matrix_sha256"] = hashlib.sha256(entries.data).hexdigest()
    return Plan(
        design.name,
        design.noise_multiplier,
        delta,
        design.factorization,
        design.rule,
        json.dumps(arguments),
        design.statistics_mu,
        design.scores_mu,
    )


def _name(mechanism: object) -> str:
    if isinstance(mechanism, np.ndarray):
        return OWN_MATRIX
    return checks.choice("mechanism", mechanism, ("auto", *MECHANISMS))


def _budget(
    epsilon: float | None, noise_multiplier: float | None, name: str
) -> tuple[float | None, float | None]:
    if (epsilon is None) == (noise_multiplier is None):
        raise ValueError("Give exactly one of epsilon and noise_multiplier.")
    if epsilon is not None:
        return checks.real("epsilon", epsilon, at_least=1e-6, at_most=1e12), None
    noise_multiplier = checks.real("noise_multiplier", noise_multiplier, at_least=0, at_most=1e12)
    if name == "auto":
        raise ValueError(
            "noise_multiplier needs a named mechanism, since the same multiplier gives each "
            f"another ε. Give epsilon, or a mechanism from {', '.join(MECHANISMS)}."
        )
    return None, noise_multiplier


def _objective(
    rounds: int, kind: str, window: int | None, momentum: float, learning_rates: Any
) -> Objective:
    if (checks.choice("objective", kind, OBJECTIVES) == "windowed") != (window is not None):
        raise ValueError('objective="windowed" and window go together: give both or neither.')
    if window is not None:
        window = checks.whole("window", window, at_most=rounds)
    if (window is not None or learning_rates is not None) and rounds > MAX_SCHEDULED_ROUNDS:
        raise ValueError(
            f"window and learning_rates are limited to {MAX_SCHEDULED_ROUNDS:,} rounds, and rounds "
            f'is {rounds:,}. Use mechanism="blt" with the mean or max objective and momentum alone.'
        )
    momentum = checks.real("momentum", momentum, at_least=0, below=1)
    rates = None if learning_rates is None else _learning_rates(rounds, learning_rates)
    return Objective(rounds, kind, window, momentum, rates)


def _learning_rates(rounds: int, given: Any) -> tuple[float, ...]:
    values = np.asarray(given, dtype=object)
    if values.shape != (rounds,):
        raise ValueError(f"learning_rates must hold one number for each of the {rounds:,} rounds.")
    rates = tuple(checks.real("each of learning_rates", rate, at_least=0) for rate in values)
    if not any(rates):
        raise ValueError("learning_rates must not all be 0.")
    return rates
