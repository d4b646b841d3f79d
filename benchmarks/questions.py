"""Statistics and scores on real tables, with simulated noise.

The tables come from SurvSet. Every exact value is computed by NumPy or scikit-learn.
"""

import math
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from itertools import cycle
from typing import Any

import numpy as np
from flwr.app import Message
from scipy import special
from sklearn import metrics
from sklearn.linear_model import LinearRegression, LogisticRegression
from SurvSet.data import SurvLoader

from benchmarks.harness import Row
from fl_dpftrl import make_plan
from fl_dpftrl.parts.cells import column_of
from fl_dpftrl.parts.contract import Units
from fl_dpftrl.privacy.accounting import mu_for
from fl_dpftrl.questions.asking import Answer, Inquiry
from fl_dpftrl.questions.describing import describe
from fl_dpftrl.questions.estimate import Estimate
from fl_dpftrl.questions.scoring import score, score_metrics
from fl_dpftrl.silos import answer
from fl_dpftrl.simulations.network.grid import LocalGrid
from fl_dpftrl.strategies import SiloDPFTRL

STATISTICS_MU = math.sqrt(0.15) * mu_for(1.0, 1e-5)
SCORES_MU = math.sqrt(0.85) * mu_for(1.0, 1e-5)
REPEATS = 500
# Bounds as a clinician might guess them. Half of SUPPORT's ten columns have long tails.
TABLES: dict[str, dict[str, Any]] = {
    "support2": {
        "num_age": (0, 120),
        "num_meanbp": (0, 300),
        "num_hrt": (0, 400),
        "num_temp": (20, 50),
        "num_sod": (80, 220),
        "num_wblc": (0, 500),
        "num_bili": (0, 100),
        "num_crea": (0, 50),
        "num_glucose": (0, 2000),
        "num_hday": (0, 365),
    },
    "flchain": {
        "num_age": (0, 120),
        "num_kappa": (0, 100),
        "num_lambda": (0, 100),
        "num_creatinine": (0, 50),
        "num_flc_grp": (1, 10),
        "num_sample_yr": (1950, 2050),
        "time": (0, 20000),
        "fac_sex": ["F", "M"],
        "fac_mgus": [0, 1],
        "fac_chapter": ["Circulatory", "Neoplasms", "Respiratory", "Mental"],
    },
}
OUTCOMES = ("time", "fac_chapter")  # No model may see these.


@dataclass(frozen=True)
class Trial:
    """Repeated estimates of one number."""

    estimates: list[Estimate]
    exact: Any

    @property
    def coverage(self) -> float:
        low, high = np.transpose([(own.low, own.high) for own in self.estimates])
        return float(np.mean((low <= self.exact) & (self.exact <= high)))

    @property
    def errors(self) -> Any:
        return np.abs(np.array([own.value for own in self.estimates]) - self.exact)

    @property
    def error(self) -> float:
        """The root mean square."""
        return math.sqrt(np.mean(self.errors**2))


Trials = dict[tuple[str, Any], Trial]


def simulated(units: Units, mu: float, seed: int) -> Inquiry:
    """An inquiry that adds the noise of a run to the totals of `units`, and keeps its budget."""
    rng, spent = np.random.default_rng(seed), []

    def ask(vector: Any, fraction: float) -> Answer:
        spent.append(fraction)
        if sum(spent) > 1 + 1e-12:
            raise ValueError(f"The fractions {spent} are past the budget.")
        noise = 1 / (mu * math.sqrt(fraction) * vector.scale)
        return Answer(vector.sum_of(units) + noise * rng.standard_normal(vector.size), noise)

    return Inquiry(ask, mu, max(float(units.weights.sum()), 1.0))


def units_of(table: Any) -> Units:
    columns = {name: column_of(table, name) for name in table}
    return Units(np.ones(len(next(iter(columns.values())))), columns=columns)


def scored(observed: Any, *predicted: Any) -> Units:
    lines = [np.asarray(own, float).reshape(len(observed), -1) for own in predicted]
    return Units(np.ones(len(observed)), predicted=lines, observed=np.asarray(observed, float))


