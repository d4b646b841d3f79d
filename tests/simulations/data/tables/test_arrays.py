import io
import os
import uuid
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest

from tests.simulations.data.federations import all_features, assert_same, first_features, noted

COLUMNS = {
    "user": ["007", "7", "007", "8", "9", "9"],
    "age": [30, 41, 52, 63, 74, 85],
    "score": [0.5, np.nan, -1.25, 2.0, 3.5, 0.0],
    "city": ["Oslo", "New York", "Zürich", "Oslo", "", "Oslo"],
    "active": [True, False, True, True, False, False],
    "label": [0, 1, 1, 0, 1, 0],
}
LABELS = COLUMNS["label"]
PIXELS = np.arange(6 * 4 * 5, dtype=np.uint8).reshape(6, 4, 5)


def npz(**arrays):
    file = io.BytesIO()
    np.savez(file, **arrays)
    return file.getvalue()


def parquet(**columns):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pa.table(columns), file)
    return file.getvalue()


def test_every_format_gives_the_same_federation(load):
    frame, options = pd.DataFrame(COLUMNS), {"user_column": "user", "scaling": "standard"}
    expected = load(frame.to_csv(), **options)
    shuffled_index = frame.set_axis([5, 3, 9, 1, 0, 2]).astype({"city": "category"})
    assert_same(load(frame.to_csv(sep="\t"), "data.TSV", **options), expected)
    assert_same(load(frame.to_parquet(), "data.parquet", **options), expected)
    assert_same(load(shuffled_index.to_parquet(), "data.parquet", **options), expected)
    assert_same(load(npz(**COLUMNS), "data.npz", **options), expected)


def test_parquet_keeps_its_types(load):
    content = parquet(
        price=[Decimal("1.50"), None, Decimal("2.25")],
        zip=["01234", "99", None],
        day=pd.date_range("2024-01-01", periods=3),
        label=[1.0, 0.0, 1.0],
    )
    federation = load(content, "data.parquet")
    assert first_features(federation) == [0, 1.5, 2.25]
    assert noted(federation, "Read as text: 'zip'.")
    assert noted(federation, "Read as dates or times: 'day'.")
    assert federation.classes == ("0", "1")


def test_vectors_are_several_features(load):
    vectors = np.arange(6.0 * 40).reshape(6, 40)
    federation = load(npz(x=vectors.astype(">f4"), label=np.c_[LABELS]), "data.npz")
    assert sorted(all_features(federation).tolist()) == vectors.tolist()
    assert_same(load(parquet(x=vectors.tolist(), label=LABELS), "data.parquet"), federation)


@pytest.mark.parametrize("pixels", [PIXELS, PIXELS[..., None], PIXELS / 255])
def test_images_get_a_channel_and_lie_between_zero_and_one(load, pixels):
    federation = load(npz(x=pixels, id=range(6), label=LABELS), "data.npz", scaling="standard")
    assert federation.train.features.shape == (5, 4, 5, 1)
    np.testing.assert_allclose(np.sort(all_features(federation), None), PIXELS.ravel() / 255, 1e-6)
    assert noted(federation, "Left out: 'id'")


@pytest.mark.parametrize("shape", [(6,), (6, 1), (6, 2)])
def test_extended_precision_reads_as_double_precision_does(load, shape):
    x = np.arange(np.prod(shape), dtype=float).reshape(shape)
    expected = load(npz(x=x, label=LABELS), "data.npz")
    assert_same(load(npz(x=x.astype(np.longdouble), label=LABELS), "data.npz"), expected)


def test_an_npz_file_may_bring_its_own_test_split(load):
    content = npz(x_train=[1, 2, 3, 4], y_train=[0, 1, 0, 1], x_test=[8, 9], y_test=[1, 0])
    federation = load(content, "data.npz", label_column="y")
    assert federation.test.features.tolist() == [[8], [9]]
    assert federation.test.labels.tolist() == [1, 0]


def test_nothing_in_an_npz_file_is_unpickled(load, tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "unpickled"),)

    with pytest.raises(ValueError, match=r"'x' cannot be read .* not Python objects"):
        load(npz(x=np.array([MakesFolder()] * 6), label=LABELS), "data.npz")
    assert not (tmp_path / "unpickled").exists()


