"""What a run does when nobody watches it: broken apps, nodes that leave, and restarts."""

import subprocess
import sys

import numpy as np
import pytest

from fl_dpftrl.strategies import TooFewNodesError
from fl_dpftrl.strategies.selection import waiting
from tests.strategies import numpy_clients
from tests.strategies.federation import (
    Nodes,
    flat,
    learn,
    models_of,
    plan_of,
    record,
    reply_with,
    strategy_of,
    train,
)


def renamed(message):
    return reply_with(message, record(**{"_module.w": np.ones(4)}))


def uncovered(statement):
    return " ".join(statement["not_covered"])


def test_a_broken_app_stops_the_run_with_its_reasons_and_spends_nothing(tmp_path, cli):
    strategy = strategy_of(min_usable_replies=1, state_dir=tmp_path)
    with pytest.raises(RuntimeError, match=r"not covered.*0 usable.*no array '_module\.w'"):
        train(strategy, Nodes(4, renamed))
    assert (strategy.next_round, flat(strategy.arrays).any()) == (1, False)

    mended = strategy_of(state_dir=tmp_path)
    train(mended, Nodes(4))
    assert "min_usable_replies" not in uncovered(strategy_of().statement())
    assert uncovered(strategy.statement()).count("min_usable_replies") == 1
    assert "min_usable_replies" in uncovered(mended.statement())
    assert "min_usable_replies" in uncovered(cli("status", tmp_path, "--json").json["statement"])


@pytest.mark.parametrize(("fewest", "released"), [(1, True), (2, False)])
def test_a_round_with_exactly_min_usable_replies_is_released(fewest, released):
    strategy = strategy_of(plan_of(1, 1), min_usable_replies=fewest)
    grid = Nodes(2, lambda m: renamed(m) if m.metadata.dst_node_id == 10 else learn(m))
    try:
        train(strategy, grid)
    except RuntimeError as error:
        assert "1 usable" in str(error)  # noqa: PT017
    assert strategy.next_round == 1 + released


def test_the_older_api_stops_for_min_usable_replies_too():
    strategy = numpy_clients.legacy_of(min_usable_replies=1)
    grid = numpy_clients.Clients(4, lambda node, arrays, config: ([np.zeros(9)], 1, {}))
    with pytest.raises(RuntimeError, match="shape"):
        numpy_clients.serve(strategy, grid)
    assert strategy.next_round == 1


def test_without_the_option_the_log_names_it_once_and_counts_the_empty_rounds(caplog):
    train(strategy_of(), Nodes(4, renamed), num_rounds=3)
    assert caplog.text.count("min_usable_replies") == 1
    assert "[not covered by ε] 3 of the 3 rounds" in caplog.messages[-1]


def test_a_push_that_is_refused_spends_nothing():
    strategy, grid = strategy_of(), Nodes(4)
    for answer in ([], ["", ""]):
        grid.push_messages = lambda messages, answer=answer: answer
        with pytest.raises(RuntimeError, match="accepted none"):
            train(strategy, grid)
    assert strategy.next_round == 1


def test_when_nodes_leave_the_error_says_what_helps_and_that_finishes_the_run(tmp_path):
    def build(**options):
        return strategy_of(plan_of(9, 3), state_dir=tmp_path, seed=0, **options)

    grid = Nodes(6, learn)
    train(build(), grid, num_rounds=2)
    grid.node_ids = [node for _, node in grid.sent]
    with pytest.raises(TooFewNodesError, match=r"Waiting cannot help.*min_cohort=0"):
        train(build(), grid)
    models = models_of(build(min_cohort=0), grid)
    assert sorted({t for t, _ in grid.sent}) == [1, 2, 4, 5, 7, 8]
    assert np.diff(models, axis=0).all()  # The empty rounds have their noise.


@pytest.mark.parametrize("loop", [numpy_clients.serve, numpy_clients.work])
def test_flowers_older_loops_release_an_empty_round(loop):
    options = {"seed": 0, "min_cohort": 0, "min_available_nodes": 0}
    models = numpy_clients.Models()
    strategy = numpy_clients.legacy_of(evaluate_fn=models, **options)
    loop(strategy, numpy_clients.Clients(2, numpy_clients.learn))
    np.testing.assert_allclose(models, models_of(strategy_of(**options), Nodes(2, learn)))


