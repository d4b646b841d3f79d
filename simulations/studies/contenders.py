"""What a study compares: Flower strategies, each with its noise calibrated to a budget."""

import functools
import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace

from fl_dpftrl import checks
from fl_dpftrl.mechanisms import MECHANISMS
from fl_dpftrl.simulations.learners.contract import Own
from fl_dpftrl.simulations.network.world import World
from fl_dpftrl.simulations.studies.hyperparameters import Hyperparameters, first_guess, flowers_norm
from fl_dpftrl.simulations.studies.preparing import flower, nodes, silos
from fl_dpftrl.simulations.studies.preparing.ready import SAMPLED, ReadyStrategy
from fl_dpftrl.simulations.studies.settings import Study

NAMED: dict[str, dict[str, Callable[..., ReadyStrategy]]] = {
    "node": {"non-private": flower.non_private, "flower-dp": flower.flower_dp},
    "record": {
        "non-private": silos.non_private,
        "silo-dp-sgd": silos.noise_in_each_silo,
        "consortium": silos.consortium,
    },
}
PLANNED = (*SAMPLED, "auto", *MECHANISMS)
_FEDAVG = Hyperparameters(None, None, 1.0, 0.0)


@dataclass(frozen=True)
class Contender:
    """One strategy at one ε: a row of the results.

    Without tuning, it runs with `default`, which may leave settings for the run to choose. `start`
    has a value for each. Tuning leaves those named in `fixed` alone. An app's own training, which
    `is_own` marks, has no settings.
    """

    name: str
    target_epsilon: float | None
    prepare: Callable[[Hyperparameters], ReadyStrategy]
    start: Hyperparameters
    default: Hyperparameters
    fixed: tuple[str, ...]
    is_own: bool = False

    @property
    def key(self) -> tuple[str, float | None]:
        return self.name, self.target_epsilon

    @property
    def file_name(self) -> str:
        epsilon = self.target_epsilon
        return self.name + ("" if epsilon is None else f"-epsilon-{epsilon!r}".removesuffix(".0"))

    @property
    def label(self) -> str:
        return self.name + ("" if self.target_epsilon is None else f", ε = {self.target_epsilon:g}")


def make_contenders(
    study: Study, world: World, own: Own | None = None, update_norm: float | None = None
) -> list[Contender]:
    """Calibrate every contender before any trains, so that bad settings are refused at once.

    `update_norm` is that of a typical update, which flower-dp cannot find by itself.
    """
    if study.unit == "record" and study.cohort > world.people:
        raise ValueError(
            f"cohort is {study.cohort:,}, and the silos hold {world.people:,} people. Use a "
            "smaller cohort."
        )
    if study.unit == "record" and not world.online_count:
        raise ValueError(f"With online_share={study.online_share:g}, no silo is ever online.")
    if study.unit == "node" and study.cohort > world.online_count:
        raise ValueError(
            f"cohort is {study.cohort:,}, and only {world.online_count:,} of the population of "
            f"{world.population:,} nodes are online in a round. Use a smaller cohort."
        )
    for name in study.strategy:
        checks.choice("strategy", name, [*NAMED[study.unit], *PLANNED])
    contenders = [
        _as_the_app_trains(study, world, own)
        if study.app and (name, study.unit) == ("non-private", "node")
        else _contender(study, world, name, epsilon, update_norm)
        for name, epsilon in study.rows
    ]
    for each in contenders:
        each.prepare(each.default)
    return contenders


def _as_the_app_trains(study: Study, world: World, own: Own | None) -> Contender:
    """A step that suits clipped updates can ruin whole ones, and privacy would then look free."""
    if own is None:
        prepare = functools.partial(flower.non_private, study, world, None)
        return Contender("non-private", None, prepare, _FEDAVG, _FEDAVG, ())
    statement = f"{own.words}, no clipping and no noise. There is no guarantee."
    ready = ReadyStrategy(own.strategy, 0.0, lambda _: math.inf, lambda _: statement)
    none = Hyperparameters(None, None, None, None)
    return Contender("non-private", None, lambda _: ready, none, none, (), is_own=True)


def _contender(
    study: Study, world: World, name: str, epsilon: float | None, update_norm: float | None
) -> Contender:
    planned = nodes.planned if study.unit == "node" else silos.planned
    named = NAMED[study.unit].get(name) or functools.partial(planned, name)
    prepare = functools.cache(functools.partial(named, study, world, epsilon))
    guess, ours = first_guess(study, name), name not in ("non-private", "flower-dp")
    given = {key: getattr(study, key) for key, value in asdict(guess).items() if value}
    if ours and study.adaptive_clipping:
        given["clipping_norm"] = study.adaptive_clipping
    given = {key: value for key, value in given.items() if value is not None}
    if name == "flower-dp" and update_norm:
        norm = flowers_norm(study, prepare(guess).noise_multiplier, update_norm)
        guess = replace(guess, clipping_norm=norm)
    start = default = replace(guess, **given)
    # A run needs its first round to measure the updates.
    if ours and "clipping_norm" not in given and study.rounds > 1:
        default = replace(Hyperparameters(guess.learning_rate, None, None, None), **given)
    return Contender(name, epsilon, prepare, start, default, tuple(given))
