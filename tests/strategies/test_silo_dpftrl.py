"""SiloDPFTRL with silos that run the real `answer`."""

import gc
import itertools
import re
import tracemalloc

import numpy as np
import pytest
from flwr.app import ConfigRecord, Error, Message

from fl_dpftrl import make_plan
from fl_dpftrl.silos import answer, protocol
from fl_dpftrl.simulations.network.link import Link
from fl_dpftrl.strategies import DPFTRL, AdaptiveClipping, SiloDPFTRL
from tests.strategies import numpy_clients
from tests.strategies.federation import (
    Nodes,
    flat,
    models_of,
    plan_of,
    record,
    reply,
    train,
    values,
    zeros,
)

PEOPLE = 20


def records(rounds=4, cohort=3 * PEOPLE, **options):
    """By default everyone in three silos takes part in every round, without noise."""
    defaults = {"participation": "sampled", "mechanism": "independent", "noise_multiplier": 0}
    sizes = {"rounds": rounds, "population": 3 * PEOPLE, "cohort": cohort}
    return make_plan(unit="record", delta=1e-5, **sizes, **defaults | options)


def strategy_of(plan=None, **options):
    defaults = {"clipping_norm": 10.0, "min_available_nodes": 3, "cohort_timeout": 0}
    defaults["safeguards"] = False  # So few people would not be let train.
    return SiloDPFTRL(plan or records(), **defaults | options)


def silo(message, gradient=lambda arrays: {key: x - 1 for key, x in arrays.items()}, drawn=None):
    """Each person has the loss ‖w − 1‖² / 2."""
    node = message.metadata.dst_node_id

    def gradients(arrays, rows):
        if drawn is not None:
            drawn.extend((message.content["config"]["server-round"], node, row) for row in rows)
        return {key: np.stack([x] * len(rows)) for key, x in gradient(arrays).items()}

    return answer(
        message, ids=[f"{node}-{i}" for i in range(PEOPLE)], gradients=gradients, seed=node
    )


def test_it_takes_the_steps_of_gradient_descent_with_momentum():
    strategy = strategy_of(server_learning_rate=0.5, server_momentum=0.9)
    w, v, expected = 0.0, 0.0, [0.0]
    for _ in range(4):
        v = 0.9 * v + (w - 1)
        expected.append(w := w - 0.5 * v)
    np.testing.assert_allclose(models_of(strategy, Nodes(3, silo))[:, 0], expected)


def test_adam_steps_against_the_gradient_and_frozen_arrays_stay():
    strategy = strategy_of(records(1), server_optimizer="adam", frozen_keys=["base.*"])
    model = record(**{"base.w": np.zeros(2), "head": np.zeros(2), "steps": np.array(3)})
    after = values(train(strategy, Nodes(3, silo), model).arrays)
    assert (after["base.w"].tolist(), after["steps"]) == ([0, 0], 3)
    assert (after["head"] > 0).all()


@pytest.mark.parametrize(
    "broken", [lambda m: None, lambda m: Message(Error(2, "down"), reply_to=m), reply]
)
def test_a_silo_that_is_missing_or_unmarked_is_zero_and_the_divisor_stays(broken):
    grid = Nodes(3, lambda m: (broken if m.metadata.dst_node_id == 10 else silo)(m))
    np.testing.assert_allclose(flat(train(strategy_of(records(1)), grid).arrays), 2 / 3)


def test_only_a_silos_first_reply_counts():
    grid = Nodes(3, lambda m: [silo(m), silo(m)])
    np.testing.assert_allclose(flat(train(strategy_of(records(1)), grid).arrays), 1)


def test_round_one_waits_for_every_silo_and_later_rounds_do_not():
    strategy, grid = strategy_of(min_cohort=1), Nodes(2, silo)
    with pytest.raises(RuntimeError, match="asks for 3 nodes, and 2 are connected"):
        train(strategy, grid)
    train(strategy, Nodes(3, silo), num_rounds=1)
    grid.node_ids = [99]  # A silo's id is not part of the guarantee.
    train(strategy, grid)
    assert len(grid.sent) == 3
    assert "new ids" not in str(strategy.statement())