@cache
def shuffled(name: str) -> Any:
    return SurvLoader().load_dataset(name)["df"].sample(frac=1, random_state=0)


def exact_statistics(table: Any, columns: Mapping[str, Any]) -> dict[tuple[str, Any], float]:
    exact: dict[tuple[str, Any], float] = {}
    for name, given in columns.items():
        if isinstance(given, list):
            exact |= {(name, category): np.mean(table[name] == category) for category in given}
        else:
            values = table[name].clip(*given)
            exact[name, "mean"], exact[name, "std"] = values.mean(), values.std(ddof=0)
            exact[name, "missing"] = values.isna().mean()
    return exact


def loosened(name: str, looser: float) -> dict[str, Any]:
    return {
        key: given if isinstance(given, list) else (given[0], given[1] * looser)
        for key, given in TABLES[name].items()
    }


def plain_moments(name: str, looser: float, repeats: int) -> Trials:
    """A noised sum and sum of squares over the whole bounds, with the count given for free."""
    columns, rng, trials = loosened(name, looser), np.random.default_rng(0), {}
    for key, given in columns.items():
        if isinstance(given, tuple):
            values = shuffled(name)[key][:6000].dropna().clip(*given)
            middle, half = np.mean(given), np.ptp(given) / 2
            noise = math.sqrt(2 * len(columns)) / STATISTICS_MU / len(values)
            scaled = (values - middle) / half
            first = scaled.mean() + rng.normal(0, noise, repeats)
            second = np.mean(scaled**2) + rng.normal(0, noise / 2, repeats)
            means, stds = middle + half * first, half * np.sqrt((second - first**2).clip(0))
            trials[key, "mean"] = Trial([Estimate(x, x, x) for x in means], values.mean())
            trials[key, "std"] = Trial([Estimate(x, x, x) for x in stds], values.std(ddof=0))
    return trials


def described(name: str, people: int, repeats: int, looser: float = 1) -> Trials:
    """Each number of a table, estimated `repeats` times. `looser` multiplies the upper bounds."""
    columns = loosened(name, looser)
    table = shuffled(name)[list(columns)][:people]
    units, exact = units_of(table), exact_statistics(table, columns)
    runs = [describe(simulated(units, STATISTICS_MU, seed), columns) for seed in range(repeats)]
    trials = {(a, b): Trial([run[a][b] for run in runs], x) for (a, b), x in exact.items()}
    return trials | {("", "people"): Trial([run.people for run in runs], people)}


@cache
def predictions(name: str, task: str, people: int) -> tuple[Any, Any]:
    """The observed and the predicted values of `people`, from a model of the table's other rows."""
    table = shuffled(name)
    features = exactly_scaled(table, {k: v for k, v in TABLES[name].items() if k not in OUTCOMES})
    if task == "regression":
        target = table["num_sps" if name == "support2" else "time"].fillna(25).to_numpy()
        model = LinearRegression().fit(features[people:], target[people:])
        return target[:people], model.predict(features[:people])
    target = died(name) if task == "binary" else table["fac_dzclass"].cat.codes.to_numpy()
    model = LogisticRegression(max_iter=500).fit(features[people:], target[people:])
    predicted = model.predict_proba(features[:people])
    return target[:people], predicted[:, 1] if task == "binary" else predicted


def died(name: str) -> Any:
    """In the serum study at any time, which 28% did. In SUPPORT within 180 days."""
    table = shuffled(name)
    return ((table.event == 1) & ((table.time <= 180) | (name != "support2"))).to_numpy(int)


def exactly_scaled(table: Any, columns: Mapping[str, Any]) -> Any:
    features = []
    for name, given in columns.items():
        if isinstance(given, list):
            features += [table[name] == category for category in given]
        else:
            values = table[name].clip(*given)
            features += [((values - values.mean()) / values.std()).fillna(0), values.isna()]
    return np.column_stack(features).astype(np.float32)


