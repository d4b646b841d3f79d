"""Flower's real grid and link state, with nodes that upload slowly or die."""

import logging
import math
import sys
import time
import tracemalloc

import numpy as np
import pytest
from flwr.app import ConfigRecord, Error, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy

from fl_dpftrl.simulations.network.link import Link
from fl_dpftrl.strategies.transport.exchange import exchange
from tests.strategies.federation import Nodes, flat, noiseless, record, reply, strategy_of, zeros

NEVER = math.inf
TIMEOUT = 1.5


def unit_update(place, size):
    return RecordDict({"arrays": record(w=np.eye(1, size, place)[0])})


def scripted(timings, size=None):
    """Node i announces, and then uploads, a unit vector along axis i at its own two times."""

    def on_push(link, messages):
        for place, (message, timing) in enumerate(zip(messages, timings, strict=True)):
            link.answer(message, unit_update(place, size or len(timings)), *timing)

    return Link(len(timings), on_push)


def counted(timings, run=None):
    strategy = strategy_of(noiseless(), num_sampled_clients=len(timings), clipping_norm=2.0)
    grid, model = scripted(timings).grid, zeros(len(timings))
    if run:
        run(strategy, grid, model)
    else:
        strategy.start(grid, model, timeout=TIMEOUT)
    return (flat(strategy.arrays) * len(timings)).round().astype(bool).tolist()


def own_loop(strategy, grid, model):
    messages = strategy.configure_train(1, model, ConfigRecord(), grid)
    strategy.aggregate_train(1, strategy.send_and_receive(grid, messages, timeout=TIMEOUT))


# For each: when it is announced, how long its upload takes, and whether it must count.
MIXED = [
    (0.0, NEVER, False),
    (0.1, 30.0, False),
    (0.0, 0.0, True),
    (0.1, 0.6, True),
    (1.0, 0.0, True),
    (1.0, 0.2, True),
    (20.0, 0.0, False),
    *[(0.0, NEVER, False)] * 10,
]


@pytest.mark.parametrize("run", [None, own_loop])
def test_each_reply_counts_or_not_on_its_own_timing(run):
    assert counted([case[:2] for case in MIXED], run) == [case[2] for case in MIXED]


def wrapped(inner):
    """A wrapper that forwards each call, and keeps its grid in no attribute."""
    names = ("set_run", "create_message", "get_node_ids", "push_messages", "pull_messages")
    methods = {name: staticmethod(getattr(inner, name)) for name in (*names, "send_and_receive")}
    return type("Wrapper", (Grid,), methods | {"run": None})()


def test_the_rule_holds_behind_a_wrapper():
    def run(strategy, grid, model):
        strategy.start(wrapped(grid), model, timeout=0.5)

    assert counted([(0.0, 1.5), (0.0, 0.0), *[(1.0, 0.0)] * 9], run) == [False, True] + [False] * 9


def test_a_grid_in_this_process_works_beside_a_superlink_and_the_log_says_so(caplog):
    caplog.set_level(logging.INFO, "flwr")
    nodes, link = Nodes(2, lambda message: reply(message, 0.25)), scripted([(0.0, 0.0)])
    result = strategy_of(noiseless()).start(wrapped(nodes), zeros(), timeout=0)
    assert (flat(result.arrays).tolist(), link.calls["PushMessages"]) == ([0.25] * 4, 0)
    assert "Wrapper leads to no SuperLink" in caplog.text


@pytest.mark.parametrize("wrap", [lambda grid: grid, wrapped])
@pytest.mark.parametrize("renamed", ["_runtime_client", "PullObject", "a module"])
def test_a_private_name_that_flower_has_changed_is_refused_before_round_1(
    monkeypatch, wrap, renamed
):
    link, strategy = scripted([(0.0, 0.0)] * 2), strategy_of(noiseless())
    if renamed == "_runtime_client":
        nodes = link.grid.get_nodes()
        link.grid.get_nodes = lambda: nodes
        monkeypatch.delattr(type(link.grid), renamed)
    elif renamed == "PullObject":
        del link.grid._client.PullObject
    else:
        monkeypatch.setitem(sys.modules, "flwr.supercore.inflatable.inflatable_utils", None)
    with pytest.raises(RuntimeError, match="lacks a private name"):
        strategy.start(wrap(link.grid), zeros(2), timeout=0.5)
    assert (strategy.next_round, link.calls["PushMessages"]) == (1, 0)


def test_late_replies_are_freed_in_a_later_round():
    def on_push(link, messages):
        for message, timing in zip(messages, [(0.0, 0.0), (0.4, 0.0), (0.0, 0.4)], strict=True):
            link.answer(message, unit_update(0, 3), *timing)
        asked.append({message.metadata.message_id for message in messages})

    asked, link = [], Link(3, on_push)
    strategy = strategy_of(noiseless(2), num_sampled_clients=3)
    strategy.start(
        link.grid, zeros(3), timeout=0.1, evaluate_fn=lambda t, _: time.sleep(0.4 * (t == 1))
    )
    assert asked[0] <= link.fetched


