"""A silos' run that found its own settings and described a column, left after round 4 of 12."""

import numpy as np
import pytest

from fl_dpftrl import make_plan
from fl_dpftrl.silos import answer
from fl_dpftrl.strategies import SiloDPFTRL
from tests.consortium.members import toward_one
from tests.strategies.federation import Nodes, flat, train
from tests.strategies.storage.folders import sample

PEOPLE, COLUMNS = 1000, {"age": (18, 110)}


def strategy_in(folder):
    sizes = {"rounds": 12, "population": PEOPLE, "cohort": 200, "statistics": 0.1, "holdout": 0.2}
    noise = {"epsilon": 4, "delta": 1e-5, "participation": "cyclic", "mechanism": "blt"}
    plan = make_plan(unit="record", **sizes, **noise)
    return SiloDPFTRL(plan, min_available_nodes=1, state_dir=folder)


def silo(message):
    table = {"age": np.linspace(40, 80, PEOPLE)}
    return answer(message, ids=np.arange(PEOPLE), table=table, gradients=toward_one)


def test_it_resumes_with_its_statistics_and_its_choices(tmp_path):
    strategy, grid = strategy_in(sample(3, tmp_path / "state")), Nodes(1, silo)
    assert strategy.describe(grid, COLUMNS)["age"]["mean"].value == pytest.approx(60, abs=2)
    result = train(strategy, grid)
    assert [t for t, _ in grid.sent] == list(range(5, 13))
    assert list(result.train_metrics_clientapp) == list(range(2, 13))
    assert flat(result.arrays) == pytest.approx(np.ones(4), abs=0.35)
    assert strategy.privacy_spent().epsilon == pytest.approx(4, abs=1e-4)
