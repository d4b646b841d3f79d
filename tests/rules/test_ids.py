"""One name for all the spellings of an id, and different names for different ids."""

from decimal import Decimal
from uuid import UUID

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fl_dpftrl.rules.ids import MISSING, name_of, names_of, rounded_among

KEY = UUID("123e4567-e89b-12d3-a456-426614174000")
SPELLINGS = {
    "7": [7, 7.0, np.uint8(7), Decimal("7.00"), pa.scalar(7), "007", "+7", "7.", "7.00", b"7  "],
    "-7": [-7, "\uff0d\uff17", "-007", "-7.0"],
    "0": [0, -0.0, "-0", "000", "0.0", Decimal("-0.00")],
    "100000": ["1e+05", "1.000000000000000000e+05", Decimal("1E+5")],
    "18446744073709551615": [np.uint64(2**64 - 1), Decimal(2**64 - 1), "018446744073709551615"],
    "p7": ["p7 ", "\ufeffp7\r\n", "\xa0p7\u200b", "p7\0", b" p7", bytearray(b"p7"), np.str_("p7")],
    "é": ["e\u0301", "é".encode()],
    "1001.1": [Decimal("1001.10")],
    str(KEY): [KEY, KEY.bytes, memoryview(KEY.bytes), str(KEY).upper(), f"{{{KEY}}}"],
}
ROUNDED = [2.0**53, -1e19, 1.5, np.float32(7), "1.23457E+11", "1,2E+15", "1E+12", f"{2**53}.0"]
MISSED = [None, np.nan, np.inf, pd.NA, pd.NaT, Decimal("sNaN"), pa.scalar(None), " \t", b"", "nan"]


@pytest.mark.parametrize("name", SPELLINGS)
def test_every_spelling_has_the_one_name(name):
    values = [name, *SPELLINGS[name]]
    assert names_of(values) == [name.encode()] * len(values)
    assert not rounded_among(values)


def test_different_ids_keep_different_names():
    texts = [
        "p7",
        "P7",
        "p07",
        "p 7",
        "7",
        "7.1",
        "7.10",
        "0e12",
        "0e34",
        "1e3",
        "1000",
        "Nan",
        "٧",
    ]
    counters = [n.to_bytes(4, order) for n in range(1, 200) for order in ("big", "little")]
    names = names_of([*texts, *counters, 2**63, 2**63 + 1])
    assert None not in names
    assert len(set(names)) == len(names)


def test_what_is_missing_rounded_or_endless_has_no_name():
    others = [True, (1,), 10**5000, Decimal("1e999999999"), Decimal("1e-999999999")]
    values = [*ROUNDED, *MISSED, *MISSING, *others]
    assert names_of(values) == [None] * len(values)
    assert rounded_among(values) == ROUNDED
    assert all(rounded_among([x]) for x in ROUNDED)


PIECES = [*"007+-.,eEaF{} \n\r\0é\ud800", *sorted(MISSING), "12345678", "patient"]
PIECES += [str(KEY), str(KEY).upper()]
TEXTS = st.lists(st.sampled_from(PIECES), max_size=4).map("".join)


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.lists(TEXTS) | st.lists(st.integers()) | st.lists(TEXTS | st.floats() | st.binary()))
def test_a_name_is_the_same_alone_and_in_any_company(values):
    assert names_of(values) == [name_of(x) for x in values]
