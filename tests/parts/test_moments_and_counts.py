import numpy as np
import pytest

from fl_dpftrl.parts.contract import Units
from fl_dpftrl.parts.counts import Categories, Histogram
from fl_dpftrl.parts.moments import Moments
from fl_dpftrl.parts.source import Source

X = Source("column", "x")


def column(values):
    return Units(np.ones(len(values)), columns={"x": np.asarray(values)})


def test_no_value_between_the_knots_has_a_norm_above_one_and_some_come_close():
    part = Moments(X, (-1.0, 0.3, 7.0))
    values = [*np.linspace(-1, 0.3, 201), *np.linspace(0.3, 7, 201), *(0.3 + 0.1 ** np.arange(18))]
    norms = [np.linalg.norm(part.total(column([value]))) for value in values]
    assert max(norms) <= 1
    assert norms[100] > 0.999


@pytest.mark.parametrize("bins", [5, 500])
def test_a_histogram_of_many_chunks_is_numpys(bins):
    values = np.random.default_rng(0).normal(size=100_000).round(1)
    values[::10] = np.nan
    edges = np.linspace(-2, 2, bins)
    expected, _ = np.histogram(values, [-1e9, *edges, 1e9])
    assert Histogram(X, tuple(edges)).total(column(values)).tolist() == [*expected, 10_000]


def test_a_person_with_many_rows_counts_once():
    units = Units(np.array([0.25] * 4 + [1]), columns={"x": np.array(["F", "F", "F", "?", "M"])})
    assert Categories("x", ("F", "M")).total(units).tolist() == [0.75, 1, 0.25]


def test_each_outcome_has_its_own_bins_and_unusable_rows_go_last():
    risks = np.array([[0.1], [0.9], [0.8], [0.2], [1.5], [0.5], [np.nan]])
    units = Units(np.ones(7), predicted=[risks], observed=np.array([0, 1, 1, 1, 1, 2, 0.0]))
    assert Histogram(Source("binary", "risk"), (0.5,), 2).total(units).tolist() == [1, 0, 1, 2, 3]
