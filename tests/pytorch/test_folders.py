from pathlib import Path

import pytest

from tests.simulations.learners.folders.quickstarts import accuracies

APPS = Path(__file__).parent / "apps"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["pytorch_app", "huggingface_app"])
def test_an_app_is_compared_from_its_folder(name, tmp_path):
    untrained, own, private = accuracies(APPS / name, tmp_path, nodes=40)
    assert own > 0.85
    assert private > untrained + 0.2
