"""A row's place and the shape of its call never depend on other people."""

import random
import tracemalloc
from collections import defaultdict

import numpy as np
import pytest
from scipy import stats

from fl_dpftrl.silos.choosing import People
from fl_dpftrl.silos.computing import slots
from fl_dpftrl.silos.computing.forms import Outer
from tests.silos import company
from tests.silos.asking import Stored, sum_of

VALUES = np.random.default_rng(0).normal(size=(company.ROWS, 5))


def assert_apart(arrays, gradients, **options):
    company.assert_apart(lambda ids, **asked: sum_of(arrays, ids, gradients, **asked), **options)


def by_place(rows):
    """The worst kernel that there could be: each place and shape gives another gradient."""
    return np.sin(VALUES[rows] * 100 + np.arange(len(rows))[:, None] + 1000 * len(rows))


def test_a_hinge_that_rounding_decides_is_decided_alike_in_any_company():
    x, kernel = company.hinge()

    def gradients(arrays, rows):
        return {"w": x[rows, :, None] * (x[rows] @ arrays["w"] < 1)[:, None, :]}

    assert_apart({"w": kernel}, gradients)


def test_so_is_a_relu():
    x, first, second = company.relu_edges()

    def gradients(arrays, rows):
        errors = (x[rows] @ arrays["w"] > 0) * second.sum(1)
        return {"w": x[rows, :, None] * errors[:, None, :]}

    assert_apart({"w": first}, gradients)


def raising(rows):
    if (rows % 13 == 0).any():
        raise KeyError
    return by_place(rows)


def raising_unless_alone(rows):
    return raising(rows) if len(rows) > 1 else by_place(rows)


def passing_nan_on(rows):
    """To the next row, which shows it or swallows it, as a ReLU may."""
    values = np.where((rows % 13 == 0)[:, None], np.nan, by_place(rows))
    return np.where(
        np.isnan(np.roll(values, 1, 0)), np.where(rows % 2, np.nan, 0)[:, None] * values, values
    )


def drawing(rows):
    """Only some rows draw, each a number of values of its own, and some draws raise."""
    values = by_place(rows)
    for line, row in zip(values, rows, strict=True):
        for _ in range(row % 3):
            line *= np.random.normal() / (random.random() < 0.9 or None)  # noqa: NPY002
    return values


FUNCTIONS = [by_place, raising, raising_unless_alone, passing_nan_on, drawing]


@pytest.mark.parametrize("ids", [range(company.ROWS), company.MIXED], ids=["one row", "mixed"])
@pytest.mark.parametrize("function", FUNCTIONS)
def test_no_place_shape_retry_or_draw_depends_on_company(function, ids):
    assert_apart({"w": np.zeros(5)}, lambda _, rows: {"w": function(rows)}, ids=ids)


@pytest.mark.parametrize("spoil", ["cancel", "overflow"])
def test_whether_a_gradient_is_built_does_not_depend_on_company(spoil):
    rng, terms = np.random.default_rng(0), 2 if spoil == "cancel" else 30
    left, right = rng.normal(size=(2, company.ROWS, terms, 40)).astype("f4")
    if spoil == "cancel":
        left[::7, 1], right[::7, 1] = -left[::7, 0], 1.0001 * right[::7, 0]
    else:
        left[::7], right[::7] = 1e30 * left[::7], 1e30 * right[::7]

    def gradients(_, rows):
        return {"w": Outer(left[rows] * by_place(rows)[:, :1, None].astype("f4"), right[rows])}

    assert_apart({"w": np.zeros((40, 40))}, gradients)


