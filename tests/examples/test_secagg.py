import pytest

from tests.examples.simulated import run_example


@pytest.mark.slow
@pytest.mark.long
def test_the_secagg_example_learns_on_flowers_simulation_runtime(tmp_path):
    log, accuracy, epsilon = run_example("secagg", tmp_path)
    assert accuracy > 85, log  # Guessing gives 50.
    assert epsilon == 4
    assert log.count(" 20 usable") == 3, log
