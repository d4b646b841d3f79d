"""What `score` found for one model, and which differences between models are only noise."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from fl_dpftrl import checks
from fl_dpftrl.mechanisms.contract import Doubles
from fl_dpftrl.questions.estimate import Estimate, Table, Z, listed, page

FORMAT = 1


@dataclass(frozen=True)
class Band:
    """A line of the calibration table: the people whose predicted risk is in one range."""

    low: float
    high: float
    predicted: float
    """About the middle risk among them."""
    people: Estimate
    observed: Estimate
    """The share of them whose outcome was 1."""


@dataclass(frozen=True, repr=False)
class Scores(Mapping[str, Estimate]):
    """One model's scores on the held-out units, such as `scores["auc"]`. It prints as a table.

    Attributes
    ----------
    name
        The model's.
    people
        How many people were scored, or how many nodes answered.
    notes
        Sentences on what the numbers leave open.
    calibration
        For two classes, bands of predicted risk with the risk that was observed in each.
    roc
        For two classes, points of the ROC curve: the false and the true positive rate.
    correction
        For two classes, the intercept and the slope that `calibrate` applies to the log-odds.
    classes
        For several classes, the `"share"` and the `"recall"` of each.
    nodes
        For nodes' metrics, how many nodes gave each.
    """

    name: str
    task: str
    people: Estimate
    estimates: dict[str, Estimate]
    notes: tuple[str, ...] = ()
    calibration: tuple[Band, ...] = ()
    roc: tuple[tuple[float, float], ...] = ()
    correction: tuple[float, float] | None = None
    classes: dict[str, dict[str, Estimate]] = field(default_factory=dict)
    nodes: dict[str, Estimate] = field(default_factory=dict)

    def __getitem__(self, key: str) -> Estimate:
        return self.estimates[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self.estimates)

    def __len__(self) -> int:
        return len(self.estimates)

    def calibrate(self, risks: ArrayLike) -> Doubles:
        """This model's risks, corrected toward the observed ones. It costs no more ε.

        The correction keeps the order of the risks, and so the AUC.
        """
        if self.correction is None:
            raise ValueError("Only scores of the task 'binary' can calibrate risks.")
        given = np.asarray(risks, np.float64)
        if ((given < 0) | (given > 1)).any():
            raise ValueError("risks must be probabilities, from 0 to 1.")
        intercept, slope = self.correction
        return np.asarray(special.expit(intercept + slope * special.logit(given)))

    def as_json(self) -> dict[str, Any]:
        """Ready for `json.dumps`."""
        bands = [
            vars(band) | _written({"people": band.people, "observed": band.observed})
            for band in self.calibration
        ]
        line = self.correction
        return {
            "format": FORMAT,
            "name": self.name,
            "task": self.task,
            "people": self.people.as_json(),
            "scores": _written(self.estimates),
            "notes": list(self.notes),
            "calibration": bands,
            "roc": list(map(list, self.roc)),
            "correction": line and {"intercept": line[0], "slope": line[1]},
            "classes": {name: _written(own) for name, own in self.classes.items()},
            "nodes": _written(self.nodes),
        }

    @classmethod
    def of_json(cls, document: Any) -> Self:
        """Read what `as_json` gave, or raise a ValueError."""
        try:
            checks.whole("format", document["format"], at_most=FORMAT)
            bands = tuple(
                Band(
                    float(band["low"]),
                    float(band["high"]),
                    float(band["predicted"]),
                    Estimate.of_json(band["people"]),
                    Estimate.of_json(band["observed"]),
                )
                for band in document["calibration"]
            )
            line = document["correction"]
            return cls(
                str(document["name"]),
                str(document["task"]),
                Estimate.of_json(document["people"]),
                _read(document["scores"]),
                tuple(map(str, document["notes"])),
                bands,
                tuple((float(x), float(y)) for x, y in document["roc"]),
                line and (float(line["intercept"]), float(line["slope"])),
                {name: _read(own) for name, own in document["classes"].items()},
                _read(document["nodes"]),
            )
        except (AttributeError, KeyError, TypeError, ValueError, OverflowError) as error:
            raise ValueError(f"The scores are damaged or too new: {error!r}") from error

    @property
    def heading(self) -> str:
        units = "nodes" if self.nodes else "people"
        return f"Scores{f' of {self.name!r}' * bool(self.name)} on {self.people:,.0f} {units}"

    def tables(self) -> list[Table]:
        main = Table(("score", "value"), [(key, str(own)) for key, own in self.items()])
        if self.nodes:
            rows = [(key, str(own), f"{self.nodes[key]:,.0f}") for key, own in self.items()]
            main = Table(("metric", "mean", "nodes that gave it"), rows)
        bands = [
            (f"{band.low:.1%} to {band.high:.1%}", f"{band.people:,.0f}", f"{band.observed:.1%}")
            for band in self.calibration
        ]
        classes = [
            (name, f"{own['share']:.1%}", f"{own['recall']:.1%}")
            for name, own in self.classes.items()
        ]
        more = [
            Table(("predicted risk", "people", "observed risk"), bands),
            Table(("class", "share", "recall"), classes),
        ]
        return [main, *(table for table in more if table.rows)]

    def __repr__(self) -> str:
        return page(self.heading, self.tables(), self.notes)


def compared(models: Sequence[Scores]) -> list[Scores]:
    """The same scores, each with a note on how it stands to each of the other models.

    Among equal models, the chance that any note claims a difference is at most about 5%.
    """
    # The observed risk is the people's, whichever model is scored.
    keys = [key for key in models[0] if key != "observed_risk"]
    pairs = max(math.comb(len(models), 2), 1)
    stretch = -special.ndtri(0.025 / (pairs * len(keys))) / Z

    def clearly_higher(one: Scores, other: Scores) -> list[str]:
        gaps = {key: one[key].minus(other[key]) for key in keys}
        return [key for key, gap in gaps.items() if gap.value > stretch * (gap.value - gap.low)]

    def note(one: Scores, other: Scores) -> str:
        ways = {"higher": clearly_higher(one, other), "lower": clearly_higher(other, one)}
        clear = ", and ".join(f"{way} in {listed(own)}" for way, own in ways.items() if own)
        if not clear:
            return f"These scores cannot tell this model from {other.name!r}: any gap may be noise."
        undecided = [key for key in keys if key not in ways["higher"] + ways["lower"]]
        rest = f" The noise leaves {listed(undecided)} open." if undecided else ""
        return f"Against {other.name!r}, this model is {clear}.{rest}"

    return [
        replace(
            one, notes=(*one.notes, *(note(one, other) for other in models if other is not one))
        )
        for one in models
    ]


def _written(estimates: Mapping[str, Estimate]) -> dict[str, Any]:
    return {key: estimate.as_json() for key, estimate in estimates.items()}


def _read(fields: Any) -> dict[str, Estimate]:
    return {str(key): Estimate.of_json(own) for key, own in fields.items()}
