import html
import json
import os
import re
import shutil
import subprocess
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image

from fl_dpftrl import make_plan
from fl_dpftrl.simulations.report import write_report
from fl_dpftrl.simulations.studies.formats import picture_of
from tests.simulations.report.made_up import failed_run, results, run

AWKWARD = '</pre><script>document.title="ran"</script><img src=x> $\\broken{$ & {{ 7*7 }}'
FIGURES = ("accuracy_by_round", "accuracy_by_epsilon", "epsilon_by_round", "noising_matrices")
UNUSABLE = [{"round": t, "usable": 9, "unusable": 1, "reasons": [AWKWARD]} for t in (1, 2, 3, 5)]
RESULTS = results(
    run("non-private", None),
    *(run("blt", 2, seed, 0.79 + seed / 100) for seed in range(3)),
    failed_run(AWKWARD, AWKWARD, statement=AWKWARD, hyperparameters={AWKWARD: AWKWARD})
    | {"usable_replies": 46, "unusable_replies": 4, "unusable_by_round": UNUSABLE},
    settings={"source": {AWKWARD: AWKWARD}},
    versions={AWKWARD: AWKWARD},
    command=AWKWARD,
    notes=[AWKWARD],
    baseline={"name": AWKWARD, "metrics": {"accuracy": 0.1}},
    noising_matrices={
        "blt": picture_of(
            make_plan(rounds=10, epsilon=2, delta=1e-5, mechanism="blt").factorization
        )
    },
)


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    written = write_report(RESULTS, tmp_path_factory.mktemp("report") / "new" / "folder")
    return {path.name: path for path in written}


def test_a_report_is_a_page_tables_and_vector_figures(paths):
    figures = {f"{name}.{suffix}" for name in FIGURES for suffix in ("png", "svg", "pdf")}
    assert set(paths) == {"report.html", "results.json", "results.csv", "table.tex", *figures}
    assert set(paths["report.html"].parent.iterdir()) == set(paths.values())
    assert json.loads(paths["results.json"].read_text()) == RESULTS
    for name in FIGURES:
        assert ElementTree.parse(paths[f"{name}.svg"]).getroot().tag.endswith("svg")
        assert b"/Type3" not in paths[f"{name}.pdf"].read_bytes()


def test_the_page_holds_results_statements_and_failures(paths):
    page = html.unescape(paths["report.html"].read_text("utf-8"))
    assert "80.0 ± 2.5" in page
    assert page.count("The statement of blt at 2.") == 1
    assert f"seed 0, in round 7: <code>{AWKWARD}</code>" in page
    assert "<td>4 of 50</td>" in page
    for rounds in ("rounds 1 to 3: 3 of 30", "round 5: 1 of 10"):
        assert f"seed 0, {rounds}. <code>{AWKWARD}</code>" in page
    assert f"<dt>source.{AWKWARD}</dt>" in page


def test_the_page_refers_to_nothing_outside_itself_and_keeps_text_as_text(paths):
    page = paths["report.html"].read_text("utf-8")
    assert "<script" not in page
    assert page.count("<img") == len(FIGURES)
    assert set(re.findall(r'(?:src|href)="(#|[^:"]*)', page)) == {"#", "data"}


def test_a_report_without_private_runs_leaves_no_earlier_figure_behind(tmp_path):
    (tmp_path / "epsilon_by_round.pdf").write_text("from an earlier study")
    written = write_report(results(run("non-private", None)), tmp_path)
    assert set(written) == set(tmp_path.iterdir())
    assert {path.stem for path in written} & set(FIGURES) == {"accuracy_by_round"}


def test_a_study_whose_every_run_failed_is_still_reported(tmp_path):
    empty = {"accuracy_by_round": [], "epsilon_by_round": [], "epsilon": None}
    page, *_ = write_report(results(failed_run("a\0b") | empty), tmp_path)
    assert "<td>failed</td>" in page.read_text("utf-8")
    assert ElementTree.parse(tmp_path / "accuracy_by_round.svg").getroot().tag.endswith("svg")


@pytest.mark.parametrize(
    ("document", "message"),
    [(results(run(), format=3), "format 3, .* reads formats 1 and 2"), (results(), "no runs")],
)
def test_results_that_cannot_be_reported_are_refused(tmp_path, document, message):
    with pytest.raises(ValueError, match=message):
        write_report(document, tmp_path)


@pytest.mark.slow
def test_a_browser_shows_the_page_alone_with_its_figures_and_runs_nothing(paths, tmp_path):
    browser = next(filter(None, map(shutil.which, ["chromium", "google-chrome"])), None)
    if not browser:
        pytest.skip("no Chromium on PATH")
    page = tmp_path / "alone.html"
    shutil.copy(paths["report.html"], page)
    flags = [
        *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
        *("--disable-background-networking", "--disable-component-update"),
        "--host-resolver-rules=MAP * ~NOTFOUND",
        f"--user-data-dir={tmp_path / 'profile'}",
        *(["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []),
    ]
    outputs = ["--dump-dom", f"--screenshot={tmp_path / 'page.png'}", "--window-size=1000,5000"]
    shown = subprocess.run(
        [browser, *flags, *outputs, page.as_uri()], capture_output=True, timeout=120, check=True
    ).stdout.decode()

    assert "<script" not in shown
    assert f"<li>{html.escape(AWKWARD, quote=False)}</li>" in shown
    pixels = np.asarray(Image.open(tmp_path / "page.png").convert("RGB"))
    # Only the figures use blt's colour, and only the matrix the darkest red of its scale.
    for colour in ((0x00, 0x72, 0xB2), (0x67, 0x00, 0x1F)):
        assert (pixels == colour).all(axis=2).sum() > 500
