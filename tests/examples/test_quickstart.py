import pytest

from tests.examples.simulated import run_example


@pytest.mark.slow
def test_the_quickstart_learns_on_flowers_simulation_runtime(tmp_path):
    log, accuracy, epsilon = run_example("quickstart", tmp_path)
    assert accuracy > 70, log  # Guessing gives 10.
    assert epsilon == 4
