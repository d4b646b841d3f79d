import csv
import json
from pathlib import Path

import numpy as np
import pytest

from fl_dpftrl import make_plan
from fl_dpftrl.simulations.report import write_report
from fl_dpftrl.simulations.studies import formats

FIRST_RELEASE = Path(__file__).parent / "results-format-1.json"


@pytest.mark.parametrize("name", ["independent", "tree", "blt", "banded", "dense"])
def test_the_pictured_rows_are_those_of_the_noising_matrix(name, monkeypatch):
    monkeypatch.setattr(formats, "SHOWN_ROUNDS", 12)
    plan = make_plan(rounds=20, epsilon=2, delta=1e-5, mechanism=name)
    shown = formats.matrix_in(json.loads(json.dumps(formats.picture_of(plan.factorization))))
    whole = plan.noising_matrix()[:12]
    np.testing.assert_allclose(shown, whole[:, whole.any(axis=0)] / abs(whole).max(), 1e-3, 1e-7)


def test_results_of_the_first_release_give_a_report_of_what_they_hold(tmp_path):
    old = json.loads(FIRST_RELEASE.read_text())
    names = {path.name for path in write_report(old, tmp_path)}
    assert {"report.html", "accuracy_by_round.png", "epsilon_by_round.png"} <= names
    assert "noising_matrices.png" not in names
    assert json.loads((tmp_path / "results.json").read_text()) == old
    assert f"{100 * old['runs'][-1]['accuracy']:.1f}" in (tmp_path / "table.tex").read_text()


def test_results_from_before_replies_were_counted_claim_no_count(tmp_path):
    old = json.loads(FIRST_RELEASE.with_name("results-format-1-with-metrics.json").read_text())
    write_report(old, tmp_path)
    assert json.loads((tmp_path / "results.json").read_text()) == old
    assert "2.454" in (tmp_path / "table.tex").read_text()
    assert "Unusable" not in (tmp_path / "report.html").read_text("utf-8")
    lines = list(csv.DictReader((tmp_path / "results.csv").read_text().splitlines()))
    assert [line["unusable_replies"] for line in lines] == ["", ""]


def test_results_keep_the_pictures_that_they_hold():
    results = json.loads(FIRST_RELEASE.read_text()) | {"noising_matrices": {"blt": "as it ran"}}
    assert formats.upgraded(results)["noising_matrices"] == {"blt": "as it ran"}
