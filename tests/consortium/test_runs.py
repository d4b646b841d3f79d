"""An honest server and its silos, on good days and on bad ones."""

import gc
import tracemalloc
from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
from flwr.app import ConfigRecord

from fl_dpftrl.frameworks import weights
from fl_dpftrl.mechanisms.banded_inverse import BandedInverse
from fl_dpftrl.mechanisms.independent import Independent
from fl_dpftrl.mechanisms.matrix import Matrix
from fl_dpftrl.silos import protocol
from fl_dpftrl.silos.consortium import calls
from fl_dpftrl.silos.folder.book import Book
from fl_dpftrl.silos.folder.membership import Consortium
from fl_dpftrl.simulations.network.link import Link
from fl_dpftrl.strategies import SiloDPFTRL, TooFewNodesError
from tests.consortium.members import (
    PEOPLE,
    Members,
    correlated,
    flat_loss,
    is_greeting,
    plan_of,
    round_asked,
)
from tests.silos.asking import Adapted
from tests.strategies.federation import models_of, train, zeros

MECHANISMS = {
    "independent": {"participation": "sampled"},
    "banded": {"participation": "sampled", "bands": 3},
    "banded-inverse": {"participation": "cyclic", "bands": 3},
    "blt": {"participation": "cyclic"},
    "dense": {"participation": "cyclic"},
}


@pytest.fixture
def members(tmp_path):
    return Members(tmp_path)


def away(members, node, rounds):
    """The node is connected, and does not answer in those rounds."""

    def answer(message):
        silent = message.content["config"]["server-round"] in rounds
        return None if silent and message.metadata.dst_node_id == node else members.reply(message)

    members.answer = answer


@pytest.mark.parametrize("mechanism", MECHANISMS)
def test_the_model_gets_the_plans_correlated_noise_for_the_honest_silos(tmp_path, mechanism):
    members = Members(tmp_path, gradients=flat_loss)
    plan = plan_of(cohort=20, mechanism=mechanism, **MECHANISMS[mechanism])
    strategy = members.strategy(plan, clipping_norm=3.0)
    sums = models_of(strategy, members, zeros(20_000))[1:] * 20 / 3
    # Three shares, of which any two must give the whole noise.
    assert np.sqrt(np.mean(sums**2)) == pytest.approx(plan.rmse * np.sqrt(3 / 2), rel=0.02)


MATRICES = {
    "independent": Independent(6),
    "banded-inverse": BandedInverse(6, np.array([1, -0.5, -0.125])),
    "blt": correlated().factorization,
    "dense": Matrix(np.tril(np.random.default_rng(0).uniform(0.5, 1, (6, 6)))),
}


@pytest.mark.parametrize("mechanism", MATRICES)
def test_it_takes_a_trusted_servers_steps(tmp_path, mechanism):
    members = Members(tmp_path, limit=1e9)
    plan = correlated(epsilon=None, noise_multiplier=1e-3)
    plan = replace(plan, mechanism=mechanism, factorization=MATRICES[mechanism])
    strategy = members.strategy(plan, clipping_norm=10.0, server_learning_rate=0.5)
    expected = 1 - 0.5 ** np.arange(7)
    np.testing.assert_allclose(models_of(strategy, members)[:, 0], expected, atol=5e-3)


def test_a_run_is_charged_once_takes_one_trip_a_round_and_leaves_no_sums(members):
    strategy = members.strategy()
    train(strategy, members)
    assert members.rounds_of(10) == [1, 1, 2, 3, 4, 5, 6, 6]  # With a greeting and a farewell.
    assert members.spent() == [strategy.plan.epsilon] * 3
    assert [run["state"] for run in members.reports()[0]["runs"]] == ["closed"]
    assert not list(members.folders[10].glob("open-runs/*/*"))
    assert strategy.statement()["server_is_trusted"] is False


@pytest.mark.parametrize("mechanism", ["tree", "tree-plain", "prefix"])
def test_other_mechanisms_are_refused_with_the_reason(members, mechanism):
    with pytest.raises(ValueError, match=f"cannot run mechanism='{mechanism}', since"):
        members.strategy(plan_of(mechanism=mechanism, participation="cyclic"))


def test_one_silos_refusal_costs_the_others_nothing(members):
    Book(members.folders[11]).set_limit(1.0, None)
    with pytest.raises(TooFewNodesError, match=r"Silo 's1' refuses: the run costs"):
        train(members.strategy(), members)
    assert members.spent() == [0, 0, 0]