def test_a_round_without_a_usable_reply_stops_unspent():
    strategy = strategy_of()
    with pytest.raises(RuntimeError, match=r"not made by fl_dpftrl\.silos\.answer"):
        train(strategy, Nodes(3, reply))
    assert strategy.next_round == 1


@pytest.mark.parametrize("participation", ["sampled", "cyclic"])
def test_the_noise_is_added_once_and_is_the_plans(participation):
    plan = records(
        cohort=10, participation=participation, mechanism="banded", bands=2, noise_multiplier=2.0
    )
    grid = Nodes(3, lambda m: silo(m, lambda arrays: {"w": 0 * arrays["w"]}))
    models = models_of(strategy_of(plan, clipping_norm=5.0, seed=0), grid, zeros(40_000))
    noise, matrix = np.diff(models, axis=0) * 10 / 5.0, 2.0 * plan.noising_matrix()
    np.testing.assert_allclose(noise @ noise.T / 40_000, matrix @ matrix.T, atol=0.15)


def test_a_resumed_run_keeps_each_persons_group_and_exports(tmp_path, cli):
    plan, drawn = records(12, 15, mechanism="banded", bands=3), []
    for last in (2, 7, 12):
        strategy = strategy_of(plan, state_dir=tmp_path / "run")
        result = train(strategy, Nodes(3, lambda m: silo(m, drawn=drawn)), num_rounds=last)
    turns = {(t % 3, node, row) for t, node, row in drawn}
    assert len(turns) == len({turn[1:] for turn in turns}) > 40
    assert "person" in cli("status", tmp_path / "run", "--json").json["statement"]["unit"]
    cli("export", tmp_path / "run", "--out", tmp_path / "model.npz")
    np.testing.assert_array_equal(np.load(tmp_path / "model.npz")["w"], flat(result.arrays))


def test_a_message_holds_neither_the_seed_nor_the_runs_key():
    strategy = strategy_of(seed=987654321)
    message = strategy.configure_train(1, zeros(), ConfigRecord(), Nodes(3))[0]
    config = message.content["config"]
    assert config["server-round"] == 1
    assert "987654321" not in str(dict(config))
    assert protocol.Request.of(message).group_key != strategy._run.order._state.cohort_key


def test_sums_cross_a_real_superlink():
    def on_push(link, messages):
        for message in messages:
            link.answer(message, silo(message).content)

    result = strategy_of(records(1)).start(Link(3, on_push).grid, zeros())
    np.testing.assert_allclose(flat(result.arrays), 1)


@pytest.mark.parametrize("number", [None, 0])
def test_the_number_of_silos_is_required(number):
    with pytest.raises(ValueError, match="needs min_available_nodes"):
        strategy_of(min_available_nodes=number)


@pytest.mark.parametrize("done", [0, 2])
def test_no_round_is_sent_while_a_silo_runs_twice(done):
    def start_one_again(t, arrays):
        grid.node_ids += [99] * (t == done)

    strategy, grid = strategy_of(), Nodes(3, silo)
    with pytest.raises(RuntimeError, match=r"4 nodes are connected.* summed twice"):
        train(strategy, grid, evaluate_fn=start_one_again)
    assert (strategy.next_round, len(grid.sent)) == (done + 1, 3 * done)
    assert not strategy.rehearse(grid, zeros(), timeout=0).ok


def test_a_restarted_silos_old_id_is_waited_out():
    class Lingering(Nodes):
        def get_node_ids(self):
            return self.node_ids + [99] * (next(looks) < 2)

    looks, grid = itertools.count(), Lingering(3, silo)
    train(strategy_of(cohort_timeout=60), grid)
    assert {node for _, node in grid.sent} == {10, 11, 12}


