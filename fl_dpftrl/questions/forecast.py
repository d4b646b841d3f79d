"""How exact statistics and scores will be, before anything is asked."""

import math

from fl_dpftrl.questions.describing import RANGING
from fl_dpftrl.questions.reading import risks
from fl_dpftrl.questions.reading.counts import ENOUGH
from fl_dpftrl.questions.scoring import BINARY_SHARES, RISK_RANGING

COLUMNS = 10
OUTCOME = 0.25
_EXACT = "there is no noise"


def statistics_errors(mu: float, people: float, columns: int = COLUMNS) -> dict[str, float] | None:
    """Root mean square errors for bell-shaped numeric columns, or None if people are too few.

    "mean" is in spreads, "std" is relative, and "share" is that of missing values.
    """
    noise = math.sqrt(columns / (1 - RANGING)) / (mu * people)
    if noise * ENOUGH >= 1:
        return None
    # The range that is found reaches about this many spreads from the mean.
    reach = math.sqrt(-2 * math.log(noise)) if noise else 0.0
    return {"mean": 1.5 * reach * noise, "std": 0.75 * reach**2 * noise, "share": noise}


def score_errors(mu: float, people: float, outcome: float = OUTCOME) -> dict[str, float] | None:
    """Root mean square errors for one model of two classes, or None if people are too few."""
    whole = mu * people * math.sqrt(1 - RISK_RANGING)
    counted = whole * math.sqrt(BINARY_SHARES["log_odds"])
    signal = counted * min(outcome, 1 - outcome)
    per_bin = 0.33 * math.hypot(1 / outcome, 1 / (1 - outcome)) / counted
    auc = per_bin * math.sqrt(risks.bins_for(signal))
    if signal <= ENOUGH:
        return None
    return {"auc": auc, "accuracy": 0.72 / (whole * math.sqrt(BINARY_SHARES["correct"]))}


def metric_error(mu: float, nodes: float) -> float | None:
    """The root mean square error of one metric, as a share of its range."""
    noise = 1 / (mu * nodes)
    return None if noise * ENOUGH >= 1 else 0.75 * noise


def forecast(
    *, statistics_mu: float, scores_mu: float, population: float, holdout: float, unit: str
) -> dict[str, str]:
    """A sentence under "Statistics" and one under "Scores", for those that have a budget.

    `population` counts all the units, `holdout` is the share of them that is scored, and `unit` is
    "record" or "node".
    """
    lines, held_out = {}, population * holdout
    if statistics_mu > 0:
        text = f"too few people for {COLUMNS} columns: the intervals will be wide"
        if errors := statistics_errors(statistics_mu, population):
            text = (
                f"with {COLUMNS} columns, a mean is typically off by {errors['mean']:.2g} spreads, "
                f"a spread by {_percent(errors['std'])}% and a share by "
                f"{_percent(errors['share'])} points. Long tails add to that"
            )
        lines["Statistics"] = _EXACT if statistics_mu == math.inf else text
    if scores_mu > 0 and held_out > 0:
        units = "nodes" if unit == "node" else "people"
        text = "too few: the intervals will be wide"
        if unit == "node":
            if (error := metric_error(scores_mu, held_out)) is not None:
                text = f"one metric is typically off by {_percent(error)}% of its range"
        elif errors := score_errors(scores_mu, held_out):
            text = (
                f"one model's AUC is typically off by {errors['auc']:.2g} if {OUTCOME:.0%} have "
                f"the outcome, and its accuracy by {_percent(errors['accuracy'])} points"
            )
        text = _EXACT if scores_mu == math.inf else text
        lines["Scores"] = f"about {held_out:,.0f} {units} are held out; {text}"
    return lines


def _percent(share: float) -> str:
    return f"{100 * share:.2g}"
