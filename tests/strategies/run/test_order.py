"""What a run has been through stays in its statement."""

import pytest

from tests.strategies.federation import Nodes, configure, strategy_of, train

REMARKS = {"assumptions": ("One.", "Two."), "not_covered": ("Three.",)}


def remark(strategy):
    configure(strategy, Nodes(4))
    for _ in range(2):
        for kind, sentences in REMARKS.items():
            for sentence in sentences:
                strategy._run.order.remember(kind, sentence)


def test_remarks_are_kept_once_each_without_a_folder():
    strategy = strategy_of()
    remark(strategy)
    train(strategy, Nodes(4))
    assert strategy._run.order.released.remarks == REMARKS


def test_remarks_outlive_a_round_that_is_never_released(tmp_path, cli):
    remark(strategy_of(state_dir=tmp_path))
    strategy = strategy_of(state_dir=tmp_path)
    assert strategy._run.order.released.remarks == REMARKS
    train(strategy, Nodes(4))
    assert strategy._run.order.released.remarks == REMARKS
    statement = cli("status", tmp_path, "--json").json["statement"]
    assert statement["assumptions"][-2:] == ["One.", "Two."]
    assert statement["not_covered"].count("Three.") == 1


def test_only_the_holder_of_a_folder_may_remark(tmp_path):
    strategy = strategy_of(state_dir=tmp_path)
    train(strategy, Nodes(4), num_rounds=1)
    with pytest.raises(RuntimeError, match="attached"):
        strategy._run.order.remember("assumptions", "One.")
