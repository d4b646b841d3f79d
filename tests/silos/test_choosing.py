import enum
import random

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from tests.silos.asking import Stored, drawn, rehearsal_of

IDS = list(range(1000, 1400))


def people(ids, **options):
    return {int(ids[row]) for row in drawn(ids, **options)}


def test_the_same_message_gets_fresh_coins_whatever_the_app_has_seeded():
    def draw():
        np.random.seed(0)  # noqa: NPY002
        random.seed(0)
        return drawn(IDS, probability=0.5)

    assert draw() != draw()


def test_a_seed_repeats_a_round_and_no_other():
    def draw(seed, server_round):
        return drawn(IDS, probability=0.5, server_round=server_round, silo={"seed": seed})

    assert draw(1, 1) == draw(1, 1)
    assert draw(1, 2) != draw(1, 1) != draw(2, 1)


def test_each_person_has_one_coin_however_many_rows_and_the_draw_is_never_filled_or_capped():
    ids = np.repeat(np.arange(20), np.arange(1, 21))
    draws = [people(ids, probability=0.3, most_units=2, silo={"seed": s}) for s in range(500)]
    for person in (0, 19):
        assert stats.binomtest(sum(person in d for d in draws), 500, 0.3).pvalue > 1e-3
    assert np.var([len(d) for d in draws]) == pytest.approx(20 * 0.3 * 0.7, rel=0.2)


def test_the_groups_take_turns_and_hold_everyone_once():
    rounds = [people(IDS, groups=4, server_round=t) for t in range(1, 9)]
    assert sorted(person for group in rounds[:4] for person in group) == IDS
    assert rounds[:4] == rounds[4:]
    assert min(map(len, rounds)) > 70
    assert people(IDS, groups=4, probability=0.5) < rounds[0]


def test_a_group_survives_reordering_and_newcomers():
    changed = np.random.default_rng(0).permutation([*IDS, *IDS[:50], *range(300)])
    assert people(changed, groups=4) & set(IDS) == people(IDS, groups=4)


@pytest.mark.parametrize(
    "spelled",
    [
        np.array(IDS, np.uint16),
        [np.int64(x) for x in IDS],
        [str(x) for x in IDS],
        np.array(IDS).astype(str),
        np.array(IDS).astype("S"),
        pd.Series(IDS, index=IDS[::-1]),
        pd.Series(IDS, dtype="category"),
        pd.Series([*IDS, None]),
        pd.Series([*IDS, None], dtype="Int64"),
    ],
)
def test_the_spelling_of_an_id_does_not_change_its_group(spelled):
    assert drawn(spelled, groups=4) == drawn(IDS, groups=4)


def test_every_spelling_of_an_id_is_one_person():
    ids = [17, np.int64(17), "17", b"17", 17.0, np.str_("17"), enum.IntEnum("Id", {"A": 17}).A]
    assert Stored(np.full((7, 1), 5.0)).sum(ids, clipping_norm=1.0) == pytest.approx([1], rel=1e-3)


@pytest.mark.parametrize("odd", [None, np.nan, 1.5, True, pd.NA, (1,), [1], "huge"])
def test_a_row_without_an_id_is_left_out_and_the_others_stand(odd, caplog):
    assert drawn([1, 10**5000 if odd is not pd.NA and odd == "huge" else odd, 2]) == [0, 2]
    assert "1 of 3 rows have no string or integer" in caplog.text


@pytest.mark.parametrize("first", [1000, 2**53 - 200, -(2**53) - 200, 2**62])
def test_a_blank_id_that_makes_the_column_floats_changes_no_one_else(first):
    ids = list(range(first, first + 400))
    assert drawn(pd.Series([*ids, None]), groups=2) == drawn(pd.Series(ids), groups=2)


def test_long_numbers_are_ids_only_as_strings_and_the_log_says_so(caplog):
    assert drawn([2**53 - 1, 2**53, str(2**53 + 1)]) == [0, 2]
    assert "dtype=str" in caplog.text


def test_any_text_or_bytes_is_an_id():
    assert drawn(["", "\ud800", b"\xff\xfe", "é" * 10**6, "a", "a\0"]) == list(range(6))


@pytest.mark.parametrize("ids", ["patient", {1, 2}, np.zeros((2, 1), int), iter([1, 2]), 2])
def test_ids_that_are_no_list_are_refused(ids):
    with pytest.raises(ValueError, match="one id for each row"):
        Stored(np.ones((2, 1))).sum(ids)


@pytest.mark.parametrize("ids", [range(9), range(5, 23, 2), pd.DataFrame({"age": [1] * 9}).index])
def test_positions_are_refused_as_ids_if_the_plan_has_groups(ids):
    stored = Stored(np.ones((9, 1)))
    with pytest.raises(ValueError, match=r"positions.* number the rows once"):
        stored.sum(ids, groups=2)
    with pytest.raises(ValueError, match=r"positions.* number the rows once"):
        rehearsal_of(stored.arrays, ids, stored, groups=2)
    assert stored.calls == []
    assert stored.sum(ids, groups=1).tolist() == [9]


def test_rows_that_were_numbered_once_keep_their_groups_when_one_is_removed():
    table = pd.DataFrame({"age": [1] * 400})
    table["id"] = range(len(table))
    before, after = (people(x["id"].to_numpy(), groups=20) for x in (table, table.drop(0)))
    assert before - {0} == after
    assert set(drawn(table["id"], groups=20)) == before


def test_under_a_seed_a_coin_stays_with_its_person_whoever_comes_or_goes():
    seeded = {"probability": 0.5, "groups": 2, "silo": {"seed": 0}}
    changed = [None, 7, *IDS[:0:-1]]
    assert people(changed, **seeded) - {7} == people(IDS, **seeded) - {IDS[0]}


def test_a_round_uses_64_of_a_persons_100_000_rows():
    rows = drawn(["b", *["a"] * 100_000, "c", "c"])
    assert len(set(rows)) == len(rows) == 1 + 64 + 2
    assert {0, 100_001, 100_002} < set(rows)


def test_a_persons_rows_are_picked_evenly_whoever_else_is_there():
    ids = [1, 2, 1, 2, 2, 1, 1, 2, 2, 2, 3]
    picks = [drawn(ids, silo={"max_rows": 2, "seed": seed}) for seed in range(400)]
    assert all(sorted(ids[row] for row in rows) == [1, 1, 2, 2, 3] for rows in picks)
    counts = np.bincount(np.concatenate(picks))
    for person in (1, 2):
        assert stats.chisquare(counts[np.equal(ids, person)]).pvalue > 1e-3
