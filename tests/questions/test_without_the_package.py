"""The few lines of NumPy in the docs agree with the package."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from scipy import special

from benchmarks import questions as trials
from fl_dpftrl.questions.describing import describe
from fl_dpftrl.questions.scoring import score


@pytest.fixture(scope="module")
def documented():
    page = (Path(__file__).parents[2] / "docs/how-to/statistics.md").read_text("utf-8")
    (block,) = re.findall(r"```python\n(import numpy as np\n\n\ndef encode.*?)```", page, re.DOTALL)
    exec(block, names := {})
    return names


def exported(found):
    return json.loads(json.dumps(found.as_json()))


def test_they_encode_a_real_table(documented):
    columns = trials.TABLES["flchain"] | {"num_kappa": (0, 5)}
    table = trials.shuffled("flchain")[list(columns)]
    facts = describe(trials.simulated(trials.units_of(table), 0.1, 0), columns)
    assert np.array_equal(documented["encode"](exported(facts), table), facts.encode(table))


def test_they_correct_risks(documented):
    observed, risks = trials.predictions("flchain", "binary", 1500)
    (scores,) = score(trials.simulated(trials.scored(observed, risks), 0.25, 0), "binary", [""])
    theirs = documented["calibrated_risks"](exported(scores), special.logit(risks))
    assert theirs == pytest.approx(scores.calibrate(risks))
