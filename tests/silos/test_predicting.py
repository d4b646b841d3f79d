import numpy as np
import pytest

from tests.silos import company
from tests.silos.asking import lines_of, predicted_by

ARRAYS = {"w": np.zeros(1)}
RISKS = np.linspace(0.1, 0.9, 8)
LABELS = np.arange(8) % 2


@pytest.mark.parametrize("predicted", [RISKS, RISKS[:, None], np.c_[1 - RISKS, RISKS]])
def test_two_classes_come_as_one_probability_or_as_two(predicted):
    def predictions(_, rows):
        return predicted[rows], LABELS[rows]

    assert lines_of(ARRAYS, predictions, "binary", 8) == pytest.approx(np.c_[LABELS, RISKS])
    both = np.c_[LABELS, 1 - RISKS, RISKS]
    assert lines_of(ARRAYS, predictions, "classes", 8) == pytest.approx(both)


def test_a_one_hot_target_is_its_class_and_one_with_nan_is_none():
    targets = np.eye(3)[[2, 0, 1, 1]]
    targets[3, 0] = np.nan
    lines = lines_of(ARRAYS, lambda _, r: (np.full((len(r), 3), 1 / 3), targets[r]), "classes", 4)
    assert lines[:, 0] == pytest.approx([2, 0, 1, np.nan], nan_ok=True)


@pytest.mark.parametrize("ids", [range(company.ROWS), company.MIXED], ids=["one row", "mixed"])
def test_no_digit_depends_on_company_and_a_bad_row_loses_only_itself(ids, caplog):
    def predictions(_, rows):
        if 7 in rows:
            raise KeyError
        by_place = np.arange(len(rows)) / len(rows) ** 2
        return np.where(rows == 9, np.nan, rows + by_place), rows

    assert company.assert_predicted_apart(ARRAYS, predictions, "regression", ids) == {7, 9}
    assert f"2 of {len(ids)} held-out rows are not scored" in caplog.text


def test_logits_in_place_of_probabilities_are_logged(caplog):
    lines_of(ARRAYS, lambda _, rows: (RISKS[rows] - 0.5, LABELS[rows]), "binary", 8)
    assert "4 of 8 held-out rows are not scored" in caplog.text


def test_what_is_no_function_is_refused():
    with pytest.raises(ValueError, match=r"predictions must be an adapter's .* is a ndarray"):
        predicted_by(ARRAYS, list(range(8)), RISKS, "binary")
