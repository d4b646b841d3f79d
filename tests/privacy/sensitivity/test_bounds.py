"""Each shortcut against enumeration, on input that no optimiser would produce."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fl_dpftrl.mechanisms.toeplitz import lower_toeplitz
from fl_dpftrl.privacy.participation import Participation
from fl_dpftrl.privacy.sensitivity import Sensitivity
from fl_dpftrl.privacy.sensitivity import matrix as general
from fl_dpftrl.privacy.sensitivity.columns import column_sensitivity
from fl_dpftrl.privacy.sensitivity.toeplitz import toeplitz_sensitivity
from tests.mechanisms.oracles import largest_sum, rules


@st.composite
def cases(draw):
    rounds = draw(st.integers(1, 12))
    matrix = np.random.default_rng(draw(st.integers(0, 999))).normal(size=(rounds, rounds))
    return np.tril(abs(matrix) if draw(st.booleans()) else matrix), draw(rules(rounds))


def check(claimed, matrix, limits):
    gram = matrix.T @ matrix
    assert claimed.value**2 >= largest_sum(abs(gram), limits)
    if claimed.exact:
        attained = max(largest_sum(gram, limits), largest_sum(np.diag(np.diag(gram)), limits))
        assert claimed.squared == pytest.approx(attained, rel=1e-6)


@given(cases())
def test_the_toeplitz_bound_holds_for_any_coefficients(case):
    matrix, limits = case
    check(toeplitz_sensitivity(matrix[:, 0], limits), lower_toeplitz(matrix[:, 0]), limits)


@given(cases())
def test_the_toeplitz_bound_is_exact_when_the_tail_does_not_rise(case):
    matrix, limits = case
    column = abs(matrix[:, 0])
    column[limits.min_separation :] = -np.sort(-column[limits.min_separation :])
    claimed = toeplitz_sensitivity(column, limits)
    assert claimed.exact
    check(claimed, lower_toeplitz(column), limits)


def test_a_bump_in_the_tail_is_not_taken_for_evenly_spaced_rounds():
    # Rounds 0 and 3 share a row, and give 5. Rounds 0 and 2 give only 3.
    claimed = toeplitz_sensitivity(np.array([1.0, 0, 0, 1]), Participation(2, 2))
    assert claimed.squared >= 5
    assert not claimed.exact


@given(cases())
def test_the_search_over_column_norms_is_exact(case):
    matrix, limits = case
    norms = np.diag(matrix) ** 2
    claimed = column_sensitivity(norms, limits)
    assert claimed.squared == pytest.approx(largest_sum(np.diag(norms), limits))


@pytest.mark.parametrize("limits", [(), ("_MAX_SETS",), ("_MAX_SETS", "_MAX_SEARCH_WORK")])
@given(case=cases())
def test_each_bound_for_a_general_matrix_holds(limits, case):
    with pytest.MonkeyPatch.context() as patch:
        for limit in limits:
            patch.setattr(general, limit, 0)
        check(general.matrix_sensitivity(*case), *case)


@given(cases())
def test_a_small_non_negative_matrix_is_exact(case):
    matrix, limits = case
    assert general.matrix_sensitivity(abs(matrix), limits).exact


@pytest.mark.parametrize("work", [1, 10**9])
def test_the_profile_never_falls_and_covers_every_round_even_if_it_skips_some(work, monkeypatch):
    monkeypatch.setattr(general, "_MAX_PROFILE_WORK", work)
    matrix, limits = (
        abs(np.tril(np.random.default_rng(0).normal(size=(26, 26)))),
        Participation(5, 3),
    )
    profile = general.sensitivity_profile(matrix, limits)
    assert profile == sorted(profile)
    assert profile[0] < profile[-1] == general.matrix_sensitivity(matrix, limits).squared
    for t, bound in enumerate(profile, start=1):
        assert bound >= largest_sum(matrix[:t, :t].T @ matrix[:t, :t], limits)


def test_the_value_is_rounded_toward_more_noise():
    assert 2 < Sensitivity(4.0).value < 2 + 1e-9
