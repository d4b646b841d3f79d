import re

import pytest

from tests.examples.simulated import run_example


@pytest.mark.long
def test_the_pytorch_example_learns_on_flowers_simulation_runtime(tmp_path):
    log, accuracy, epsilon = run_example("pytorch", tmp_path)
    assert accuracy > 60, log  # Guessing gives 10.
    assert epsilon == 8
    (curve,) = re.findall(r"Private training loss: (.*)", log)
    losses = [float(loss) for loss in curve.split()]
    assert sum(losses[-3:]) < sum(losses[:3]) - 1.5, log
