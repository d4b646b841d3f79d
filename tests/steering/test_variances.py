"""The variances that a run steers by are those of the plan's dense matrix."""

import numpy as np
import pytest

from fl_dpftrl.mechanisms import MECHANISMS
from fl_dpftrl.steering.variances import Variances
from tests.strategies.federation import plan_of


@pytest.mark.parametrize("mechanism", MECHANISMS)
@pytest.mark.parametrize("resumed_after", [0, 7])
def test_rounds_and_stretches_match_the_noising_matrix(mechanism, resumed_after):
    cyclic = {"participation": "cyclic"} if mechanism == "dense" else {}
    plan = plan_of(12, 3, mechanism, **cyclic)
    noise, variances = plan.noise_multiplier * plan.noising_matrix(), Variances(plan)
    for last in range(resumed_after + 1, 13):
        starts = list(range(last))
        exact = [np.square(noise[start:last].sum(axis=0)).sum() for start in starts]
        assert variances.of_stretches(starts, last) == pytest.approx(exact)
    assert variances.of_rounds(12) == pytest.approx(np.square(noise).sum(axis=1))
