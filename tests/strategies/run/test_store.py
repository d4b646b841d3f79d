"""What holds for a run on every kind of store."""

import numpy as np
import pytest

from tests.strategies.federation import Nodes, learn, models_of, strategy_of, train


@pytest.fixture(params=["in memory", "in a folder"])
def strategy(request, tmp_path):
    return strategy_of(seed=0, state_dir=tmp_path if request.param == "in a folder" else None)


def test_the_store_changes_no_model(strategy):
    grid = Nodes(4, learn)
    train(strategy, grid, num_rounds=2)
    expected = models_of(strategy_of(seed=0), Nodes(4, learn))[2:]
    np.testing.assert_array_equal(models_of(strategy, grid), expected)


def test_a_round_whose_commit_fails_is_not_released(strategy, monkeypatch):
    def fail(*_):
        raise OSError

    before = train(strategy, Nodes(4, learn), num_rounds=2).arrays
    monkeypatch.setattr(strategy._run.store, "commit", fail)
    with pytest.raises(OSError):  # noqa: PT011
        train(strategy, Nodes(4, learn))
    assert (strategy.next_round, strategy.arrays) == (3, before)


def test_a_remark_stays(strategy):
    def remark(t, _):
        strategy._run.order.remember("assumptions", "One.")

    train(strategy, Nodes(4), num_rounds=1, evaluate_fn=remark)
    train(strategy, Nodes(4))
    assert strategy.statement()["assumptions"].count("One.") == 1