@pytest.fixture
def clock(monkeypatch):
    """The wait's own clock, which sleeping moves on at once."""

    class Clock:
        now = 0.0

        def monotonic(self):
            return self.now

        def sleep(self, seconds):
            self.now += seconds

    monkeypatch.setattr(waiting, "time", clock := Clock())
    return clock


def test_one_missing_node_costs_the_brief_wait_and_not_the_long_one(clock, caplog):
    options = {"cohort_timeout": None, "min_available_nodes": 0}
    train(strategy_of(plan_of(2, 2), **options), Nodes(3))
    assert clock.now == 10
    assert "Round 2 would like 2 nodes" in caplog.text


def test_a_long_wait_is_logged_once_a_minute_and_shown_by_status(clock, caplog, tmp_path, cli):
    class Returning(Nodes):
        def get_node_ids(self):
            if clock.now == 100:
                shown.append(cli("status", tmp_path, "--json").stdout)
            return self.node_ids if clock.now > 600 else []

    shown = []
    options = {"cohort_timeout": None, "min_available_nodes": 0, "min_cohort": 0}
    strategy = strategy_of(plan_of(1, 1), state_dir=tmp_path, **options)
    train(strategy, grid := Returning(2))
    assert len(grid.sent) == 2  # Even min_cohort=0 does not spend rounds while nobody is there.
    assert caplog.text.count("Waiting for nodes") == 10
    assert "0 are connected" in shown[0]


@pytest.mark.parametrize("back", [0, 1, 200])
def test_a_resume_among_strangers_stops_unspent_and_can_go_on(back, tmp_path):
    def resume(**options):
        strategy = strategy_of(num_sampled_clients=200, state_dir=tmp_path, seed=0, **options)
        train(strategy, grid, num_rounds=min(strategy.next_round + 1, 6))
        return strategy.statement()

    grid = Nodes(400, lambda message: None)
    resume()
    grid.node_ids = [*range(10, 10 + back), *range(1000, 1400 - back)]
    with pytest.raises(RuntimeError, match=r"Only \d+% .* total_epsilon.* allow_new_nodes"):
        resume()
    assert len(grid.sent) == 400
    assert "allow_new_nodes" in str(resume(allow_new_nodes=True)["assumptions"])
    assert "allow_new_nodes" in str(resume()["assumptions"])


def test_a_resume_with_the_same_nodes_goes_on_though_most_that_ever_trained_have_left(tmp_path):
    def next_two(t, arrays):
        grid.node_ids = list(range(100 + 2 * min(t, 4), 104 + 2 * min(t, 4)))

    grid = Nodes(4)
    train(strategy_of(state_dir=tmp_path), grid, num_rounds=5, evaluate_fn=next_two)
    train(strategy := strategy_of(state_dir=tmp_path), grid)
    assert strategy.next_round == 7


def test_new_ids_cost_nothing_where_every_node_may_train_in_every_round(tmp_path):
    train(strategy_of(plan_of(6, 1), state_dir=tmp_path), grid := Nodes(2), num_rounds=2)
    grid.node_ids = [100, 101]
    train(strategy_of(plan_of(6, 1), state_dir=tmp_path), grid)
    assert len(grid.sent) == 12


def test_the_statement_names_the_superlinks_shared_records_and_flowers_log():
    for strategy in (strategy_of(), numpy_clients.legacy_of(), numpy_clients.secure_of()):
        statement = strategy.statement()
        assert "very same record" in uncovered(statement)
        assert "Flower's own" in uncovered(statement)
        assert "another node's timing" in str(statement["assumptions"])


def test_the_plain_strategy_loads_none_of_the_older_api():
    code = (
        "import sys; from fl_dpftrl.strategies import DPFTRL\n"
        "print([m for m in sys.modules if m.startswith('fl_dpftrl') and "
        "('legacy' in m or 'secagg' in m)])"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"