@pytest.mark.parametrize("reason", ["speaks version", "of disk", "lack the trainable"])
def test_a_silo_that_could_not_train_says_so_before_anything_is_charged(members, reason):
    class OfAnotherModel(Adapted):
        def open(self, arrays, keys, key):
            weights.checked(arrays, {"head": (1,)}, ["head"])

    fault = {
        "speaks version": patch.object(protocol, "VERSION", protocol.VERSION + 1),
        "of disk": patch("shutil.disk_usage", lambda _: SimpleNamespace(total=10**9, free=1000)),
        "lack the trainable": patch.dict(members.arguments, gradients=OfAnotherModel(PEOPLE, None)),
    }[reason]

    def answer(message):
        with fault if message.metadata.dst_node_id == 12 else nullcontext():
            return members.reply(message)

    members.answer = answer
    with pytest.raises(TooFewNodesError, match=reason):
        train(members.strategy(), members)
    assert members.spent() == [0, 0, 0]


def test_runs_add_up_until_the_limit(tmp_path):
    members = Members(tmp_path, limit=4.0)
    for _ in range(2):
        train(members.strategy(), members)
    with pytest.raises(TooFewNodesError, match="is left"):
        train(members.strategy(), members)
    assert members.spent() == pytest.approx([4, 4, 4], abs=1e-4)


def test_a_file_that_differs_is_named_before_anything_is_charged(members):
    members.file.write_text(members.file.read_text().replace("colluders = 1", "colluders = 0"))
    Book(members.folders[10]).join(Consortium.load(members.file))
    with pytest.raises(TooFewNodesError, match="file differs"):
        train(members.strategy(), members)
    assert members.spent() == [0, 0, 0]


def test_one_key_on_two_nodes_is_refused(members):
    members.folders[99] = members.folders[10]
    members.node_ids.append(99)
    with pytest.raises(RuntimeError, match="key of s0 is on two nodes"):
        train(members.strategy(plan_of()), members)
    assert not any(members.spent())


def test_a_lost_reply_is_asked_for_again_and_the_round_stands(members, caplog):
    lost = []

    def answer(message):
        reply = members.reply(message)
        if (round_asked(message), message.metadata.dst_node_id) == (3, 11) and not lost:
            return lost.append(reply)
        return reply

    members.answer = answer
    models = models_of(members.strategy(), members)
    assert lost
    assert np.diff(models, axis=0).any(axis=1).all()
    assert "Waiting to ask s1 again" in caplog.text


def test_a_silent_silo_voids_one_round_rests_and_comes_back(members, caplog):
    away(members, 11, {2, 3})
    plan = plan_of(rounds=9, mechanism="blt", participation="cyclic")
    steps = np.diff(models_of(members.strategy(plan), members), axis=0)
    assert steps.any(axis=1).tolist() == [True, False] + [True] * 7
    assert "Round 2 is void, and moves nothing: s1 did not answer" in caplog.text
    assert {7, 8, 9} <= set(members.rounds_of(11))


def test_a_void_round_takes_no_earlier_round_back(tmp_path):
    members = Members(
        tmp_path, limit=1e9, gradients=lambda a, rows: {"w": -np.ones((len(rows), 1))}
    )
    away(members, 11, {5})
    budget = {"epsilon": None, "noise_multiplier": 1e-3}
    plan = correlated(**budget)
    steps = np.diff(models_of(members.strategy(plan), members, zeros(1))[:, 0])
    assert steps[:5] == pytest.approx([1, 1, 1, 1, 0], abs=0.01)
    assert (steps[5:] > 0).all()


def test_a_silo_that_restarts_under_a_new_node_id_goes_on(members):
    def restart(t, _):
        if t == 2:
            members.folders[77] = members.folders[11]
            members.node_ids = [10, 77, 12]

    train(members.strategy(), members, evaluate_fn=restart)
    assert members.rounds_of(77) == [3, 3, 4, 5, 6, 6]


@pytest.mark.parametrize("heard", [0, 1, 3])
def test_a_server_that_dies_in_a_round_resumes_and_is_not_charged_again(members, tmp_path, heard):
    answered = []

    def answer(message):
        if round_asked(message) == 3 and len(answered) < heard:
            answered.append(members.reply(message))
        if round_asked(message) == 3 and len(answered) == heard:
            raise KeyboardInterrupt
        return None if round_asked(message) == 3 else members.reply(message)

    members.answer, plan = answer, correlated()
    with pytest.raises(KeyboardInterrupt):
        train(members.strategy(plan, state_dir=tmp_path / "state"), members)
    members.answer = members.reply
    resumed = members.strategy(plan, state_dir=tmp_path / "state")
    steps = np.diff(models_of(resumed, members), axis=0)
    assert steps.any(axis=1).tolist() == [True] * 4
    assert members.spent() == [plan.epsilon] * 3


