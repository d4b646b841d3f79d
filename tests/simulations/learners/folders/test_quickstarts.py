from pathlib import Path

import numpy as np
import pytest

from tests.simulations.learners.folders.apps.sklearn_app.digit_regression import task
from tests.simulations.learners.folders.quickstarts import accuracies

APPS = Path(__file__).parent / "apps"

pytestmark = pytest.mark.slow


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_a_scikit_learn_app_scores_what_federated_averaging_by_hand_does(tmp_path):
    untrained, own, private = accuracies(APPS / "sklearn_app", tmp_path, nodes=40)

    training, test = zip(*(task.share(node, 40) for node in range(40)), strict=True)
    sizes, arrays = [len(y) for _, y in training], None
    for _ in range(6):
        models = [task.regression(5, arrays).fit(x, y) for x, y in training]
        arrays = [
            np.average([getattr(m, k) for m in models], 0, sizes) for k in ("coef_", "intercept_")
        ]
    by_hand = task.regression(5, arrays).score(*map(np.concatenate, zip(*test, strict=True)))
    assert own == pytest.approx(by_hand, abs=0.003)
    assert untrained < 0.15 < 0.7 < private < own


def test_a_keras_app(tmp_path):
    """Six nodes are too few to find their own norm."""
    given = "--clipping-norm", "0.05", "--server-learning-rate", "2", "--server-momentum", "0.9"
    untrained, own, private = accuracies(APPS / "keras_app", tmp_path, 6, *given)
    assert untrained < private < 0.95 < own
