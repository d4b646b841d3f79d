import math

import numpy as np
import pytest
from flwr.common.serde import message_to_proto

from fl_dpftrl.silos import answer
from fl_dpftrl.silos.protocol import MARK, Findings, read_rehearsal
from tests.silos.asking import OPENER, Adapted, Stored, message_with, rehearsal_of, request_of

VALUES = np.random.default_rng(0).normal(size=(20, 2))
ONE_NAN = np.where(np.arange(20)[:, None] == 3, np.nan, VALUES)


def reply_of(stored, **options):
    message = message_with(stored.arrays, request_of(**options).entries())
    return answer(message, ids=range(len(stored.values)), gradients=stored)


def test_a_message_without_the_mark_is_refused_before_any_record_is_read():
    stored, entries = Stored(VALUES), request_of().entries()
    del entries[MARK]
    with pytest.raises(ValueError, match="does not come from SiloDPFTRL"):
        answer(message_with(stored.arrays, entries), ids=range(20), gradients=stored)
    assert stored.calls == []


@pytest.mark.parametrize("rehearsal", [False, True])
@pytest.mark.parametrize("epsilon", [2.001, math.inf, math.nan])
def test_a_plan_above_the_silos_largest_epsilon_is_refused(epsilon, rehearsal):
    stored = Stored(VALUES)
    with pytest.raises(ValueError, match="accepts at most 2"):
        stored.sum(epsilon=epsilon, rehearsal=rehearsal, silo={"max_epsilon": 2})
    assert stored.calls == []
    assert stored.sum(epsilon=2.0, silo={"max_epsilon": 2}).any()


@pytest.mark.parametrize(
    "argument", [{"max_epsilon": "2"}, {"max_rows": 0}, {"max_rows": 1.5}, {"seed": "1"}]
)
def test_a_bad_argument_is_refused_by_name(argument):
    with pytest.raises(ValueError, match=next(iter(argument))):
        Stored(VALUES).sum(silo=argument)


def test_a_seed_in_the_message_is_ignored():
    def draw():
        stored = Stored(np.ones((200, 1)))
        entries = request_of(probability=0.5).entries() | {"seed": 1, f"{MARK}.seed": 1}
        answer(message_with(stored.arrays, entries), ids=range(200), gradients=stored)
        return stored.asked

    assert draw() != draw()


def test_a_reply_looks_the_same_whoever_was_drawn_and_whatever_failed():
    def outside(reply):
        record = {**reply.content[MARK], "header": None, "seeded": False}
        return list(reply.content), record, message_to_proto(reply).content.ByteSize()

    usual = outside(reply_of(Stored(VALUES)))
    assert usual[:2] == (
        ["arrays", MARK],
        {"version": 2, "kind": "sum", "header": None, "seeded": False},
    )
    assert outside(reply_of(Stored(VALUES), probability=1e-15)) == usual
    assert outside(reply_of(Stored(VALUES, raises=[3]))) == usual


def test_a_rehearsal_sends_no_sum_no_count_and_no_text_of_an_error():
    reply = reply_of(Stored(VALUES, raises=[3, 4]), rehearsal=True)
    assert list(reply.content) == [MARK]
    assert set(reply.content[MARK]) == {"version", "kind", "header", "findings"}
    found = read_rehearsal(reply.content, OPENER)
    assert found.errors == ()
    (warning,) = found.warnings
    assert "KeyError" in warning
    assert "Jane" not in warning
    assert not any(map(str.isdigit, warning))


def test_a_rehearsal_tries_rows_although_a_round_might_draw_none():
    def gradients(_, rows):
        return {"w": VALUES[rows], "b": np.zeros(len(rows))}

    arrays = {"w": np.zeros(2), "b": np.float32(0)}
    found = rehearsal_of(arrays, range(20), gradients, probability=1e-15)
    assert found == Findings(unchanged=("b",))


def fails_alone(_, rows):
    return {"w": VALUES[rows].squeeze()[:, :]}


@pytest.mark.parametrize(
    ("gradients", "finding"),
    [
        (lambda _, rows: 1 / 0, "every row tried, gradients raised ZeroDivisionError"),
        (lambda _, rows: {"v": VALUES[rows]}, "has the key 'w'"),
        (lambda _, rows: {"w": VALUES[rows].sum(0)}, "the shape (2,)"),
        (lambda _, rows: {"w": VALUES[rows] * np.nan}, "NaN"),
        (Stored(VALUES, raises=range(11)), "most rows tried, gradients raised KeyError"),
        (lambda _, rows: {"w": VALUES[rows] / len(rows)}, "depends on the other rows"),
        (lambda _, rows: {"w": ONE_NAN[rows] / len(rows)}, "depends on the other rows"),
        (lambda _, rows: {"w": VALUES[rows] - VALUES[rows].mean(0)}, "depends on the other rows"),
        (lambda _, rows: {"w": VALUES[np.sort(rows)]}, "depends on the other rows"),
        (lambda _, r: {"w": VALUES[r] + 1e-9 * VALUES[r].sum()}, "depends on the other rows"),
        (fails_alone, "IndexError for a single row"),
        (lambda _, rows: {"w": 0 * VALUES[rows]}, "is zero, or as good as zero"),
        (lambda _, rows: {"w": 1e-7 * VALUES[rows]}, "batch of one"),
    ],
)
def test_a_rehearsal_finds_a_broken_app(gradients, finding):
    (error,) = rehearsal_of({"w": np.zeros(2)}, range(20), gradients).errors
    assert finding in error


def test_a_rehearsal_takes_dropout_for_no_fault():
    rng = np.random.default_rng(0)
    found = rehearsal_of({"w": np.zeros(2)}, range(20), lambda _, r: {"w": rng.random((len(r), 2))})
    assert found == Findings()


def test_a_rehearsal_takes_rounding_by_place_and_shape_for_no_fault():
    def gradients(_, rows):
        return {
            "w": VALUES[rows] * (-1) ** (len(rows) + 1 + 2 * np.arange(len(rows)) // 3)[:, None]
        }

    assert rehearsal_of({"w": np.zeros(2)}, range(20), gradients) == Findings()


def test_a_rehearsal_finds_ids_that_are_none():
    stored = Stored(VALUES)
    (error,) = rehearsal_of(stored.arrays, [None] * len(VALUES), stored).errors
    assert "no row with a string or integer" in error


def test_a_rehearsal_fails_if_most_rows_have_no_id():
    stored = Stored(VALUES)
    (error,) = rehearsal_of(stored.arrays, [1, 2, *[""] * 18], stored).errors
    assert error.startswith("Most rows have no id")


@pytest.mark.parametrize(
    ("people", "rows", "fails"), [(1, 2, True), (4, 200, True), (4, 8, False), (10, 500, False)]
)
def test_a_rehearsal_fails_if_a_handful_of_ids_own_all_rows(people, rows, fails):
    stored = Stored(np.ones((rows, 2)))
    errors = rehearsal_of(stored.arrays, np.arange(rows) % people, stored).errors
    assert ["almost no ids" in error for error in errors] == [True] * fails


def test_small_gradients_under_a_small_norm_have_not_vanished():
    stored = Stored(1e-7 * VALUES)
    assert rehearsal_of(stored.arrays, range(20), stored, clipping_norm=1e-7) == Findings()


def test_a_rehearsal_warns_of_an_adapter_that_remembers_rows():
    seen = []

    def gradients(rows):
        seen.extend(rows)
        return VALUES[rows] * len(seen)

    (warning,) = rehearsal_of({"w": np.zeros(2)}, range(20), Adapted(20, gradients)).warnings
    assert "remembers earlier rows" in warning
