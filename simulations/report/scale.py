"""How the chosen metric is written and drawn."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from fl_dpftrl.simulations.learners.contract import is_accuracy

_SHARES = ("accuracy", "balanced_accuracy")
_TITLES = {
    **{name: name.upper() for name in ("auc", "rmse", "mae")},
    **{name: name.replace("_", " ").capitalize() for name in (*_SHARES, "loss")},
    "r2": "R²",
}


@dataclass(frozen=True)
class Scale:
    """`baseline` is what a model has to beat, in words, and its score."""

    name: str = "accuracy"
    minimize: bool = False
    percent: bool = True
    baseline: tuple[str, float] | None = None

    @classmethod
    def of(cls, results: Mapping[str, Any]) -> "Scale":
        name, baseline = results["metric"]["name"], results["baseline"]
        to_beat = baseline and baseline["metrics"].get(name)
        # An app may give its accuracy in percent already.
        values = [to_beat, *(run["metrics"].get(name) for run in results["runs"])]
        percent = is_accuracy(name) and all(0 <= (value or 0) <= 1 for value in values)
        line = None if to_beat is None else (baseline["name"], to_beat)
        return cls(name, results["metric"]["minimize"], percent, line)

    @property
    def title(self) -> str:
        return _TITLES.get(self.name, self.name)

    @property
    def label(self) -> str:
        return self.title + (" (%)" if self.percent else "")

    @property
    def baseline_label(self) -> str | None:
        return self.baseline and f"{self.baseline[0]}: {self.text(self.baseline[1])}"

    @property
    def factor(self) -> int:
        return 100 if self.percent else 1

    def text(self, value: float, digits: int = 4, sign: str = "") -> str:
        if self.percent:
            text = f"{100 * value:{sign}z.1f}"
        elif 1000 <= abs(value) < 1e12:
            text = f"{value:{sign},.0f}"
        else:
            text = f"{value:{sign}z#.{digits}g}" if abs(value) < 10 else f"{value:{sign}.4g}"
        return "−" + text[1:] if text.startswith("-") else text
