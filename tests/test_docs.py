"""The code in the docs runs, and their links lead somewhere.

A page's `python` blocks run in order as one program, in an empty folder. Its `sh` blocks then run
there with bash. A block under the line `<!-- slow -->` runs only with the slow tests.
The tutorials need servers and PyTorch, so tests/pytorch/test_tutorials.py follows them.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from fl_dpftrl import make_plan
from fl_dpftrl.strategies import DPFTRL
from tests.strategies.federation import Nodes, train, zeros

ROOT = Path(__file__).parents[1]
DOCS = sorted(ROOT.glob("docs/**/*.md"))
PAGES = [*sorted(ROOT.glob("*.md")), *DOCS, *sorted(ROOT.glob("examples/*/*.md"))]
# The examples of the API page run where they stand, in the docstrings.
# The recipes need PyTorch, so tests/pytorch/test_recipes.py runs them.
NOT_RUN = {"api.md", "CONTRIBUTING.md", "silo-recipes.md"}
BLOCK = re.compile(r"^(<!-- slow -->\n)?```(python|sh)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
LINK = re.compile(r"\]\((?!https?:)([^)#\s]*)(?:#([^)\s]+))?\)")


def name_of(page):
    return str(page.relative_to(ROOT))


def cases():
    for page in PAGES:
        if page.parent.name == "tutorials" or page.name in NOT_RUN:
            continue
        blocks = BLOCK.findall(page.read_text())
        quick = [block for block in blocks if not block[0]]
        if quick:
            yield pytest.param(quick, id=name_of(page))
        if quick != blocks:
            yield pytest.param(blocks, id=f"{name_of(page)}, all", marks=pytest.mark.slow)


@pytest.mark.parametrize("blocks", list(cases()))
def test_the_code_of_a_page_runs(blocks, tmp_path):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    for language, command in [("python", [sys.executable]), ("sh", ["bash", "-euo", "pipefail"])]:
        script = tmp_path / f"page.{language}"
        script.write_text("\n".join(code for _, kind, code in blocks if kind == language))
        finished = subprocess.run(
            [*command, script],
            cwd=tmp_path,
            env=os.environ | {"PATH": path},
            capture_output=True,
            text=True,
        )
        assert finished.returncode == 0, finished.stderr[-3000:]


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_the_links_of_a_page_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    for target, anchor in LINK.findall(prose):
        file = page.parent / target if target else page
        assert file.exists()
        assert not anchor or anchor in anchors(file)


def test_the_contents_list_every_page():
    contents = ROOT / "docs" / "contents.md"
    listed = {contents.parent / target for target, _ in LINK.findall(contents.read_text())}
    assert set(DOCS) - listed == {contents}


def test_the_architecture_gives_the_size_of_the_files_that_a_default_round_runs_in():
    plan = make_plan(rounds=100, population=40, cohort=2, epsilon=2.0, delta=1e-5)
    strategy, grid, files = DPFTRL(plan, clipping_norm=1.0), Nodes(40), set()
    sys.setprofile(lambda frame, *_: files.add(frame.f_code.co_filename))
    try:
        train(strategy, grid, zeros(4, np.float32), num_rounds=1)
    finally:
        sys.setprofile(None)
    ours = [Path(f) for f in files if re.search(r"/(fl_dpftrl|strategies)/(?!simulations)", f)]
    ours = [
        file for file in ours if "tests" not in file.parts and "site-packages" not in file.parts
    ]
    lines = sum(len(file.read_text().splitlines()) for file in ours)
    page = (ROOT / "docs" / "explanation" / "architecture.md").read_text()
    stated = re.search(r"runs in (\d+) files of about ([\d,]+) lines", page)
    assert (len(ours), lines) == (
        pytest.approx(int(stated[1]), abs=2),
        pytest.approx(int(stated[2].replace(",", "")), rel=0.03),
    )
