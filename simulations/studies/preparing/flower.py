"""Flower's own strategies, as baselines."""

import functools
import math
from typing import Any

import dp_accounting
from flwr.serverapp import (
    GaussianPrivacyEvent,
    NeighboringRelation,
    PrivacyConfig,
    RdpAccountant,
    SamplingMethod,
)
from flwr.serverapp.strategy import (
    DifferentialPrivacyServerSideFixedClipping,
    FedAvg,
    FedAvgM,
    Strategy,
)

from fl_dpftrl.privacy.accounting import format_up
from fl_dpftrl.simulations.network.world import World
from fl_dpftrl.simulations.studies.preparing.ready import ReadyStrategy
from fl_dpftrl.simulations.studies.settings import Study


def non_private(study: Study, world: World, epsilon: None, settings: Any) -> ReadyStrategy:
    def strategy(seed: int) -> Strategy:
        return FedAvgM(
            **_exactly(study.cohort),
            server_learning_rate=settings.server_learning_rate,
            server_momentum=settings.server_momentum,
        )

    statement = "Flower's FedAvgM, with no clipping and no noise. There is no guarantee."
    return ReadyStrategy(strategy, 0.0, lambda _: math.inf, lambda _: statement)


def flower_dp(study: Study, world: World, epsilon: float, settings: Any) -> ReadyStrategy:
    config = PrivacyConfig(
        study.delta,
        world.population,
        NeighboringRelation.ADD_OR_REMOVE_ONE,
        SamplingMethod.NO_AMPLIFICATION,
    )
    multiplier = _multiplier(study.rounds, epsilon, study.delta)

    def strategy(seed: int) -> Strategy:
        return DifferentialPrivacyServerSideFixedClipping(
            FedAvg(**_exactly(study.cohort), weighted_by_key="nodes"),
            multiplier,
            settings.clipping_norm,
            study.cohort,
            accountant=RdpAccountant(config),
        )

    def epsilon_after(releases: int) -> float:
        accountant = RdpAccountant(config)
        if releases:
            event = GaussianPrivacyEvent(multiplier, study.cohort, world.population)
            accountant.compose(event, releases)
        return float(accountant.get_epsilon(study.delta))

    def statement(finished: Any) -> str:
        spent = finished.privacy_spent()
        return (
            "Flower's DifferentialPrivacyServerSideFixedClipping, with noise multiplier "
            f"{multiplier:.4g}. Its own RdpAccountant charges every node for every round, and "
            f"gives ε = {format_up(spent.epsilon)} at δ = {spent.delta:g} for the "
            f"{spent.num_releases:,} rounds that it released."
        )

    return ReadyStrategy(strategy, multiplier, epsilon_after, statement)


@functools.cache
def _multiplier(rounds: int, epsilon: float, delta: float) -> float:
    """Flower has no calibration, so this uses the accountant that it wraps."""
    least = dp_accounting.calibrate_dp_mechanism(
        dp_accounting.rdp.RdpAccountant,
        lambda x: dp_accounting.SelfComposedDpEvent(dp_accounting.GaussianDpEvent(x), rounds),
        epsilon,
        delta,
    )
    return float((1 + 1e-9) * least)  # The margin pays for Flower adding up the rounds one by one.


def _exactly(cohort: int) -> dict[str, Any]:
    """FedAvg samples the larger of a fraction and a minimum, and a fraction of 0 stops it."""
    sampling = {"fraction_train": 1e-12, "min_train_nodes": cohort, "min_available_nodes": cohort}
    return sampling | {"fraction_evaluate": 0.0}
