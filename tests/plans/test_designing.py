"""What `make_plan` chooses for sampled and record plans, and what it refuses."""

import json

import pytest

from fl_dpftrl import make_plan

SIZES = {"rounds": 24, "population": 1000, "cohort": 50, "epsilon": 2, "delta": 1e-5}
SAMPLED = {"participation": "sampled"}

# The least rmse of a banded Toeplitz matrix with unit columns, over every number of bands, at
# ε = 1, 2 and 8. Computed apart from this package, with dp-accounting's PLD.
LEAST_ERRORS = {
    (100, 5, 1e-5): (15.181, 9.069, 3.443),
    (300, 10, 1e-5): (28.601, 16.421, 6.093),
    (1000, 10, 1e-6): (32.896, 18.88, 7.137),
    (2052, 6, 1e-6): (21.541, 13.032, 5.495),
}


def plan(**changes):
    return make_plan(**{**SIZES, **changes})


@pytest.mark.parametrize(
    ("rounds", "epochs", "delta", "epsilon", "least"),
    [
        pytest.param(*setting, epsilon, least, marks=[pytest.mark.slow] * (setting[0] > 100))
        for setting, errors in LEAST_ERRORS.items()
        for epsilon, least in zip((1, 2, 8), errors, strict=True)
    ],
)
def test_auto_finds_the_best_bands(rounds, epochs, delta, epsilon, least):
    sizes = {"rounds": rounds, "population": 100 * rounds, "cohort": 100 * epochs}
    made = plan(**sizes, epsilon=epsilon, delta=delta, participation="sampled", max_buffers=None)
    assert 0.97 * least <= made.rmse <= 1.001 * least


@pytest.mark.parametrize(("cap", "name"), [(0, "independent"), (2, "banded")])
def test_auto_keeps_the_bands_within_max_buffers(cap, name):
    made = plan(participation="sampled", epsilon=20, max_buffers=cap)
    assert (made.mechanism, made.min_separation) == (name, cap + 1)
    assert made.factorization.stored + made.factorization.lookback == cap


@pytest.mark.parametrize(("epsilon", "rule"), [(0.5, "sampled"), (30, "cyclic")])
def test_a_record_plan_takes_the_rule_of_least_error(epsilon, rule):
    options = {"unit": "record", "epsilon": epsilon, "cohort": 125}
    named = {name: plan(**options, participation=name).rmse for name in ("sampled", "cyclic")}
    made = plan(**options)
    assert (made.participation, made.rmse) == (rule, min(named.values()))
    assert (made.unit, made.population, made.cohort) == ("record", 1000, 125)


@pytest.mark.parametrize(
    "options", [{"mechanism": "blt"}, {"delta": 1e-20}, {"max_participations": 2}, {"cohort": 1000}]
)
def test_a_record_plan_does_not_sample_where_that_cannot_serve_or_gains_nothing(options):
    assert plan(unit="record", **options).participation == "cyclic"


def test_a_record_statement_says_who_is_protected_and_from_whom():
    made = plan(unit="record", participation="cyclic", mechanism="independent")
    text = " ".join(str(made).split())
    for part in ("one person", "sees each silo's sum", "several silos", "and never ε", "20 groups"):
        assert part in text
    assert any("A silo as a whole" in gap for gap in made.statement()["not_covered"])
    assert "node" not in text
    assert json.loads(json.dumps(made.statement()))["mu"] == pytest.approx(0.50155, rel=1e-4)


def test_arguments_hold_what_was_asked_and_not_what_was_chosen():
    options = {"unit": "record", "mechanism": "independent"}
    arguments = plan(**options).arguments
    assert arguments["participation"] is arguments["min_separation"] is None
    assert arguments != plan(**options, population=1001).arguments


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"unit": "patient"}, "unit must be one of node, record"),
        ({"unit": "record", "population": None}, "needs population and cohort"),
        ({"unit": "record", "max_participations": 1}, "max_participations=1 cannot be enforced"),
        ({"unit": "record", "cohort": 1001}, "more than population"),
        (SAMPLED | {"cohort": None}, "needs population and cohort"),
        (SAMPLED | {"min_separation": 2}, "takes no min_separation"),
        (SAMPLED | {"max_participations": 24}, "takes no max_participations"),
        (SAMPLED | {"mechanism": "blt"}, "auto, independent or banded"),
        (SAMPLED | {"mechanism": "banded", "bands": 21}, "cohort=50 allows 20"),
        (SAMPLED | {"bands": 18}, "max_buffers=16 allows 17"),
        (SAMPLED | {"mechanism": "independent", "bands": 2}, "bands needs mechanism"),
        (SAMPLED | {"restart_every": 2}, "restart_every needs"),
        (SAMPLED | {"mechanism": "banded", "epsilon": None, "noise_multiplier": 1}, "needs bands"),
        (SAMPLED | {"delta": 1e-13}, "delta=1e-13 is too small"),
        (SAMPLED | {"rounds": 100_001}, "limited to 100,000 rounds"),
    ],
)
def test_what_the_rule_cannot_keep_is_refused(changes, complaint):
    with pytest.raises(ValueError, match=complaint):
        plan(**changes)
