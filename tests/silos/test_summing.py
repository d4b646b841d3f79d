import logging
import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fl_dpftrl.silos.computing.forms import TERMS, Outer
from tests.silos.asking import Adapted, Stored, clipped_sum, sum_of


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def close(expected):
    return pytest.approx(expected, abs=1e-3 * np.abs(expected).max())


def test_a_person_is_the_mean_of_their_rows_clipped_once_over_all_arrays():
    values, ids = normal(900, 7), np.random.default_rng(1).integers(400, size=900)
    arrays = {"scalar": np.float32(0), "frozen": np.zeros(3), "w": np.zeros((2, 3), np.float16)}

    def gradients(_, rows):
        frozen = np.full((len(rows), 3), np.nan)
        return {
            "w": values[rows, :6].reshape(-1, 2, 3),
            "scalar": values[rows, 6],
            "frozen": frozen,
        }

    total = sum_of(arrays, ids, gradients, keys=["w", "scalar"], clipping_norm=1.5)
    assert total == close(clipped_sum(values, ids, 1.5))


@settings(max_examples=40)
@given(
    st.sampled_from([np.float16, np.float32, np.float64]),
    st.sampled_from([1e-100, 1e-3, 1.0, 3e4]),
    st.integers(0, 600),
    st.integers(1, 5),
)
def test_one_person_moves_the_sum_by_at_most_the_norm_rounding_included(dtype, norm, place, rows):
    # The others all point one way, so the sum is long and its rounding coarse.
    others = (6e4 + 100 * normal(600, 3)).astype(dtype)
    values = np.insert(others, [place] * rows, 6e4, axis=0)
    ids = np.insert(np.arange(600), [place] * rows, -1)
    moved = Stored(values).sum(ids, clipping_norm=norm) - Stored(others).sum(clipping_norm=norm)
    assert 0.999 < np.linalg.norm(moved / norm) <= 1


@pytest.mark.parametrize("odd", [np.nan, np.inf, 1e300])
def test_a_gradient_without_a_finite_norm_is_zero_and_the_others_stand(odd, caplog):
    values, ids = normal(600, 3), np.arange(600) // 2
    values[301, 1] = odd
    stored = Stored(values)
    others = ids != 150
    assert stored.sum(ids, clipping_norm=1.0) == close(clipped_sum(values[others], ids[others], 1))
    assert "1 of 300 people count as zero" in caplog.text


@pytest.mark.parametrize("each", [1, 3])
def test_a_person_whose_row_raises_is_zero_and_the_others_stand(each):
    values, ids = normal(900, 3), np.arange(900) // each
    stored = Stored(values, raises=[400, 899])
    others = ~np.isin(ids, ids[[400, 899]])
    total = stored.sum(ids, clipping_norm=1.0, silo={"seed": 0})
    assert total == close(clipped_sum(values[others], ids[others], 1))
    sound = Stored(values)
    sound.sum(ids, silo={"seed": 0})
    assert len(stored.calls) - len(sound.calls) < 35  # Or one record could make its silo late.


def test_a_retry_asks_for_drawn_rows_only():
    sound, failing = Stored(normal(600, 1)), Stored(normal(600, 1), raises=range(0, 600, 50))
    for stored in (sound, failing):
        stored.sum(probability=0.5, silo={"seed": 0})
    assert len(sound.asked) < 400
    assert failing.asked == sound.asked


@pytest.mark.parametrize(
    "spoil", [lambda x: {}, lambda x: None, lambda x: {"w": x[:1, :1]}, lambda x: {"w": [[{}, {}]]}]
)
def test_a_result_of_the_wrong_form_loses_only_its_own_person(spoil):
    def gradients(_, rows):
        ones = np.ones((len(rows), 2))
        return spoil(ones) if 3 in rows else {"w": ones}

    assert sum_of({"w": np.zeros(2)}, range(10), gradients).tolist() == [9, 9]


