import logging

import numpy as np
import pytest
from flwr.app import ConfigRecord, Error, Message
from flwr.common import Parameters

from fl_dpftrl.strategies import DPFTRL, LegacyDPFTRL
from tests.strategies.federation import (
    Nodes,
    learn,
    models_of,
    plan_of,
    record,
    reply,
    reply_with,
    strategy_of,
    zeros,
)


def rehearsed(answer, model=None, nodes=4, **options):
    strategy = strategy_of(**{"num_sampled_clients": 100} | options)
    report = strategy.rehearse(Nodes(nodes, answer), model or zeros(), timeout=0)
    return report.ok, " ".join(str(report).split())


def test_a_rehearsal_spends_stores_and_changes_nothing(tmp_path):
    strategy, grid = strategy_of(seed=0, state_dir=tmp_path / "run"), Nodes(40, learn)
    report = strategy.rehearse(grid, zeros(), timeout=0)
    assert report.ok
    assert "[not covered by ε]" in str(report)
    assert "of memory" in str(report)
    assert len(grid.sent) == 5
    assert (strategy.next_round, strategy.arrays, list(tmp_path.iterdir())) == (1, None, [])
    expected = models_of(strategy_of(seed=0), Nodes(40, learn))
    np.testing.assert_array_equal(models_of(strategy, grid), expected)


def test_nodes_get_what_a_round_would_send():
    seen = []
    grid = Nodes(2, lambda m: seen.append(dict(m.content["config"])))
    strategy_of().rehearse(grid, zeros(), timeout=0, train_config=ConfigRecord({"lr": 0.1}))
    assert seen == [{"lr": 0.1, "server-round": 1, "clipping_norm": 1.0}] * 2


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        (
            lambda m: Message(Error(2, "no\x1b[2Jdata"), reply_to=m),
            r"failed: 'error 2: no\x1b[2Jdata'",
        ),
        (lambda m: None, "no reply"),
        (lambda m: reply_with(m, record(**{"_m.w": np.ones(4)})), "no '_m.w'; The reply lacks 'w'"),
        (lambda m: reply_with(m, record(w=np.ones(3))), "w is (3,), not (4,)"),
        (lambda m: reply_with(m, record(w=np.ones(4, int))), "type int64"),
        (lambda m: reply(m, np.nan), "NaN or infinity in 'w'"),
    ],
)
def test_one_node_that_a_round_could_not_use_makes_it_not_ok(answer, words):
    ok, text = rehearsed(lambda m: (answer if m.metadata.dst_node_id == 11 else learn)(m))
    assert not ok
    assert "Node 11: " in text
    assert words in text


def test_no_node_at_all_is_not_ok():
    ok, text = rehearsed(learn, nodes=0)
    assert not ok
    assert "0 are connected" in text


def test_it_finds_idle_and_tied_arrays_and_stays_ok():
    model = record(idle=np.zeros(2), same=np.zeros(2), a=np.ones(2), b=np.ones(2), c=np.ones(2))
    ok, text = rehearsed(lambda m: reply(m, {"a": 0.3, "b": 0.3, "c": 0.4}), model)
    assert ok
    assert "No node changed 'idle', 'same'." in text
    assert text.count("stay identical") == 1
    assert "'a', 'b' stay identical" in text


@pytest.mark.parametrize(
    ("update", "words"),
    [(0.01, "lower that to about 0.02"), (0.3, "That fits"), (5, "Most are"), (0, "any array")],
)
def test_it_holds_the_updates_norms_against_the_clipping_norm(update, words):
    ok, text = rehearsed(lambda m: reply(m, update))
    assert ok == bool(update)
    assert words in text


def test_a_report_lists_a_few_keys_of_hundreds_and_names_frozen_bytes():
    model = record(w=np.zeros(4), **{f"base.{i}": np.zeros(500) for i in range(500)})
    assert len(text := rehearsed(lambda m: reply(m, {"w": 0.3}), model)[1]) < 1500
    assert "496 more" in text
    assert "2.1 MB never change" in rehearsed(learn, model, frozen_keys=["base.*"])[1]


CONFIG = {"rounds": 6, "epsilon": 2, "delta": 1e-5, "min-separation": 2, "mechanism": "blt"}
CONFIG |= {"clipping-norm": 1, "cohort": 2, "cohort-timeout": 0, "rehearse": True}
TABLE = {f"dpftrl.{key}": value for key, value in CONFIG.items()}


class OwnStart(DPFTRL):
    def start(self, grid, arrays, timeout):
        messages = self.configure_train(1, arrays, ConfigRecord(), grid)
        return self.aggregate_train(1, grid.send_and_receive(messages, timeout=timeout))


@pytest.mark.parametrize("kind", [DPFTRL, OwnStart])
def test_the_run_configs_switch_makes_any_start_rehearse_and_never_return(kind, caplog):
    caplog.set_level(logging.INFO, "flwr")
    strategy = kind.from_run_config(TABLE)
    with pytest.raises(SystemExit) as ended:
        strategy.start(Nodes(4, learn), zeros(), timeout=0)
    assert ended.value.code == 0
    assert "every reply was usable" in caplog.text
    with pytest.raises(RuntimeError, match="NOT OK"):
        strategy.start(Nodes(4, lambda m: reply(m, np.nan)), zeros(), timeout=0)
    assert (strategy.next_round, strategy.plan) == (1, plan_of())


def test_a_strategy_that_cannot_rehearse_refuses_the_switch():
    with pytest.raises(ValueError, match="cannot rehearse"):
        LegacyDPFTRL.from_run_config(TABLE, initial_parameters=Parameters([], "numpy.ndarray"))


def test_one_error_from_several_of_rays_workers_is_one_finding():
    def failure(message):
        worker = f"ray::ClientAppActor.run() (pid={message.metadata.dst_node_id})"
        reason = f"{worker}\n\nException ClientAppException occurred. Message: no table"
        return Message(Error(2, reason), reply_to=message)

    assert "and 3 more: It failed: 'no table'" in rehearsed(failure)[1]
