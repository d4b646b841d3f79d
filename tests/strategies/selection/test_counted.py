"""The strategy enforces the participation rule that the plan assumes."""

import collections
import threading

import numpy as np
import pytest
from flwr.proto.node_pb2 import NodeInfo
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.strategies.federation import (
    Nodes,
    flat,
    learn,
    noiseless,
    plan_of,
    reply,
    strategy_of,
    train,
    zeros,
)


@settings(max_examples=40)
@given(
    separation=st.integers(1, 5),
    most=st.integers(1, 3),
    participation=st.sampled_from(["separated", "cyclic"]),
    seed=st.integers(0, 100),
)
def test_no_node_breaks_the_rule_however_nodes_come_and_go(separation, most, participation, seed):
    plan = plan_of(
        15, separation, "independent", max_participations=most, participation=participation
    )
    options = {"min_cohort": 1, "min_available_nodes": 0, "allow_new_nodes": True}
    strategy = strategy_of(plan, num_sampled_clients=4, seed=0, **options)
    rng, grid = np.random.default_rng(seed), Nodes(0, lambda message: None)
    for t in range(1, 16):
        # Node 10 is always there, and one node is always new, so that every round can run.
        grid.node_ids = [10, 100 + t, *rng.choice(range(11, 17), 3, replace=False).tolist()]
        train(strategy, grid, num_rounds=t)
    for node in range(10, 17):
        rounds = grid.rounds_of(node)
        assert len(rounds) <= most
        assert (np.diff(rounds) >= separation).all()
        assert participation == "separated" or not (np.diff(rounds) % separation).any()


def test_a_node_returns_as_soon_as_the_rule_allows():
    grid = Nodes(6)
    train(strategy_of(plan_of(9, 3)), grid)
    assert sorted(np.diff(grid.rounds_of(node)).tolist() for node in range(10, 16)) == [[3, 3]] * 6


def test_who_is_chosen_does_not_depend_on_the_replies():
    grids = [Nodes(30, answer) for answer in (learn, lambda m: None, lambda m: reply(m, np.nan))]
    for grid in grids:
        train(strategy_of(seed=3, num_sampled_clients=5), grid)
    assert grids[0].sent == grids[1].sent == grids[2].sent


def test_every_allowed_node_is_as_likely_to_be_chosen():
    grid = Nodes(10, lambda message: None)
    train(strategy_of(noiseless(400), num_sampled_clients=3, seed=0), grid)
    counts = collections.Counter(node for _, node in grid.sent)
    assert len(counts) == 10
    assert all(abs(count - 120) < 4 * (400 * 0.3 * 0.7) ** 0.5 for count in counts.values())


def test_the_choice_does_not_depend_on_the_order_in_which_nodes_are_listed():
    forward, backward = Nodes(20), Nodes(20)
    backward.node_ids.reverse()
    for grid in (forward, backward):
        train(strategy_of(seed=0), grid)
    assert forward.sent == backward.sent


class KeyedNodes(Nodes):
    """Node ids that end in the same digit have the same public key."""

    def get_nodes(self):
        return [NodeInfo(node_id=n, public_key=b"key %d" % (n % 10)) for n in self.node_ids]


@pytest.mark.parametrize("durable", [False, True])
def test_a_public_key_is_one_node_under_any_id(durable, tmp_path):
    def build():
        folder = tmp_path if durable else None
        return strategy_of(plan_of(4, 3), min_cohort=1, min_available_nodes=0, state_dir=folder)

    strategy, grid = build(), KeyedNodes(0)
    grid.node_ids = [11, 21]
    train(strategy, grid, num_rounds=1)
    assert len(grid.sent) == 1
    grid.node_ids = [31, 2**64 - 4]
    train(build() if durable else strategy, grid, num_rounds=2)
    assert grid.sent[1:] == [(2, 2**64 - 4)]


def test_too_few_nodes_before_round_one_raises_with_the_arithmetic_and_spends_nothing():
    strategy, grid = strategy_of(plan_of(100, 20), num_sampled_clients=100), Nodes(640)
    expected = "min_separation=20 with 100 nodes a round needs 2,000 nodes, and 640 are connected"
    with pytest.raises(RuntimeError, match=f"{expected}.*min_separation=6.*cohort of 32"):
        train(strategy, grid)
    assert (grid.sent, strategy.next_round, strategy.privacy_spent().epsilon) == ([], 1, 0)


def test_a_run_that_runs_out_of_nodes_goes_on_from_its_own_model():
    def build():
        return strategy_of(plan_of(6, 2), num_sampled_clients=4, seed=0)

    strategy, grid = build(), Nodes(8, learn)
    train(strategy, grid, num_rounds=3)
    grid.node_ids = [node for t, node in grid.sent if t == 3]
    with pytest.raises(RuntimeError, match=r"Round 4 needs min_cohort=2 .* allows 0"):
        train(strategy, grid)
    assert (strategy.next_round, len(grid.sent)) == (4, 12)
    grid.node_ids = list(range(10, 18))
    resumed = train(strategy, grid, zeros())
    assert flat(resumed.arrays).tolist() == flat(train(build(), Nodes(8, learn)).arrays).tolist()


@pytest.mark.parametrize("timeout", [None, 60])
def test_it_waits_for_nodes_that_connect_late(timeout):
    grid = Nodes(1)
    late = threading.Timer(0.1, grid.node_ids.extend, [[11, 12, 13]])
    late.start()
    train(strategy_of(cohort_timeout=timeout), grid)
    assert len(grid.sent) == 12