NPZ_FAULTS = {
    "'x' has 3, 'label' has 6": npz(x=[1, 2, 3], label=LABELS),
    "row 2, column 'x': a number is infinite": npz(x=[1, np.inf], label=[0, 1]),
    "row 2, column 'label': the label is missing": npz(x=[1, 2], label=[0, np.nan]),
    "row 1, column 'x': pixels must be": npz(x=PIXELS * 1.0, label=LABELS),
    "'label' must hold one value a row": npz(x=range(6), label=np.eye(6)),
    "'x' must hold numbers or strings": npz(x=[1j, 2j], label=[0, 1]),
    "'seed' must hold numbers or strings for each": npz(x=[1, 2], label=[0, 1], seed=3),
    "no column 'label'. Set label_column to one of 'x', 'y'": npz(x=[1, 2], y=[0, 1]),
    "row 2 of the test split, column 'label'": npz(
        x_train=[1, 2], label_train=["a", "b"], x_test=[3, 4], label_test=["a", ""]
    ),
    "differ in type or shape": npz(
        x_train=PIXELS, label_train=LABELS, x_test=PIXELS / 255, label_test=LABELS
    ),
    "cannot be read as .npz": npz(x=range(6), label=LABELS)[:-30],
}
PARQUET_FAULTS = {
    "row 3, column 'label': the label is missing": parquet(x=[1, 2, 3], label=["a", "b", None]),
    "row 2, column 'x': this list": parquet(x=[[1, 2], [3]], label=[0, 1]),
    "'x' has the type struct": parquet(x=[{"a": 1}, {"a": 2}], label=[0, 1]),
    "must be numbers": parquet(x=[["a"], ["b"]], label=[0, 1]),
    "has no rows": parquet(x=pa.array([], pa.int8()), label=pa.array([], pa.int8())),
    "cannot be read as .parquet": b"x,label\n1,a\n",
}


@pytest.mark.parametrize("message", [*NPZ_FAULTS, *PARQUET_FAULTS])
def test_a_faulty_file_is_refused_with_the_cause(load, message):
    name = "data.npz" if message in NPZ_FAULTS else "data.parquet"
    with pytest.raises(ValueError, match=message):
        load((NPZ_FAULTS | PARQUET_FAULTS)[message], name, scaling="standard")


@pytest.mark.parametrize("unit", ["s", "ns"])
def test_a_duration_is_a_number_of_days(load, unit):
    hours = np.array([12, 24, "NaT", 48, 60, 240], "m8[h]").astype(f"m8[{unit}]")
    expected = load(npz(stay=[0.5, 1, np.nan, 2, 2.5, 10], label=LABELS), "a.npz")
    assert_same(load(parquet(stay=hours, label=LABELS), "a.parquet"), expected)


def users_in(load, column):
    return load(parquet(x=range(6), user=column, label=LABELS), "a.parquet", user_column="user")


UUIDS = [uuid.UUID(int=2**127 + x) for x in (9, 10, 32, 9, 0, 10)]


@pytest.mark.parametrize(
    "column",
    [
        pa.array([x.bytes for x in UUIDS]),
        pa.array([x.bytes for x in UUIDS]).dictionary_encode(),
        pa.array([x.bytes for x in UUIDS], pa.binary(16)),
        pa.array([x.bytes for x in UUIDS], pa.uuid()),
        pa.array([x.bytes[-4:] for x in UUIDS]),
        pa.array([2**63 + x.int % 64 for x in UUIDS], pa.uint64()),
        pa.array([Decimal(2**63 + x.int % 64) for x in UUIDS], pa.decimal128(24, 2)),
        pa.array([2.0**52 + x.int % 64 for x in UUIDS]),
    ],
    ids=lambda column: str(column.type),
)
def test_users_are_read_in_the_types_that_databases_store(load, column):
    assert_same(users_in(load, column), users_in(load, ["b", "c", "d", "b", "a", "c"]))


@pytest.mark.parametrize(
    ("column", "message"),
    [
        (np.arange(6, dtype="f2"), "has the type float16, whose few digits can merge users"),
        (np.arange(6, dtype="f4"), "has the type float32, whose few digits can merge users"),
        (np.arange(6.0) + 2**53 - 2, "row 3, column 'user': .* merges users"),
        ([1.0, 2.0, np.nan, 3.0, None, 4.0], "row 3, column 'user': the user is missing"),
        ([b"\xff", b"a", None, b"b", b"", b"c"], "row 3, column 'user': the user is missing"),
        ([b"\xff", b"a", b" ", b"b", b"b", b"c"], "row 3, column 'user': the user is missing"),
    ],
)
def test_users_that_are_merged_or_missing_are_refused(load, column, message):
    with pytest.raises(ValueError, match=message):
        users_in(load, column)


def test_images_with_their_channels_first_get_a_note(load):
    pixels = np.zeros((6, 3, 8, 8), np.uint8)
    assert noted(load(npz(x=pixels, label=LABELS), "a.npz"), "3 high and 8 wide, with 8 channels")
    assert not noted(load(npz(x=np.moveaxis(pixels, 1, -1), label=LABELS), "a.npz"), "channels")
