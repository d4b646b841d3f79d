import enum
import io
import random
import uuid
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from scipy import stats

from fl_dpftrl.silos import answer
from fl_dpftrl.silos.choosing import Table, check_ids, draw
from tests.consortium.members import Members, plan_of
from tests.silos.asking import Stored, drawn, rehearsal_of, request_of
from tests.strategies.federation import train

IDS = list(range(1000, 1400))
HASHES = np.random.default_rng(0).integers(-(2**63), 2**63, 400).tolist()
HOLDOUT = {"holdout": 0.3, "holdout_key": bytes(32)}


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
        [Decimal(x) for x in IDS],
        [f" {x:08}.0 " for x in IDS],
        pa.chunked_array([IDS[:9], [*IDS[9:], None]]),
        pa.array(map(str, IDS)).dictionary_encode(),
        list(pa.array(IDS)),
    ],
)
def test_the_spelling_of_an_id_changes_neither_its_group_nor_whether_it_is_held_out(spelled):
    assert drawn(spelled, groups=4) == drawn(IDS, groups=4)
    assert drawn(spelled, **HOLDOUT) == drawn(IDS, **HOLDOUT)
    scores = request_of((), kind="scores", **HOLDOUT)
    held, _ = draw(Table.of(spelled, scores), scores, bytes(32))
    assert sorted([*held, *drawn(IDS, **HOLDOUT)]) == list(range(400))


def test_every_spelling_of_an_id_is_one_person():
    ids = [17, np.int64(17), "17 ", b"17", 17.0, np.str_("17.0"), enum.IntEnum("Id", {"A": 17}).A]
    assert Stored(np.full((7, 1), 5.0)).sum(ids, clipping_norm=1.0) == pytest.approx([1], rel=1e-3)


@pytest.mark.parametrize("odd", [None, "", np.nan, 1.5, 1e300, True, pd.NA, (1,), [1], "huge"])
def test_a_row_without_an_id_is_left_out_and_the_others_stand(odd, caplog):
    assert drawn([1, 10**5000 if odd is not pd.NA and odd == "huge" else odd, 2]) == [0, 2]
    assert "1 of 3 rows have no id" in caplog.text


@pytest.mark.parametrize("odd", ["", "x9", "1.5", "1e300", str(2**63), str(2**70)])
@pytest.mark.parametrize("form", ["{}", "{:08}", " {}", "{}.0", "+{}", "9007199254{}0"])
def test_a_record_that_changes_the_type_of_the_column_changes_no_one_else(form, odd):
    def drawn_among(cells):
        ids = pd.read_csv(io.StringIO("id,x\n" + "".join(f"{x},1\n" for x in cells)))["id"]
        return {row for row in drawn(ids, groups=2, **HOLDOUT) if row < 400}

    cells = [form.format(x) for x in IDS]
    assert drawn_among([*cells, odd]) == drawn_among(cells) != set()


@pytest.mark.parametrize("numbers", [HASHES, list(range(2**62, 2**62 + 400))])
def test_long_numbers_are_ids_in_every_type_that_keeps_their_digits(numbers):
    expected = drawn(list(map(str, numbers)), groups=2)
    assert len(drawn(np.array(numbers))) == 400
    for ids in (
        np.array(numbers),
        [*numbers, None],
        pd.Series([*numbers, None], dtype="Int64"),
        pd.Series([*numbers, None], dtype="int64[pyarrow]"),
        pa.array([*numbers, None]),
    ):
        assert drawn(ids, groups=2) == expected


@pytest.mark.parametrize(
    "ids",
    [
        pd.Series([*HASHES, None]),
        pd.Series([*range(2**62, 2**62 + 400), None]),
        pd.Series([*HASHES, None]).astype(str),
        list(np.array(IDS, np.float32)),
        ["1.23457E+15"] * 400,
    ],
)
def test_rounded_ids_are_refused_to_a_trusted_server_and_only_logged_in_a_consortium(ids, caplog):
    with pytest.raises(ValueError, match=r"Most ids are floats .* dtype=str"):
        drawn(ids)
    caplog.clear()
    check_ids(ids, of_a_consortium := request_of(reply_key=b""))
    assert [record.levelname for record in caplog.records] == ["ERROR"]
    assert "rows are left out" in caplog.text
    # A few hashes happen to be small. Nobody else is taken, so nobody is merged.
    table = Table.of(ids, of_a_consortium)
    assert len(table.people) == len(ids) - table.rows_without_id < 3


def test_a_consortiums_server_learns_nothing_from_a_missing_id_among_hashes(tmp_path, caplog):
    members, ids = Members(tmp_path), pd.Series([*HASHES, None])
    members.answer = lambda message: answer(
        message, ids=ids, folder=members.folders[message.metadata.dst_node_id], **members.arguments
    )
    train(strategy := members.strategy(plan_of(rounds=1)), members)
    assert strategy.next_round == 2
    assert "rows are left out" in caplog.text


def test_one_persons_rounded_id_stops_nobody_however_many_rows_it_has(caplog):
    assert drawn(np.array([7.0, *[2.0**60] * 100])) == [0]
    assert "100 rows are left out" in caplog.text


@pytest.mark.parametrize(
    "ids",
    [
        np.ones(2, np.float16),
        np.ones(2, ">f4"),
        pd.Series([1, 2], dtype="float32"),
        pd.Series([1, 2], dtype="Float32"),
        pd.Series([1, 2], dtype="float32[pyarrow]"),
        pd.Series([1, 2], dtype="float32").astype("category"),
        pa.chunked_array([[1, 2]], pa.float32()),
        pa.array([1, 2], pa.float32()).dictionary_encode(),
        pa.array(np.ones(2, np.float16)),
    ],
)
def test_short_floats_are_refused_whatever_they_hold(ids):
    for part in (ids, ids[:0]):
        with pytest.raises(ValueError, match=r"ids has the type [Ff]loat(16|32)"):
            check_ids(part, request_of(reply_key=b""))


def test_a_uuid_has_one_group_in_every_type():
    ids = [uuid.UUID(int=x % 2**64 * (2**64 + 1)) for x in HASHES]
    data = [x.bytes for x in ids]
    for other in (
        [str(x).upper() for x in ids],
        [*map(memoryview, data)],
        pa.array(data, pa.uuid()),
    ):
        assert drawn(other, groups=4) == drawn(ids, groups=4) != []


def test_text_that_arrow_cannot_decode_costs_only_its_row():
    ids = pa.array([b"a", b"\xff", b"b"]).view(pa.string())
    assert drawn(ids) == drawn(pd.Series(pd.arrays.ArrowExtensionArray(ids))) == [0, 2]


def test_any_text_or_bytes_is_an_id():
    assert drawn(["\ud800", b"\xff\xfe", "é" * 10**6, "a", "a\nb"]) == list(range(5))


def test_in_a_run_of_version_0_1_spellings_count_once_where_they_share_a_round(caplog):
    ids = [f"p{x}{gap}" for x in range(100) for gap in ("", " ")]
    stored = Stored(np.ones((200, 1)))
    assert stored.sum(ids, first_spellings=True).tolist() == [100]
    (total,) = stored.sum(ids, first_spellings=True, groups=2)
    present = {row // 2 for row in stored.asked}
    assert total == len(present) < len(stored.asked)
    assert f" {2 * len(present) - len(stored.asked)} people of this round also" in caplog.text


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
