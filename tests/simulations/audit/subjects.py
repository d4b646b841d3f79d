"""Strategies to audit. Every run has a seed of its own, so that no test depends on luck."""

import itertools
import random

import numpy as np
from flwr.serverapp import NeighboringRelation, PrivacyConfig, RdpAccountant, SamplingMethod
from flwr.serverapp.strategy import DifferentialPrivacyServerSideFixedClipping, FedAvg

from fl_dpftrl import make_plan
from fl_dpftrl.simulations.audit.procedure import ARRAYS, _builder
from fl_dpftrl.simulations.audit.trials.scouting import scout
from fl_dpftrl.strategies import DPFTRL


def plan_for(**arguments):
    usual = {"rounds": 3, "epsilon": 8.0, "delta": 1e-5, "mechanism": "independent"}
    return make_plan(**usual | arguments)


def sampled_plan(**arguments):
    usual = {"rounds": 4, "epsilon": 6.0, "population": 800, "cohort": 100}
    turns = {"participation": "sampled", "mechanism": "banded", "bands": 2}
    return plan_for(**usual | turns | arguments)


def ours(plan, kind=DPFTRL, first_seed=0, **arguments):
    seeds = itertools.count(first_seed)
    usual = {"clipping_norm": 1.0, "num_sampled_clients": 100, "cohort_timeout": 0}
    if plan.unit == "record":
        del usual["num_sampled_clients"]
    return lambda: kind(plan, **usual | {"seed": next(seeds)} | arguments)


def flowers(*, accounted=True, cohort=20, inner=FedAvg, **arguments):
    """Flower's strategy draws from the global generators, so they are seeded here, once."""
    random.seed(1)
    np.random.seed(1)  # noqa: NPY002
    config = PrivacyConfig(
        1e-5, 1000, NeighboringRelation.ADD_OR_REMOVE_ONE, SamplingMethod.NO_AMPLIFICATION
    )
    return lambda: DifferentialPrivacyServerSideFixedClipping(
        inner(**{"fraction_evaluate": 0.0} | arguments),
        noise_multiplier=1.0,
        clipping_norm=1.0,
        num_sampled_clients=cohort,
        accountant=RdpAccountant(config) if accounted else None,
    )


def scouted(build, rounds=None, population=None, arrays=ARRAYS, silo=None):
    rng = np.random.default_rng(0)
    return scout(_builder(build), arrays, {"loss": 0.7318264}, rounds, population, rng, silo)[0]


def verdicts(probes):
    """The probes that did not pass."""
    return {probe.name: probe.verdict for probe in probes if probe.verdict != "pass"}
