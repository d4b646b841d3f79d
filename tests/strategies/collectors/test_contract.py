"""What holds for every kind of collector. Each unit wants the model to move by its own update."""

import numpy as np
import pytest
from flwr.app import Array, ArrayRecord, ConfigRecord, MetricRecord, RecordDict

from fl_dpftrl import make_plan
from fl_dpftrl.silos import answer
from fl_dpftrl.strategies import SiloDPFTRL
from fl_dpftrl.strategies.collectors.secagg.encoding import KEY, Encoding
from fl_dpftrl.strategies.run.collector import Tally
from fl_dpftrl.strategies.selection.contract import Cohort
from tests.consortium.members import Members, plan_of
from tests.silos.asking import message_with
from tests.strategies.federation import record, strategy_of, zeros
from tests.strategies.numpy_clients import secure_of

MODEL = zeros(4)


def by_the_server(state, config, updates):
    return [RecordDict({"arrays": record(w=update)}) for update in updates]


def by_secagg(state, config, updates):
    encoding = Encoding.loads(config[KEY])
    vectors = [encoding.encode(state.layout, MODEL, record(w=update), {}) for update in updates]
    mean = ArrayRecord({"0": Array(np.mean(vectors, axis=0))})
    return [RecordDict({"arrays": mean, "metrics": MetricRecord({"nodes": len(updates)})})]


def by_silos(state, config, updates):
    def reply(update):
        message = message_with(MODEL, config)
        return answer(message, ids=["p"], gradients=lambda _, rows: {"w": [-update] * len(rows)})

    return [reply(update).content for update in updates]


def silos():
    plan = make_plan(rounds=1, unit="record", population=3, cohort=3, epsilon=1, delta=1e-5)
    return SiloDPFTRL(plan, clipping_norm=1.0, min_available_nodes=3)


def opened(make, replies_of):
    def open_a_round(folder, updates):
        run = make()._run
        state = run.begin(MODEL)
        collection = run.collector.open(state, Cohort((), 5), {})
        replies = replies_of(state, dict(collection.config), updates) if updates else []
        return run, state, collection, replies

    return open_a_round


def in_a_consortium(folder, updates):
    """Its silos add the noise, of which there is here too little to see."""
    members = Members(folder, len(updates), limit=1e30, people=1)
    strategy = members.strategy(plan_of(1, people=1, epsilon=None, noise_multiplier=2e-9))
    messages = strategy.configure_train(1, MODEL, ConfigRecord(), members)
    replies = []
    for message, update in zip(messages, updates, strict=True):
        members.arguments["gradients"] = lambda _, rows, x=update: {"w": [-x] * len(rows)}
        replies.append(members.reply(message).content)
    taken = strategy._run.order.take(1)
    return strategy._run, taken.state, taken.collection, replies


TRUSTING = {
    "by_the_server": opened(strategy_of, by_the_server),
    "by_secagg": opened(secure_of, by_secagg),
    "by_silos": opened(silos, by_silos),
}
KINDS = TRUSTING | {"in_a_consortium": in_a_consortium}


@pytest.fixture(params=KINDS)
def collect(request, tmp_path_factory):
    def collect(*updates, junk=()):
        updates, tally = [np.array(update, float) for update in updates], Tally()
        folder = tmp_path_factory.mktemp("silos")
        run, state, collection, replies = KINDS[request.param](folder, updates)
        assert collection.config["server-round"] == 1
        sums = collection.collect(enumerate([*junk, *replies]), tally)
        assert sums.parts.shape == (state.vector.size,)
        assert "trusted" in run.collector.caveats.trust
        return sums.update, tally

    return collect


def test_short_updates_are_added_as_they_are(collect):
    total, tally = collect([0.25, 0, 0, 0], [0.25, -0.5, 0, 0])
    assert (total.tolist(), tally.usable) == (pytest.approx([0.5, -0.5, 0, 0], abs=1e-7), 2)


def test_one_unit_moves_the_sum_by_at_most_the_norm(collect):
    others = [[3, 1, 0, 0], [0.1, 0, 0, 0]]
    moved = collect([1e9, -1e9, 0, 1e9], *others)[0] - collect([0, 0, 0, 0], *others)[0]
    assert 0.999 < np.linalg.norm(moved) <= 1


@pytest.mark.parametrize("collect", TRUSTING, indirect=True)  # A consortium's round is void.
def test_no_reply_is_a_sum_of_zeros(collect):
    total, tally = collect()
    assert (total.tolist(), tally.usable) == ([0] * 4, 0)


def test_a_malformed_reply_is_zero_and_takes_no_other_with_it(collect):
    total, tally = collect([0.5, 0, 0, 0], junk=[RecordDict()])
    assert total.tolist() == pytest.approx([0.5, 0, 0, 0], abs=1e-7)
    assert [node for node, _ in tally.problems] == [0]