def exact_scores(task: str, observed: Any, predicted: Any) -> dict[str, float]:
    if task == "regression":
        return {
            "rmse": metrics.root_mean_squared_error(observed, predicted),
            "mae": metrics.mean_absolute_error(observed, predicted),
            "mean_error": np.mean(predicted - observed),
            "r2": metrics.r2_score(observed, predicted),
        }
    guesses = predicted > 0.5 if task == "binary" else predicted.argmax(axis=1)
    both = {
        "log_loss": metrics.log_loss(observed, predicted),
        "accuracy": metrics.accuracy_score(observed, guesses),
    }
    if task == "classes":
        return both
    return both | {
        "auc": metrics.roc_auc_score(observed, predicted),
        "brier": metrics.brier_score_loss(observed, predicted),
        "mean_risk": predicted.mean(),
        "observed_risk": observed.mean(),
    }


def scored_often(
    task: str, observed: Any, predicted: Any, repeats: int, mu: float = SCORES_MU, **options: Any
) -> Trials:
    units = scored(observed, predicted)
    runs = [score(simulated(units, mu, seed), task, [""], **options)[0] for seed in range(repeats)]
    exact = exact_scores(task, observed, predicted)
    trials = {("", key): Trial([run[key] for run in runs], x) for key, x in exact.items()}
    if task == "binary":
        bands = [band for run in runs for band in run.calibration]
        inside = [observed[(predicted >= band.low) & (predicted < band.high)] for band in bands]
        pairs = [(band, own) for band, own in zip(bands, inside, strict=True) if len(own)]
        risks = [band.observed for band, _ in pairs], np.array([own.mean() for _, own in pairs])
        trials["", "calibration"] = Trial(*risks)
    for label in runs[0].classes:
        recall = np.mean(predicted[observed == int(label)].argmax(axis=1) == int(label))
        trials[label, "recall"] = Trial([run.classes[label]["recall"] for run in runs], recall)
    return trials


def nodes_scored_often(repeats: int) -> Trials:
    """Each of 300 nodes reports the accuracy on its 5 patients, and a tenth report nothing."""
    observed, predicted = predictions("flchain", "binary", 1500)
    accuracies = ((predicted > 0.5) == observed).reshape(300, 5).mean(axis=1)[:270]
    units = Units(np.ones(300), metrics=[{"accuracy": x} for x in accuracies] + [{}] * 30)
    ranges = {"accuracy": (0, 1)}
    runs = [score_metrics(simulated(units, SCORES_MU, seed), ranges) for seed in range(repeats)]
    return {
        ("", "metric"): Trial([run["accuracy"] for run in runs], accuracies.mean()),
        ("", "nodes"): Trial([run.nodes["accuracy"] for run in runs], 270),
    }


def by_kind(trials: Trials) -> dict[str, list[Trial]]:
    kinds = defaultdict(list)
    for (column, key), trial in trials.items():
        kinds["category" if column.startswith("fac_") else key].append(trial)
    return kinds


def errors_in_spreads(trials: Trials, kind: str) -> Any:
    """A line for each numeric column, with the error of its "mean" or "std" in each repeat."""
    spreads = {column: own.exact for (column, key), own in trials.items() if key == "std"}
    return np.array([trials[column, kind].errors / spread for column, spread in spreads.items()])


def accuracy_lost(name: str, repeats: int) -> list[float]:
    """On exactly scaled features less on encoded ones, in points. The model takes 100 steps of
    gradient descent, as a private run might, since a model at its optimum ignores the scales."""
    columns = {key: given for key, given in TABLES[name].items() if key not in OUTCOMES}
    table, target = shuffled(name)[list(columns)], died(name)
    units = units_of(table[:6000])

    def accuracy(features: Any) -> float:
        inputs = np.column_stack([features, np.ones(len(features))])
        weights = np.zeros(inputs.shape[1])
        for _ in range(100):
            errors = special.expit(inputs[:6000] @ weights) - target[:6000]
            weights -= 0.5 * errors @ inputs[:6000] / 6000
        return float(100 * np.mean((inputs[6000:] @ weights > 0) == target[6000:]))

    best = accuracy(exactly_scaled(table, columns))
    runs = (describe(simulated(units, STATISTICS_MU, seed), columns) for seed in range(repeats))
    return [best - accuracy(facts.encode(table)) for facts in runs]


