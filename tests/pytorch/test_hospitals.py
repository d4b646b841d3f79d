"""examples/hospitals, with the commands of its README."""

import json
import re

import pytest

from fl_dpftrl.silos.folder.report import report_of
from tests.servers import EXAMPLES, Servers


@pytest.mark.long
def test_ten_hospitals_describe_train_and_score_on_flowers_simulation_runtime(tmp_path):
    readme = (EXAMPLES / "hospitals" / "README.md").read_text()
    _, commands = re.findall(r"^```console\n(.*?)^```$", readme, re.M | re.S)
    with Servers(tmp_path) as servers:
        servers.start_superlink(simulation=True)
        servers.environment["CHECKOUT"] = str(EXAMPLES.parent)
        log = servers.call("bash", "-euo", "pipefail", "-c", f"exec 2>&1\n{commands}")
    assert log.count(" 10 usable") == 20, log

    (scores,) = json.loads((tmp_path / "model.scores.json").read_text())
    found = {name: estimate["value"] for name, estimate in scores["scores"].items()}
    assert found["auc"] > 0.66, log
    assert found["mean_risk"] == pytest.approx(found["observed_risk"], abs=0.08), log
    assert "Lung Cancer" in (tmp_path / "model.card.html").read_text()
    spent = [report_of(tmp_path / f"hospital-{n}")["epsilon_spent"] for n in range(10)]
    assert spent == pytest.approx([1] * 10, abs=1e-4)
