"""The tutorials, followed block by block on a real SuperLink.

A block whose first line is a comment with a path is saved there, and an `sh` block is run.
"""

import re
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.servers import Servers

pytestmark = pytest.mark.slow

TUTORIALS = Path(__file__).parents[2] / "docs" / "tutorials"
BLOCK = re.compile(r"^```(python|sh)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def follow(name, folder):
    """Returns what each `sh` block printed, after the one that makes the app's folder."""
    text = "".join((TUTORIALS / page).read_text() for page in ("start.md", name))
    printed = []
    with Servers(folder) as servers:
        servers.start_superlink(simulation=True)
        for language, code in BLOCK.findall(text):
            if language == "sh":
                printed.append(servers.call("bash", "-euo", "pipefail", "-c", f"exec 2>&1\n{code}"))
            else:
                (folder / code.splitlines()[0].removeprefix("# ")).write_text(code)
    print(*printed, sep="\n")
    return printed[1:]


def check_the_end(folder, rehearsal, unit, epsilon):
    assert "every reply was usable" in rehearsal
    assert "Round 1/" not in rehearsal
    saved, exported = torch.load(folder / "model.pt"), np.load(folder / "model.npz")
    assert sorted(exported) == ["bias", "weight"]
    assert all(np.array_equal(saved[key], exported[key]) for key in exported)
    statement = (folder / "model.statement.json").read_text()
    assert unit in statement
    assert f'"epsilon": {epsilon}' in statement
    assert {file.suffix for file in (folder / "app").glob("*.*")} == {".py", ".toml"}


@pytest.mark.long
def test_the_devices_end_with_a_private_model_and_its_statement(tmp_path):
    sizing, _, _, rehearsal, run, _ = follow("devices.md", tmp_path)
    check_the_end(tmp_path, rehearsal, "one node", 4)
    assert "Warning:" in sizing
    assert float(re.findall(r"'accuracy': ([\d.]+)", run)[-1]) > 0.75


def test_the_hospitals_end_with_a_model_card_and_predict_from_the_exported_files(tmp_path):
    _, _, sizing, _, _, rehearsal, run, status, _, risks = follow("hospitals.md", tmp_path)
    check_the_end(tmp_path, rehearsal, "The server is NOT trusted", 1)
    assert torch.load(tmp_path / "fedavg.pt")["weight"][0, 0] > 0.5  # Age.
    assert "Warning:" not in sizing
    assert float(re.findall(r"auc +([\d.]+)", run)[-1]) > 0.76
    assert "Left: ε = 2" in status
    assert "creatinine" in (tmp_path / "model.card.html").read_text()
    young, old = map(float, re.findall(r"[\d.]+", risks))
    assert young < 0.2 < 0.7 < old