def test_a_function_that_fails_only_for_many_rows_loses_no_one(caplog):
    def gradients(_, rows):
        if len(rows) > 1:
            raise MemoryError
        return {"w": np.ones((1, 1))}

    assert sum_of({"w": np.zeros(1)}, np.arange(40) // 4, gradients).tolist() == [10]
    assert "correct, but slow" in caplog.text


def test_a_broken_app_sends_zeros_and_logs_an_error_with_the_traceback(caplog):
    assert not Stored(normal(5, 2), raises=range(5)).sum().any()
    ((_, level, text),) = caplog.record_tuples
    assert level == logging.ERROR
    assert "adds nothing" in text
    assert "KeyError: 'Jane Doe'" in text


@pytest.mark.parametrize("rows", [0, 5])
def test_an_empty_sample_gives_zeros_without_a_call(rows):
    stored = Stored(normal(rows, 2))
    assert stored.sum(probability=1e-15).tolist() == [0, 0]
    assert stored.calls == []


def test_chunks_shrink_with_the_model_even_within_one_person():
    sizes = []

    def gradients(_, rows):
        sizes.append(len(rows))
        return {"w": np.ones((len(rows), 3_000_000), np.float16)}

    total = sum_of({"w": np.zeros(3_000_000, np.float16)}, [1, 2, 3, 4, 4, 4], gradients)
    assert sorted(sizes) == [1, 1, 1, 1, 2]
    assert (total == 4).all()


def test_one_call_cannot_change_the_model_or_the_rows_of_the_next():
    def gradients(arrays, rows):
        if 0 in rows:
            rows[:] = 1
            arrays.pop("w")[:] = 100
        return {"w": np.ones((len(rows), 1)) + arrays["w"]}

    assert sum_of({"w": np.zeros(1)}, range(600), gradients).tolist() == [599]


def outer_sum(left, right, ids, norm):
    arrays = {"w": np.zeros((left.shape[2], right.shape[2]))}
    return sum_of(arrays, ids, lambda _, r: {"w": Outer(left[r], right[r])}, clipping_norm=norm)


@pytest.mark.parametrize(
    ("terms", "each"), [(1, 1), (1, 3), (4, 2), (TERMS // 256 + 1, 1), (30, 1)]
)
def test_outer_products_sum_as_the_gradients_that_they_stand_for(terms, each):
    left, right = normal(300, terms, 40), normal(300, terms, 50, seed=1)
    left[7, 0, 0] = np.nan
    ids = np.arange(300) // each
    others, built = ids != ids[7], np.einsum("ntd,ntp->ndp", left, right).reshape(300, -1)
    norm = 45 * (terms / each) ** 0.5
    assert outer_sum(left, right, ids, norm) == close(clipped_sum(built[others], ids[others], norm))


@pytest.mark.parametrize("seed", range(5))
def test_terms_that_cancel_cannot_hide_a_long_gradient(seed, caplog):
    # The Gram matrices lose this gradient in rounding: its terms are 10⁹ times as long.
    left, right = np.zeros((2, 2, 40)), np.zeros((2, 2, 50))
    left[0], right[0] = 1e9 * normal(40, seed=seed), normal(50, seed=seed) * [[1], [-1]]
    left[0, 0] += normal(40, seed=9)
    assert 0.999 < np.linalg.norm(outer_sum(left, right, [1, 2], 1.0)) <= 1
    assert not caplog.text


@pytest.mark.parametrize(
    ("dtype", "left", "right"),
    [(np.float16, 300, 300), (np.float32, 1e30, 1e30), (np.float64, 1e200, 1e-200)],
)
def test_whether_a_gradient_overflows_does_not_depend_on_its_company(dtype, left, right):
    left, right = np.full((2, 1, 40), left, dtype), np.full((2, 1, 50), right, dtype)
    alone = outer_sum(left[:1], right[:1], [1], 1.0)
    assert np.linalg.norm(alone) == pytest.approx(1, rel=1e-3)
    assert outer_sum(left, right, [1, 2], 1.0) == pytest.approx(2 * alone)


@pytest.mark.parametrize("generator", [random, np.random])
def test_a_function_draws_secretly_whatever_the_app_or_an_earlier_call_has_seeded(generator):
    def gradients(_, rows):
        values = [[generator.random()] for _ in rows]
        generator.seed(0)
        return {"w": np.array(values) * (rows >= 256)[:, None]}

    def total(**silo):
        generator.seed(1)
        return sum_of({"w": np.zeros(1)}, range(300), gradients, silo=silo)

    assert total() != total()
    assert total(seed=1) == total(seed=1)
    after = generator.random()
    generator.seed(1)
    assert after == generator.random()


@pytest.mark.parametrize("each", [1, 2])
def test_a_nan_that_an_adapters_kernel_passes_to_another_row_costs_only_its_owner(each):
    values, ids = normal(20, 3), np.arange(20) // each
    values[[4, 10]] = np.nan
    sound = ~np.isin(ids, ids[[4, 10]])
    gradients = Adapted(20, lambda rows: values[rows] + 0 * np.roll(values[rows], -1, axis=0))
    total = sum_of({"w": np.zeros(3)}, ids, gradients, clipping_norm=1.0)
    assert total == close(clipped_sum(values[sound], ids[sound], 1.0))