def test_flowers_own_loop_has_the_fault_that_the_statement_names():
    def flowers_loop(strategy, grid, model):
        Strategy.start(strategy, grid, model, num_rounds=1, timeout=0.5)

    assert counted([(0.0, 0.7)], flowers_loop) == [True]  # It waited past its timeout.
    assert "send_and_receive" in str(strategy_of().statement()["assumptions"])


def test_a_server_that_is_busy_with_one_reply_judges_the_others_at_the_deadline():
    timings = [(0.0, 0.0), (0.7, 0.0), (0.7, 0.3), (3.0, 0.0), (0.7, 2.3)]

    def busy(strategy, grid, model):
        def dawdle(replies):
            yield next(replies)
            time.sleep(3.5)
            yield from replies

        messages = strategy.configure_train(1, model, ConfigRecord(), grid)
        strategy.aggregate_train(
            1, dawdle(strategy.send_and_receive(grid, messages, timeout=TIMEOUT))
        )

    assert counted(timings, busy) == [True, True, True, False, False]


def test_it_makes_a_few_calls_a_second_while_nothing_arrives():
    link = scripted([(NEVER, 0.0)] * 90 + [(0.0, NEVER)] * 10)
    strategy_of(noiseless(), num_sampled_clients=100).start(link.grid, zeros(100), timeout=2)
    assert link.calls["PullMessages"] <= 9
    assert link.calls["PullObject"] <= 10 * 4 + 5


def test_memory_does_not_grow_with_the_cohort():
    size = 100_000

    def peak(cohort):
        link = scripted([(0.0, 0.0)] * cohort, size)
        strategy = strategy_of(noiseless(), num_sampled_clients=cohort)
        messages = strategy.configure_train(1, zeros(size), ConfigRecord(), link.grid)
        replies = strategy.send_and_receive(link.grid, messages)
        link.grid.get_nodes()  # The nodes' uploads now lie in the SuperLink's store.
        tracemalloc.start()
        strategy.aggregate_train(1, replies)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert flat(strategy.arrays)[:cohort].all()
        return most

    assert peak(40) < peak(5) + 2 * 8 * size


def test_a_reply_that_flower_cannot_decode_is_zero_and_takes_no_other_with_it(caplog):
    def on_push(link, messages):
        for place, message in enumerate(messages):
            content = unit_update(place, 4)
            if place == 1:
                content["arrays"]["w"].dtype = None
            link.answer(message, Error(2, "no data") if place == 2 else content)

    strategy = strategy_of(noiseless(), num_sampled_clients=4)
    strategy.start(Link(4, on_push).grid, zeros())
    assert (4 * flat(strategy.arrays)).round().tolist() == [1, 0, 0, 1]
    assert "could not decode" in caplog.text
    assert "no data" in caplog.text


def test_a_dropout_is_logged_under_its_own_id(caplog):
    def on_push(link, messages):
        link.answer(messages[0], unit_update(0, 4))
        gone.append(messages[1].metadata.dst_node_id)
        link._state.nodes[gone[0]].online_until = 0

    gone = []
    caplog.set_level(logging.INFO, "flwr")
    strategy_of(noiseless()).start(Link(2, on_push).grid, zeros())
    assert f"node {gone[0]}: " in caplog.text


@pytest.mark.parametrize("timeout", [86_400, None, math.inf])
def test_a_message_lives_as_long_as_the_round_waits(timeout):
    def on_push(link, messages):
        for message in messages:
            lives.append(message.metadata.ttl)
            link.answer(message, unit_update(0, 4))

    lives = []
    strategy_of(noiseless()).start(Link(2, on_push).grid, zeros(), timeout=timeout)
    assert min(lives) > min(timeout or math.inf, 365 * 86_400)


def test_a_superlink_that_fails_stops_the_run_and_spends_nothing():
    def unreachable(request):
        raise ConnectionError

    link, strategy = scripted([(0.0, 0.0)] * 2), strategy_of(noiseless())
    for call in ("PullObject", "PullMessages"):
        setattr(link.grid._client, call, unreachable)
        with pytest.raises(ConnectionError):
            strategy.start(link.grid, zeros(2))
        assert strategy.next_round == 1


def test_a_sample_whose_nodes_have_all_just_left_does_not_wait_for_the_timeout():
    grid = Link(2, lambda *_: None).grid
    grid.push_messages = lambda messages: [""] * len(messages)
    strategy = strategy_of(noiseless(), num_sampled_clients=2)
    messages = strategy.configure_train(1, zeros(2), ConfigRecord(), grid)
    assert list(exchange(grid, messages, None, secret_cohort=True)) == []
