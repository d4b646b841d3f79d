"""One suite for every mechanism in the table, with the dense matrix as the oracle."""

from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.linalg import matmul_toeplitz

from fl_dpftrl import Plan, make_plan
from fl_dpftrl.mechanisms import MECHANISMS
from fl_dpftrl.mechanisms.banded_inverse import BandedInverse
from fl_dpftrl.mechanisms.design import banded
from fl_dpftrl.mechanisms.matrix import Matrix
from fl_dpftrl.plans import plan_file
from fl_dpftrl.privacy.accounting import epsilon_for
from tests.mechanisms.oracles import largest_sum, revealed_gram, stream

# (rounds, min_separation, max_participations, participation)
SETTINGS = [
    (1, 1, 1, "separated"),
    (9, 1, 9, "separated"),
    (9, 1, 3, "separated"),
    (7, 20, 1, "separated"),
    (14, 4, 4, "separated"),
    (16, 3, 2, "separated"),
    (14, 4, 4, "cyclic"),
    (17, 3, 3, "cyclic"),
]
NAMES = [*plan_file.FORMS, "banded, scaled"]
TREES = ("tree", "tree-plain")


def build(name, rounds, b, k, participation, **options):
    if name == "dense" and k > 1:
        participation = "cyclic"
    mechanism = name.removesuffix(", scaled")
    if name == "matrix":
        signed = np.random.default_rng(rounds).normal(size=(rounds, rounds))
        mechanism = np.tril(signed, -1) / 2 + np.diag(np.where(np.diag(signed) < 0, -1.5, 1.0))
    with pytest.MonkeyPatch.context() as patch:
        if name == "banded, scaled":
            patch.setattr(banded, "MAX_ROUNDS_FOR_ALL_ENTRIES", 0)
        return make_plan(
            rounds=rounds,
            min_separation=b,
            max_participations=k,
            participation=participation,
            mechanism=mechanism,
            epsilon=3.0,
            delta=1e-5,
            **options,
        )


@pytest.fixture(params=[(name, *s) for name in NAMES for s in SETTINGS], ids=str)
def plan(request, built=cache(build)):  # noqa: B008
    return built(*request.param)


def check_sensitivity(plan):
    mechanism, noising = plan.factorization, plan.noising_matrix()
    for t in range(1, plan.rounds + 1):
        gram, claimed = revealed_gram(noising, t), mechanism.sensitivity(plan.rule.limits, t)
        square = noising.shape[1] == plan.rounds and plan.mechanism not in TREES
        # Equal updates, and orthogonal ones, are two things that a node can really do.
        assert claimed.value**2 >= largest_sum(gram, plan.rule.limits)
        assert claimed.value**2 >= largest_sum(np.diag(np.diag(gram)), plan.rule.limits)
        if square and claimed.exact:
            assert claimed.squared == pytest.approx(
                largest_sum(abs(gram), plan.rule.limits), rel=1e-6
            )
        elif square and t == plan.rounds:
            assert claimed.value**2 >= largest_sum(abs(gram), plan.rule.limits)


def check_stream(plan, dtype=np.float64, tolerance=1e-10):
    """Feeding unit vectors as the draws must spell out M, whose columns are in their order."""
    mechanism, noising = plan.factorization, plan.noising_matrix()
    period = getattr(mechanism, "period", 1)
    counts = [((t % period + 1) & -(t % period + 1)).bit_length() for t in range(plan.rounds)]
    first, units = np.cumsum([0, *counts]), np.eye(noising.shape[1], dtype=dtype)
    buffers = np.zeros((mechanism.stored, len(units)), dtype)
    weighs_draws = isinstance(mechanism, Matrix | BandedInverse) and not mechanism.stored
    for t in range(plan.rounds):

        def draw(earlier, index, t=t):
            assert max(0, t - mechanism.lookback) <= earlier <= t
            assert index < counts[earlier]
            return units[first[earlier] + index].copy()

        row = mechanism.step(t, draw, buffers)
        assert row.dtype == (np.float64 if weighs_draws else dtype)
        assert not np.shares_memory(row, buffers)
        np.testing.assert_allclose(row, noising[t], atol=tolerance * abs(noising[t]).max())


def test_sensitivity_is_never_below_enumeration_and_equals_it_where_called_exact(plan):
    check_sensitivity(plan)


def test_the_stream_is_the_dense_matrix(plan):
    check_stream(plan)