def seconds_in_a_silo(texts: int) -> float:
    """For a million rows and 200 columns, of which `texts` hold categories as Python strings."""
    rng, rows = np.random.default_rng(0), 10**6
    source, table, columns = shuffled("support2"), {}, {}
    for place, (name, given) in zip(range(200), cycle(TABLES["support2"].items())):
        if place < texts:
            name, given = "fac_dzgroup", list(source["fac_dzgroup"].cat.categories)
        table[str(place)] = np.asarray(source[name])[rng.integers(len(source), size=rows)]
        columns[str(place)] = given
    ids, times = np.arange(rows), []

    def silo(sent: list[Message]) -> list[Message]:
        start = time.process_time()
        replies = [answer(message, ids=ids, table=table) for message in sent]
        times.append(time.process_time() - start)
        return replies

    plan = make_plan(
        unit="record",
        epsilon=1,
        delta=1e-5,
        statistics=0.15,
        rounds=2,
        population=rows,
        cohort=rows,
    )
    SiloDPFTRL(plan, min_available_nodes=1).describe(LocalGrid([10], silo), columns)
    return sum(times)


def coverage(work: str, trials: Trials) -> Iterator[Row]:
    for kind, own in by_kind(trials).items():
        each = [trial.coverage for trial in own]
        text = f"{np.mean(each):.1%} held"
        if len(own) > 1:
            text += f" ({min(each):.1%} to {max(each):.1%})"
        else:
            text += f", error {own[0].error:.2g}"
        met = bool(0.93 <= np.mean(each) <= 0.99)
        yield Row(f"{work}: {kind}", text, target="93 to 99%", met=met)


def run() -> Iterator[Row]:
    for name, looser in [("support2", 1), ("flchain", 1), ("support2", 10)]:
        work = f"{name}, 6,000 people" + f", upper bounds × {looser}" * (looser > 1)
        trials = described(name, 6000, REPEATS, looser)
        yield from coverage(work, trials)
        plain = plain_moments(name, looser, REPEATS)
        for kind in ("mean", "std"):
            errors, theirs = errors_in_spreads(trials, kind), errors_in_spreads(plain, kind)
            typical, each = np.median(errors), np.sqrt(np.mean(errors**2, axis=1))
            text = (
                f"{typical:.3f}; by column, a root mean square of {each.min():.3f} to "
                f"{each.max():.3f}, with a median of {np.median(each):.3f}"
            )
            peer = f"plain moments: {np.median(theirs):.3f}"
            what = f"{work}: median error of a {kind}, in spreads"
            yield Row(what, text, peer, target="≤ 0.1", met=bool(typical <= 0.1))
    for name in TABLES:
        lost = accuracy_lost(name, 100)
        text = f"{np.mean(lost):.2f} points (at most {max(lost):.2f})"
        met = bool(np.mean(lost) <= 0.5)
        yield Row(f"{name}: accuracy lost to exact scaling", text, target="≤ 0.5", met=met)
    for name, task in [
        ("flchain", "binary"),
        ("support2", "binary"),
        ("support2", "classes"),
        ("support2", "regression"),
    ]:
        trials = scored_often(task, *predictions(name, task, 1500), REPEATS)
        yield from coverage(f"{name}, {task}, 1,500 people", trials)
        if (name, task) == ("flchain", "binary"):
            error = trials["", "auc"].error
            work = f"error of the AUC, {trials['', 'observed_risk'].exact:.0%} outcome"
            yield Row(work, f"{error:.4f}", target="≤ 0.02", met=error <= 0.02)
    yield from coverage("flchain, 300 nodes", nodes_scored_often(REPEATS))
    for texts in (0, 50):
        taken = seconds_in_a_silo(texts)
        work = f"a million rows, {200 - texts} columns of numbers and {texts} of text"
        yield Row(work, f"{taken:.1f} s", target="< 10 s", met=taken < 10)
