"""A user's own C."""

import numpy as np
import pytest
from scipy.linalg import toeplitz

from fl_dpftrl import make_plan
from tests.mechanisms.oracles import stream


def own(matrix, **options):
    options = {"rounds": len(matrix), "noise_multiplier": 1, "delta": 1e-5, **options}
    return make_plan(mechanism=matrix, **options)


def test_the_matrix_is_used_as_given_and_later_changes_do_not_reach_the_plan():
    matrix = 3 * np.tri(4, dtype=int)
    plan = own(matrix)
    matrix[:] = 0
    plan.noising_matrix()[:] = 0
    assert (plan.mechanism, plan.sensitivity) == ("matrix", pytest.approx(6))
    inverse = (np.eye(4) - np.eye(4, k=-1)) / 3
    np.testing.assert_allclose(plan.noising_matrix(), inverse, rtol=0, atol=1e-15)


def test_sensitivity_covers_vector_updates_that_beat_every_choice_of_signs():
    # Three unit vectors at 120° reach 3·2 + 6·0.9/2 = 8.7. Signs reach only 3·2 + 2·0.9 = 7.8.
    gram = 2.9 * np.eye(3) - 0.9
    plan = own(np.linalg.cholesky(gram).T[::-1, ::-1], min_separation=1)
    assert plan.sensitivity**2 >= 8.7
    assert not plan.statement()["sensitivity_is_exact"]
    assert "an upper bound" in str(plan)


def test_the_stream_takes_the_cheaper_of_storing_and_regenerating():
    banded = np.eye(9) + np.eye(9, k=-2) / 2
    assert (own(banded).factorization.stored, own(banded).factorization.lookback) == (2, 0)
    sums = own(np.tri(9)).factorization
    assert (sums.stored, sums.lookback) == (0, 1)


def test_equal_matrices_have_equal_arguments_whatever_their_layout():
    matrix = np.tri(5)
    assert own(matrix).arguments == own(np.asfortranarray(matrix, np.float32)).arguments
    assert own(matrix).arguments != own(2 * matrix).arguments


@pytest.mark.parametrize(
    ("matrix", "complaint"),
    [
        (np.ones((3, 3)), "lower-triangular"),
        (np.diag([1.0, 0.0, 1.0]), "invertible"),
        (np.diag([1.0, 1e-300, 1.0]), "condition number"),
        (np.eye(3) + 1e5 * np.eye(3, k=-1), "condition number"),
        (np.eye(3) * 1e-200, "scaled"),
        (np.eye(3) * 1e200, "scaled"),
        (np.diag([1.0, np.nan, 1.0]), "finite"),
        (np.diag([1.0, np.inf, 1.0]), "finite"),
        (np.eye(4), "shape"),
        (np.ones(3), "shape"),
        (np.eye(3, dtype=complex), "real"),
        (np.full((3, 3), "1"), "real"),
    ],
)
def test_an_unusable_matrix_is_refused(matrix, complaint):
    with pytest.raises(ValueError, match=f"mechanism.*{complaint}"):
        own(matrix, rounds=3)


def test_draws_get_the_matrix_that_was_accounted_for_even_if_it_is_ill_conditioned():
    i = np.arange(200)
    plan = own(np.tril(toeplitz((i + 1) * (i + 2) / 2 * 0.977**i)))
    units = np.eye(200)
    applied = stream(plan.factorization, lambda t, _: units[t].copy(), 200, np.float64)
    implied = np.linalg.norm(np.linalg.inv(applied), axis=0).max()
    assert implied == pytest.approx(plan.sensitivity, rel=1e-8)