def test_fresh_noise_is_what_a_rounds_last_draw_weighs_at_least(plan):
    weights = [abs(row[np.flatnonzero(row)[-1]]) for row in plan.noising_matrix()]
    assert plan.factorization.fresh_noise == pytest.approx(min(weights))


def test_errors_are_those_of_the_dense_matrix(plan):
    errors = plan.noise_multiplier * np.linalg.norm(plan.noising_matrix().cumsum(axis=0), axis=1)
    np.testing.assert_allclose(
        plan.noise_multiplier * plan.factorization.row_errors() ** 0.5, errors
    )
    assert plan.rmse == pytest.approx(np.sqrt(np.mean(errors**2)))
    assert plan.max_error == pytest.approx(errors.max())


def test_epsilon_so_far_rises_from_zero_to_the_plans_and_covers_what_was_revealed(plan):
    spent = [plan.epsilon_after(t) for t in range(plan.rounds + 1)]
    assert spent == sorted(spent)
    assert (spent[0], spent[-1], plan.epsilon) == (0, 3, 3)
    for t in range(1, plan.rounds + 1):
        revealed = largest_sum(revealed_gram(plan.noising_matrix(), t), plan.rule.limits) ** 0.5
        assert spent[t] >= epsilon_for(revealed / plan.noise_multiplier, plan.delta)


def test_a_saved_plan_has_the_same_matrix_and_statement(plan):
    loaded = plan_file.loads(plan_file.dumps(plan), "plan.json", Plan)
    np.testing.assert_array_equal(loaded.noising_matrix(), plan.noising_matrix())
    assert (loaded, loaded.statement(), loaded.arguments) == (
        plan,
        plan.statement(),
        plan.arguments,
    )


@pytest.mark.parametrize("name", ["blt", "banded", "banded, scaled", "banded-inverse", "dense"])
@pytest.mark.parametrize("setting", SETTINGS, ids=str)
def test_a_learned_matrix_is_lower_triangular_with_largest_column_norm_one(name, setting):
    noising = build(name, *setting).noising_matrix()
    assert not np.triu(noising, 1).any()
    assert np.linalg.norm(np.linalg.inv(noising), axis=0).max() == pytest.approx(1)


@pytest.mark.parametrize("name", NAMES)
@settings(max_examples=15)
@given(data=st.data())
def test_any_small_request_gives_a_true_sensitivity_and_stream(name, data):
    rounds = data.draw(st.integers(1, 12))
    b, k = data.draw(st.integers(1, rounds + 2)), data.draw(st.integers(1, rounds))
    counts = st.integers(1, rounds)
    objectives = [{}, {"objective": "max"}, {"objective": "windowed", "window": data.draw(counts)}]
    options = data.draw(st.sampled_from(objectives))
    options["momentum"] = data.draw(st.sampled_from([0, 0.9]))
    options["learning_rates"] = data.draw(st.sampled_from([None, np.linspace(1, 0, rounds)]))
    option = MECHANISMS.get(name)
    if option:
        options[option] = data.draw(st.integers(1, b if name == "banded" else rounds + 2))
    plan = build(name, rounds, b, k, data.draw(st.sampled_from(["separated", "cyclic"])), **options)
    check_sensitivity(plan)
    check_stream(plan, tolerance=1e-8)


@pytest.mark.parametrize("name", [name for name in MECHANISMS if name != "dense"])
@pytest.mark.parametrize(("b", "k"), [(10_000, 1), (500, 10)])
def test_a_float32_stream_stays_true_over_ten_thousand_rounds(name, b, k):
    options = {"bands": 40} if MECHANISMS[name] == "bands" else {}
    plan = build(name, 10_000, b, k, "separated", **options)
    draws = np.random.default_rng(0).normal(size=(10_000, 14, 4)).astype(np.float32)
    single = stream(plan.factorization, lambda t, i: draws[t, i].copy(), 4, np.float32)
    if name in TREES:
        exact = stream(plan.factorization, lambda t, i: draws[t, i].astype(float), 4, np.float64)
    else:
        column = plan.factorization.noise_column
        exact = matmul_toeplitz((column, np.zeros(10_000)), draws[:, 0].astype(float))
    # The running sums are where an error in a decay near 1 would pile up.
    drift = np.cumsum(single - exact, axis=0)
    assert abs(drift).max() < 1e-4 * plan.rmse / plan.noise_multiplier
