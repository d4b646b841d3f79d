"""What holds for every kind of selection."""

import numpy as np
import pytest

from fl_dpftrl.privacy.participation import Participation
from fl_dpftrl.rules.turns import Turns
from fl_dpftrl.silos.folder.membership import Consortium
from fl_dpftrl.strategies.collectors.consortium.roll import Roll
from fl_dpftrl.strategies.collectors.consortium.roster import Roster
from fl_dpftrl.strategies.run.store import NoStore
from fl_dpftrl.strategies.selection.counted import CountedNodes
from fl_dpftrl.strategies.selection.history import History
from fl_dpftrl.strategies.selection.sampled import SampledNodes
from fl_dpftrl.strategies.selection.silos import EverySilo

NODES, COHORT, KEY = {b"key %d" % n: n for n in range(10, 50)}, 5, bytes(32)
# Each with the least gap between two rounds of one node.
KINDS = [
    (CountedNodes(Participation(4, 3), 12, None, None), 4),
    (SampledNodes(40, None, None, seed=0), 4),
    (EverySilo(40, 1), 1),
    (Roster(Roll(Consortium(1, {name.decode(): name for name in NODES}), 0, NoStore()), 1), 1),
]
pytestmark = pytest.mark.parametrize(("selection", "gap"), KINDS, ids=lambda x: type(x).__name__)


def rounds_of(selection, nodes):
    history, cohorts = History(turns=Turns(4, 0.5)), []
    for t in range(1, 13):
        pool = selection.look(t, nodes, history, COHORT)
        assert (pool.lack, pool.objection) == (None, None)
        cohorts.append(selection.choose(pool, history, COHORT, KEY))
        history.record(t, cohorts[-1].counted)
    return cohorts


def test_connected_nodes_are_chosen_once_within_the_bound_and_the_rule(selection, gap):
    cohorts = rounds_of(selection, NODES)
    for cohort in cohorts:
        assert (
            len(set(cohort.node_ids) & set(NODES.values())) == len(cohort.node_ids) <= cohort.most
        )
    turns = [[t for t, c in enumerate(cohorts) if n in c.node_ids] for n in NODES.values()]
    assert min(np.concatenate([np.diff(own) for own in turns])) == gap


def test_the_order_of_the_grids_list_changes_nothing(selection, gap):
    first, second = rounds_of(selection, NODES), rounds_of(selection, dict(reversed(NODES.items())))
    assert [set(c.node_ids) for c in first] == [set(c.node_ids) for c in second]


def test_too_few_nodes_are_a_lack_that_gives_their_number(selection, gap):
    assert "2 are connected" in selection.look(1, {1: 1, 2: 2}, History(), COHORT).lack


def test_nothing_that_is_kept_or_shown_follows_a_secret_draw(selection, gap):
    cohorts = rounds_of(selection, NODES)
    assert "node_ids" not in repr(cohorts)
    same = {(c.most, *c.counted, *c.present) for c in cohorts[1:]}
    assert len(same) == 1 or not selection.secret
