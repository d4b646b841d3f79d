"""A cell means the same whatever another row has made of its column."""

import io
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest

from fl_dpftrl.parts.cells import column_of, meaning, numbers, places

CATEGORIES = ["F", 1, "0", 2.5, 2**53 + 1]


def read(column):
    return [str(x) for x in numbers(column)], places(column, CATEGORIES).tolist()


@pytest.mark.parametrize(
    "cell",
    [
        *(1, 1.0, True, np.True_, np.int8(1), np.float32(1), Decimal(1), Fraction(1), 1 + 0j),
        *("1", " 1.0 ", "01", "1e0", "TRUE", "true", b"1", np.str_("1")),
    ],
)
def test_one_is_one_in_every_form(cell):
    assert read(column_of({"x": [cell]}, "x")) == read(np.array([cell])) == (["1.0"], [1])


@pytest.mark.parametrize(
    "cell",
    [
        *(None, np.nan, np.inf, pd.NA, pd.NaT, 10**400, Decimal("NaN"), 1j, (1,)),
        *("", "  ", "nan", "-inf", "1e999", np.timedelta64(1), np.datetime64(1, "ns")),
    ],
)
def test_a_missing_cell_is_no_number_and_no_category(cell):
    assert meaning(cell) is None
    assert read(column_of({"x": [cell]}, "x")) == (["nan"], [5])


@pytest.mark.parametrize("dtype", ["m8[ns]", "M8[ns]"])
def test_a_time_is_missing_in_a_column_of_times_too(dtype):
    assert read(np.array([1], dtype)) == (["nan"], [5])


@pytest.mark.parametrize("odd", [None, np.nan, pd.NA, "?", 0.5, 1j, True, 10**30, [1]])
@pytest.mark.parametrize(
    "cells", [[1, 0, 7, 2**53 + 1], [True, False], [2.5, 0.1, np.inf], ["F", " F", "f", "1"]]
)
def test_one_odd_row_in_a_frame_changes_no_other(cells, odd):
    without, beside = (column_of(pd.DataFrame({"x": own}), "x") for own in (cells, [*cells, odd]))
    assert read(without) == tuple(own[:-1] for own in read(beside))


@pytest.mark.parametrize("odd", ["", "?", "0.5", "True", "F"])
@pytest.mark.parametrize("cells", [["1", "00", "7"], ["True", "FALSE"], ["2.50", "0.1", "inf"]])
def test_one_odd_line_in_a_file_changes_no_other(cells, odd):
    def column(lines):
        text = "x,y\n" + "".join(f"{line},0\n" for line in lines)
        return column_of(pd.read_csv(io.StringIO(text)), "x")

    assert read(column(cells)) == tuple(own[:-1] for own in read(column([*cells, odd])))


def test_text_matches_without_its_padding_and_with_its_case():
    assert read(np.array(["F", " F\t", "f", "FF"]))[1] == [0, 0, 5, 5]
