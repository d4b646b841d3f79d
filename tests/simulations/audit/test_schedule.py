import itertools

import numpy as np
import pytest

from fl_dpftrl.privacy.participation import Participation
from fl_dpftrl.simulations.audit.schedule import find_limits, worst_pattern
from fl_dpftrl.strategies import DPFTRL
from tests.simulations.audit.subjects import flowers, ours, plan_for, scouted


@pytest.mark.parametrize(
    ("arguments", "limits"),
    [
        ({}, Participation(9, 1)),
        ({"min_separation": 1}, Participation(1, 9)),
        ({"min_separation": 1, "max_participations": 4}, Participation(1, 4)),
        ({"min_separation": 2}, Participation(2, 5)),
        ({"min_separation": 3, "max_participations": 2}, Participation(3, 2)),
        ({"min_separation": 5, "participation": "cyclic"}, Participation(5, 2, cyclic=True)),
    ],
)
def test_the_limits_are_found_by_trying(arguments, limits):
    build = ours(plan_for(rounds=9, **arguments), num_sampled_clients=20)
    assert find_limits(scouted(build)) == limits


def test_a_strategy_that_would_wait_for_ever_has_its_rule_found_too():
    plan = plan_for(rounds=4, min_separation=2)
    build = ours(plan, num_sampled_clients=20, cohort_timeout=None)
    assert find_limits(scouted(build)) == Participation(2, 2)


def test_a_limit_that_gives_way_when_nodes_are_scarce_is_no_limit():
    class GivesWay(DPFTRL):
        """Prefers nodes that it has never used."""

        used = frozenset()

        def configure_train(self, server_round, arrays, config, grid):
            connected = grid.node_ids
            grid.node_ids = [node for node in connected if node not in self.used] or connected
            messages = super().configure_train(server_round, arrays, config, grid)
            self.used |= {message.metadata.dst_node_id for message in messages}
            return messages

    build = ours(plan_for(rounds=4, min_separation=1), GivesWay, num_sampled_clients=20)
    assert find_limits(scouted(build)) == Participation(1, 4)


def test_flowers_strategy_is_steered_unless_it_samples_a_fraction():
    assert find_limits(scouted(flowers(cohort=5), rounds=4)) == Participation(1, 4)
    sampling = scouted(flowers(cohort=5, fraction_train=0.25), rounds=8)
    assert (sampling.population, sampling.steerable) == (20, False)
    assert 1 < find_limits(sampling).max_participations < 8


def allowed_patterns(rounds, limits):
    for pattern in map(np.array, itertools.product([-1, 0, 1], repeat=rounds)):
        gaps = np.diff(np.flatnonzero(pattern))
        on_time = (gaps >= limits.min_separation).all()
        in_cycle = not (limits.cyclic and (gaps % limits.min_separation).any())
        if on_time and in_cycle and len(gaps) < limits.max_participations:
            yield pattern


@pytest.mark.parametrize(
    "limits", [Participation(7, 1), Participation(2, 3), Participation(2, 4, cyclic=True)]
)
def test_the_worst_pattern_is_allowed_and_near_the_worst_by_enumeration(limits):
    patterns = np.array(list(allowed_patterns(7, limits)))
    shares = []
    for seed in range(20):
        response = np.tril(np.random.default_rng(seed).normal(size=(7, 7)))
        found = worst_pattern(response.T @ response, limits)
        assert (patterns == found).all(axis=1).any()
        worst = np.linalg.norm(patterns @ response.T, axis=1).max()
        shares.append(np.linalg.norm(response @ found) / worst)
    assert np.mean(shares) > 0.99