@pytest.mark.parametrize("function", [by_place, drawing])
def test_removing_a_persons_rows_moves_a_sampled_sum_by_their_share_alone(function):
    def total(kept):
        def gradients(_, rows):
            return {"w": function(kept[rows])}

        asked = {"probability": 0.7, "clipping_norm": 1.0, "silo": {"seed": 0, "max_rows": 2}}
        return sum_of({"w": np.zeros(5)}, company.MIXED[kept], gradients, **asked)

    everyone = total(np.arange(len(company.MIXED)))
    for person in company.MIXED[:4]:
        own, others = (np.flatnonzero((person == company.MIXED) == side) for side in (True, False))
        assert np.linalg.norm(everyone - total(others) - total(own)) < 1e-10


def test_a_slot_is_uniform_and_fresh_whatever_the_company_and_the_app_has_seeded():
    def slot_of_the_last():
        def gradients(_, rows):
            return {"w": np.eye(8)[: len(rows)] * (rows == 19)[:, None]}

        np.random.seed(0)  # noqa: NPY002
        return sum_of({"w": np.zeros(8)}, range(20), gradients, expected_units=8)

    assert stats.chisquare(sum(slot_of_the_last() for _ in range(200))).pvalue > 1e-6


def test_spare_slots_repeat_someone_who_is_in_that_call_anyway():
    people = People(
        np.arange(60).reshape(30, 2), np.random.default_rng(0).integers(99, size=(30, 2))
    )
    calls = slots.together(people, 16, lambda call: (call, np.ones(8, bool)), pytest.fail)
    for some, places, call in calls:
        assert set(call.rows) == set(some.rows.ravel())
        assert (call.rows.reshape(8, 2)[places] == some.rows).all()
        assert (call.rows[call.originals] == call.rows).all()
        assert set(call.originals // 2) == set(places)


@pytest.mark.parametrize(("drawn", "most_rows_each"), [(20, 5), (2000, 1.6)])
def test_slots_are_packed_over_the_whole_draw_and_a_small_one_gets_a_narrow_call(
    drawn, most_rows_each
):
    stored = Stored(np.ones((drawn, 1)))
    stored.sum(expected_units=drawn, silo={"seed": 0})
    assert len(stored.calls) < drawn / 3
    assert sum(map(len, stored.calls)) < most_rows_each * drawn


def test_the_width_follows_the_request_and_not_the_table():
    def widths(rows, expected):
        stored = Stored(np.ones((rows, 1)))
        stored.sum(expected_units=expected)
        return set(map(len, stored.calls))

    assert widths(1, 500) == widths(900, 500) != widths(900, 4) == {4}


def test_memory_does_not_grow_with_the_draw():
    def peak(people):
        tracemalloc.start()
        sum_of({"w": np.zeros(5000)}, range(people), lambda _, r: {"w": np.ones((len(r), 5000))})
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size

    assert peak(3000) < 1.25 * peak(300)


def test_slots_serve_any_function_of_rows():
    """Here it gives values, and disagrees by row as a model that branches does."""

    def predict(call):
        if len(set(call.rows % 3 == 0)) > 1:
            raise slots.RowsDisagreeError(call.rows % 3 == 0)
        return by_place(call.rows)[:, 0]

    def shared(call):
        values = predict(call).reshape(-1, 2)
        return values, np.isfinite(values).all(1)

    def predictions(people):
        found, errors = defaultdict(list), []
        for some, places, values in slots.together(people, 16, shared, errors.append):
            if values is None:
                alone = slots.apart(some, 16, predict, errors.append)
                pairs = [x for call, own in alone for x in zip(call.rows, own, strict=True)]
            else:
                pairs = zip(some.rows.ravel(), values[places].ravel(), strict=True)
            for row, value in pairs:
                found[row].append(value)
        return found

    people = People(np.arange(96).reshape(2, 48).T[:, ::-1], np.arange(96).reshape(48, 2) ** 2 // 7)
    people.rows[:10, 0] = people.rows[:10, 0][::-1]
    everyone = predictions(people)
    assert [len(everyone[row]) for row in range(96)] == [1] * 96
    assert everyone == predictions(people[::2]) | predictions(people[1::2])