def test_a_joined_silo_sends_no_sum_to_a_server_that_wants_trust(members):
    strategy = SiloDPFTRL(plan_of(), clipping_norm=1.0, min_available_nodes=3)
    with pytest.raises(RuntimeError, match="sends no sum without noise"):
        train(strategy, members)


def test_a_rehearsal_is_free_and_keeps_findings_in_the_silo(tmp_path, caplog):
    members = Members(tmp_path, gradients=lambda arrays, rows: 1 / 0)
    report = members.strategy().rehearse(members, zeros(), timeout=0)
    assert report.ok
    assert "ZeroDivisionError" in caplog.text
    assert members.spent() == [0, 0, 0]
    members.node_ids.pop()
    assert "Connect the other silos" in str(members.strategy().rehearse(members, zeros()))


def test_so_it_does_when_all_gradients_vanish(tmp_path, caplog):
    members = Members(tmp_path, gradients=lambda own, rows: {"w": own["w"] + 0 * rows[:, None]})
    report = members.strategy().rehearse(members, zeros(), timeout=0)
    assert report.ok
    assert "as good as zero" not in str(report)
    assert "Rehearsal: Every gradient that was tried is zero" in caplog.text


def test_a_reply_takes_four_bytes_a_parameter(members):
    sizes = []

    def answer(message):
        reply = members.reply(message)
        if round_asked(message):
            sizes.append(len(reply.content["arrays"]["share"].data))
        return reply

    members.answer = answer
    train(members.strategy(), members, zeros(1000), num_rounds=1)
    assert sizes == [4 * 1004] * 3


def test_the_servers_memory_does_not_grow_with_the_silos(tmp_path):
    def peak(count, size=500_000):
        def on_push(link, messages):
            for message in messages:
                name = f"s{link.node_ids.index(message.metadata.dst_node_id)}"
                if is_greeting(message):
                    reply = members.reply(message)
                else:  # Shares of zero, whose masks cancel.
                    reply = calls.write_share(message, name, np.zeros(size + 4, "<u4"), False)
                link.answer(message, reply.content)

        members, link = Members(tmp_path / str(count), count), Link(count, on_push)
        members.folders = dict(zip(link.node_ids, members.folders.values(), strict=True))
        strategy, model = members.strategy(), zeros(size, np.float32)
        messages = strategy.configure_train(1, model, ConfigRecord(), link.grid)
        assert len({id(message.content["arrays"]["w"].data) for message in messages}) == 1
        pushed = link.grid.push_messages
        # What the SuperLink stores of the messages and the uploads is not the server's memory.
        link.grid.push_messages = lambda x: (pushed(x), link.grid.get_nodes(), trace())[0]
        trace = tracemalloc.start
        gc.disable()
        try:
            strategy.aggregate_train(1, strategy.send_and_receive(link.grid, messages))
            return tracemalloc.get_traced_memory()[1] / size
        finally:
            tracemalloc.stop()
            gc.enable()

    few, many = peak(2), peak(10)
    assert 8 < many < 1.05 * few
    assert many < 1.25 * 16  # What the log foretells, in bytes a value.


class TestAFolderThatHasJoinedNothing:
    @pytest.fixture
    def alone(self, tmp_path):
        members = Members(tmp_path)
        members.folders = {10: tmp_path / "alone"}
        members.node_ids = [10]
        Book.create(members.folders[10], "alone", 3.0, 1e-4)
        return members

    def run(self, alone, plan=None, **options):
        plan = plan or plan_of(silos=1)
        train(SiloDPFTRL(plan, clipping_norm=1.0, min_available_nodes=1, **options), alone)

    def test_it_keeps_the_budget(self, alone, caplog):
        self.run(alone)
        assert "Silo 'alone' charged run" in caplog.text
        with pytest.raises(RuntimeError, match="is left"):
            self.run(alone)
        assert alone.spent() == pytest.approx([2], abs=1e-4)

    def test_it_refuses_a_large_delta_and_a_seed(self, alone):
        with pytest.raises(RuntimeError, match="is left"):
            self.run(alone, plan_of(silos=1, delta=0.01))
        with pytest.raises(RuntimeError, match="has a seed"):
            self.run(alone, seed=0)
        assert alone.spent() == [0]