def test_the_servers_memory_is_as_foretold_however_many_silos_there_are(caplog):
    def peak(silos):
        def on_push(link, messages):
            for message in messages:
                link.answer(message, protocol.write_sum(message, np.zeros(1_000_000)).content)

        link, strategy = Link(silos, on_push), strategy_of(records(2), min_available_nodes=silos)
        gc.disable()
        tracemalloc.start()
        try:
            messages = strategy.configure_train(1, model, ConfigRecord(), link.grid)
            held = tracemalloc.get_traced_memory()[0]
            tracemalloc.stop()
            replies = strategy.send_and_receive(link.grid, messages)
            link.grid.get_nodes()  # The uploads now lie in the SuperLink's store.
            tracemalloc.start()
            strategy.aggregate_train(1, replies)
            return held + tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
            gc.enable()

    model = zeros(1_000_000, np.float32)
    few, many = peak(2), peak(12)
    assert many < 1.05 * few
    (foretold,) = set(re.findall(r"about ([\d.]+) MB of memory", caplog.text))
    assert many == pytest.approx(1e6 * float(foretold), rel=0.25)


def test_a_rehearsal_asks_every_silo_and_gets_no_sum():
    def kept(message):
        replies.append(silo(message, lambda arrays: {"w": arrays["w"] - 1, "b": arrays["b"]}))
        return replies[-1]

    replies, strategy = [], strategy_of(min_available_nodes=7)
    report = strategy.rehearse(Nodes(7, kept), record(w=np.zeros(2), b=np.zeros(2)), timeout=0)
    assert report.ok
    assert "No node changed 'b'." in str(report)
    assert [len(r.content.array_records) for r in replies] == [0] * 7
    assert strategy.next_round == 1


@pytest.mark.parametrize("broken", [reply, lambda m: silo(m, lambda arrays: {"v": arrays["w"]})])
def test_a_rehearsal_with_a_broken_silo_is_not_ok(broken):
    assert not strategy_of().rehearse(Nodes(3, broken), zeros(), timeout=0).ok


def test_a_run_config_makes_a_record_plan():
    keys = {"rounds": 4, "population": 60, "cohort": 60, "delta": 1e-5, "clipping-norm": 1}
    keys |= {"participation": "sampled", "mechanism": "independent", "noise-multiplier": 0}
    keys["min-available-nodes"] = 3
    strategy = SiloDPFTRL.from_run_config({f"dpftrl.{key}": x for key, x in keys.items()})
    assert strategy.plan == records()


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        ({"clipping_norm": AdaptiveClipping()}, "AdaptiveClipping"),
        ({"private_metrics": {"loss": (0, 1)}}, "private_metrics"),
        ({"release_client_metrics": True}, "release_client_metrics"),
        ({"fraction_evaluate": 1.0}, "fraction_evaluate"),
        ({"num_sampled_clients": 3}, "num_sampled_clients"),
        ({"arrayrecord_key": "model"}, "arrayrecord_key"),
        ({"num_shares": 3}, r"num_shares. SecAgg\+"),
        ({"min_usable_replies": 0}, "min_usable_replies"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(arguments, name):
    with pytest.raises(ValueError, match=name):
        strategy_of(**arguments)


def test_each_strategy_refuses_a_plan_of_the_other_unit():
    with pytest.raises(ValueError, match='unit="node"'):
        strategy_of(plan_of())
    for build in (
        lambda plan: DPFTRL(plan, clipping_norm=1.0),
        numpy_clients.legacy_of,
        numpy_clients.secure_of,
    ):
        with pytest.raises(ValueError, match=r'unit="record".*SiloDPFTRL'):
            build(records())


@pytest.mark.parametrize("seed", [None, 0])
def test_the_statement_remembers_that_one_silo_once_had_a_seed(seed, tmp_path):
    def seeded_once(message):
        once = (message.metadata.dst_node_id, message.content["config"]["server-round"]) == (11, 2)
        return answer(message, ids=[], gradients=lambda *_: {}, seed=seed if once else None)

    train(strategy_of(state_dir=tmp_path), Nodes(3, seeded_once))
    resumed = strategy_of(state_dir=tmp_path)
    train(resumed, Nodes(3, seeded_once))
    assert ("A silo answered with a seed" in str(resumed.statement())) == (seed is not None)
