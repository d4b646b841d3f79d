"""What is tuned, where tuning starts, and what it found for the default comparison."""

from dataclasses import dataclass

from fl_dpftrl.simulations.studies.settings import Study


@dataclass(frozen=True)
class Hyperparameters:
    """None marks what a strategy does not have."""

    learning_rate: float | None
    clipping_norm: float | None
    server_learning_rate: float | None
    server_momentum: float | None


def untuned(study: Study, strategy: str) -> Hyperparameters:
    """The same start for every strategy, as far as it has these settings."""
    if study.unit == "record":
        # A larger cohort has less noise, and so can take a larger step.
        step = float(f"{0.01 * study.cohort**0.5:.2g}")
        return Hyperparameters(None, None if strategy == "non-private" else 1.0, step, 0.9)
    rate = None if study.app else 0.1  # An app has its own.
    if strategy == "flower-dp":  # Its accountant refuses any server optimiser.
        return Hyperparameters(rate, 0.1, None, None)
    return Hyperparameters(rate, None if strategy == "non-private" else 0.1, 1.0, 0.9)


# Found by: fl-dpftrl compare --tune 12
_TUNED = {
    "non-private": Hyperparameters(0.1, None, 4.0, 0.8),
    "flower-dp": Hyperparameters(0.2, 0.1, None, None),
    "independent": Hyperparameters(0.1, 0.1, 0.25, 0.95),
    "independent-sampled": Hyperparameters(0.1, 0.1, 2.0, 0.8),
    "banded-sampled": Hyperparameters(0.1, 0.05, 4.0, 0.9),
    "tree": Hyperparameters(0.1, 0.2, 0.5, 0.9),
    "auto": Hyperparameters(0.1, 0.1, 1.0, 0.9),
    "blt": Hyperparameters(0.1, 0.05, 4.0, 0.9),
}
# An adaptive norm settles higher than the tuned one, and the server's step must be smaller.
# Found by: fl-dpftrl simulate --tune 12 --adaptive-clipping 0.0005 --json
_TUNED_ADAPTIVE = Hyperparameters(0.1, 0.0005, 0.5, 0.8)
# Found by: fl-dpftrl compare --model scattering --tune 8 --strategy non-private,flower-dp,\
#     independent,auto,independent-sampled,banded-sampled
_TUNED_SCATTERING = {
    "non-private": Hyperparameters(0.1, None, 0.25, 0.9),
    "flower-dp": Hyperparameters(0.00625, 0.00625, None, None),
    "independent": Hyperparameters(0.1, 0.2, 0.0625, 0.9),
    "independent-sampled": Hyperparameters(0.1, 0.1, 1.0, 0.8),
    "banded-sampled": Hyperparameters(0.1, 0.2, 0.25, 0.9),
    "auto": Hyperparameters(0.1, 0.2, 0.125, 0.95),
}


def has_tuned_defaults(study: Study) -> bool:
    return (study.app, study.task, study.unit) == (None, "classification", "node")


def tuned(study: Study, strategy: str, adaptive: bool = False) -> Hyperparameters:
    """A mechanism that was not tuned gets the settings of a learned one."""
    if not has_tuned_defaults(study):
        return untuned(study, strategy)
    if adaptive:
        return _TUNED_ADAPTIVE
    if study.model == "scattering":
        return _TUNED_SCATTERING.get(strategy, _TUNED_SCATTERING["auto"])
    return _TUNED.get(strategy, _TUNED["blt"])
