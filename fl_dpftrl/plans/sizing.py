"""Whether a run is worth starting: its noise, beside the most that its cohorts can do."""

import math

from fl_dpftrl.plans.plan import Plan

_HARMFUL, _HOPELESS, _FAINT_SIGNAL = 1.0, 4.0, 32.0
_FEW = 100

MEASURED = (
    "A linear model on MNIST, which reaches 89% without privacy, reached about 85% at a noise "
    "ratio of 0.1, 76 to 82% at 0.3 to 0.6, 62 to 71% at 1 to 3, and under 30% above 5."
)


def noise_ratio(plan: Plan, cohort: int, parameters: int) -> float:
    """The length of the noise in the model, over the furthest that the updates can move it.

    Each of d parameters carries noise of size `rmse`, so the noise has length rmse·√d, in clipping
    norms. The updates add up to at most rounds × cohort, if all are clipped and point one way.
    """
    return plan.rmse * math.sqrt(parameters) / (plan.rounds * cohort)


def is_hopeless(plan: Plan, cohort: int, parameters: int) -> bool:
    """A model may need few of its parameters to be right, as a pretrained one does. So a high
    ratio is not enough: the noise must also hide the updates in a single direction, or nearly.
    """
    faint = _FAINT_SIGNAL * noise_ratio(plan, cohort, 1) > 1
    return faint and noise_ratio(plan, cohort, parameters) > _HOPELESS


def warnings(plan: Plan, population: int, cohort: int, parameters: int | None) -> list[str]:
    """`population` counts every unit, online or not."""
    found = []
    units = "nodes" if plan.unit == "node" else "people"
    if parameters is not None and (ratio := noise_ratio(plan, cohort, parameters)) >= _HARMFUL:
        verdict = "Expect a poor model, unless it is pretrained"
        if is_hopeless(plan, cohort, parameters):
            verdict = "This run is hopeless, and a strategy refuses it"
        found.append(
            f"With {population:,} {units}, the noise is {ratio:.3g} times the most that the "
            f"cohorts can move the model. {verdict}. Use a larger cohort from more {units}, fewer "
            "trained parameters or a larger ε."
        )
        if plan.unit == "node" and population <= _FEW:
            found[-1] += " If the nodes are silos, --unit record protects each person in them."
    if plan.delta >= 1 / population:
        found.append(
            f"δ = {plan.delta:g} is not below 1 / population, which is {1 / population:.3g} for "
            f"{population:,} {units}. Publishing the data of one of them at random would meet such "
            f"a δ. Use δ = {10.0 ** -math.ceil(math.log10(10 * population)):g} or less."
        )
    return found
