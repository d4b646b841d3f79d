import json
import math
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from benchmarks import questions as trials
from benchmarks.questions import simulated, units_of
from fl_dpftrl.questions.describing import checked_columns, describe
from fl_dpftrl.questions.statistics import Statistics

pytestmark = pytest.mark.filterwarnings("error:::fl_dpftrl")
TABLE = {"age": [20, 30.0, "40", None, 500], "sex": ["F", "M", "F", "F", pd.NA]}
COLUMNS = {"age": (18, 110), "sex": ["F", "M"]}


def facts_of(table=TABLE, columns=COLUMNS, mu=math.inf, seed=0):
    return describe(simulated(units_of(table), mu, seed), columns)


def test_without_noise_every_number_is_exact():
    facts, ages = facts_of(), [20, 30, 40, 110]
    found = [facts.people, *facts["age"].values(), *facts["sex"].values(), facts["sex"].other]
    exact = [5, np.mean(ages), np.std(ages), 0.2, 0.6, 0.2, 0.2]
    for estimate, x in zip(found, exact, strict=True):
        assert (estimate.low, estimate.value, estimate.high) == pytest.approx((x, x, x))
    assert list(facts["age"]) == ["mean", "std", "missing"]


@pytest.mark.parametrize("name", trials.TABLES)
def test_on_a_real_table_the_intervals_hold_and_typical_errors_are_small(name):
    found = trials.described(name, 6000, 40)
    for kind, own in trials.by_kind(found).items():
        if len(own) > 1:
            assert 0.92 <= np.mean([trial.coverage for trial in own]) < 1, kind
    assert np.median(trials.errors_in_spreads(found, "mean")) < 0.05
    assert np.median(trials.errors_in_spreads(found, "std")) < 0.1


def test_a_model_on_encoded_features_is_as_good_as_on_exactly_scaled_ones():
    assert np.mean(trials.accuracy_lost("support2", 3)) < 0.5


def test_columns_that_are_mostly_zero_are_not_blown_up():
    rng = np.random.default_rng(0)
    table = {str(n): rng.random(1350) * (rng.random(1350) < n / 200) for n in range(64)}
    features = facts_of(table, dict.fromkeys(table, (0, 1)), 0.2).encode(table)
    assert features.std(axis=0).max() < 4


def test_the_intervals_allow_for_outliers_that_the_noise_hides():
    values = np.random.default_rng(0).normal(50, 5, 6000)
    values[:15] = 999
    runs = [facts_of({"x": values}, {"x": (0, 1000)}, 0.05, seed) for seed in range(60)]
    assert np.median([run["x"]["std"].value for run in runs]) < values.std() / 4
    for key, exact in [("mean", values.mean()), ("std", values.std())]:
        assert trials.Trial([run["x"][key] for run in runs], exact).coverage > 0.9
    assert "The bounds of 'x' are far wider" in str(runs[0])


@pytest.mark.parametrize("bounds", [(0, 1e6), (-1e15, 1e15), (-500, 100)])
def test_very_loose_bounds_cost_little(bounds):
    values = np.random.default_rng(0).normal(50, 10, 6000)
    found = facts_of({"x": values}, {"x": bounds}, 0.1)["x"]
    assert (found["mean"].value, found["std"].value) == pytest.approx((50, 10), abs=0.6)


@pytest.mark.parametrize("mu", [0.001, 0.1, math.inf])
@pytest.mark.parametrize("cells", [[], [None] * 3, [7] * 3, [1e300, -1e300]])
def test_next_to_nobody_gives_finite_numbers_and_says_so(cells, mu):
    for seed in range(5):
        facts = facts_of({"x": cells, "y": cells}, {"x": (0, 100), "y": [7]}, mu, seed)
        assert Statistics.of_json(json.loads(json.dumps(facts.as_json(), allow_nan=False))) == facts
        assert np.abs(facts.encode({"x": [0, 100, None], "y": [7, 7, 7]})).max() < 100
        if mu < math.inf:
            assert "Too few people for 'x' and 'y'" in str(facts)
            assert facts["x"]["mean"].high - facts["x"]["mean"].low > 50


def test_the_same_answers_lead_to_the_same_three_questions_and_the_whole_budget():
    table, asked = trials.shuffled("flchain")[list(trials.TABLES["flchain"])], []

    def run():
        inquiry = simulated(units_of(table), 0.1, 0)

        def ask(vector, fraction):
            asked.append((json.dumps(vector.as_json()), fraction))
            return inquiry.ask(vector, fraction)

        return describe(replace(inquiry, ask=ask), trials.TABLES["flchain"])

    assert run() == run()
    assert asked[:3] == asked[3:]
    assert sum(fraction for _, fraction in asked[:3]) == pytest.approx(1)


def test_encode_scales_fills_flags_and_spreads_out_categories():
    facts, std = facts_of(), np.std([20, 30, 40, 110])
    table = {"sex": ["M", [], "F"], "age": [60, "?", 10**9]}
    expected = [[10 / std, 0, 0, 1], [0, 1, 0, 0], [60 / std, 0, 1, 0]]
    for form in (table, pd.DataFrame(table)):
        assert facts.encode(form).dtype == np.float32
        assert facts.encode(form) == pytest.approx(np.array(expected))
    assert facts.feature_names == ["age", "age is missing", "sex = F", "sex = M"]
    assert facts.feature_count == 4


@pytest.mark.parametrize(
    ("table", "words"),
    [
        ({"age": [1]}, "no column 'sex'"),
        ({"age": [1], "sex": []}, "differ in length"),
        (pd.DataFrame([[1, 2, "F"]], columns=["age", "age", "sex"]), "one column 'age'"),
    ],
)
def test_encode_names_what_is_wrong_with_a_table(table, words):
    with pytest.raises(ValueError, match=words):
        facts_of().encode(table)


def test_mixing_bounds_and_categories_up_is_pointed_out():
    facts = facts_of(columns={"age": [18, 110], "sex": (0, 1)})
    assert "Hardly any cell of 'sex' is a number" in str(facts)
    assert "Most cells of 'age' are missing or none" in str(facts)


def test_a_name_cannot_steer_the_terminal():
    text = str(facts_of({"a\n\x1b[2J": ["\x07b"]}, {"a\n\x1b[2J": ["\x07b"]}))
    assert r"a\n\x1b[2J  \x07b" in text
    assert "\x1b" not in text


@pytest.mark.parametrize(
    ("columns", "words"),
    [
        (["age"], "must map"),
        ({}, "must map"),
        ({1: (0, 1)}, "named by a string"),
        ({"a": (5, 5)}, "high end"),
        ({"a": (0, math.inf)}, "high end"),
        ({"a": (1e9, 1e9 + 0.01)}, "too close"),
        ({"a": ("F", "M")}, "list of categories"),
        ({"a": ["F", None]}, "Missing values are counted"),
        ({"a": ["01", 1]}, "the same value"),
    ],
)
def test_bad_columns_are_refused(columns, words):
    with pytest.raises(ValueError, match=words):
        checked_columns(columns)


@pytest.mark.parametrize("change", [{"format": 2}, {"columns": []}, {"people": {}}, {"notes": 1}])
def test_damaged_statistics_are_refused(change):
    with pytest.raises(ValueError, match="damaged or too new"):
        Statistics.of_json(facts_of().as_json() | change)


def test_a_noisy_share_near_0_never_looks_exact():
    runs = [facts_of({"x": ["a"] * 2000}, {"x": ["a", "b"]}, 0.1, seed) for seed in range(150)]
    assert min(own.high - own.low for run in runs for own in run["x"].values()) > 0.004
