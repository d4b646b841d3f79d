"""A run that cannot learn is refused or stopped, and can go on once it is mended."""

import gc

import numpy as np
import pytest
from flwr.app import Error, Message

from fl_dpftrl import make_plan
from fl_dpftrl.silos import answer
from fl_dpftrl.strategies import (
    DPFTRL,
    AdaptiveClipping,
    CannotLearnError,
    LegacyDPFTRL,
    SiloDPFTRL,
    TooFewNodesError,
)
from tests.consortium.members import Members, flat_loss, toward_one
from tests.strategies.federation import Nodes, configure, plan_of, reply, train, zeros

BUDGET = {"epsilon": 2.0, "delta": 1e-5}
PEOPLE = 400
NODES = make_plan(rounds=24, population=600, cohort=100, **BUDGET)
RECORDS = make_plan(
    rounds=40, unit="record", population=3 * PEOPLE, cohort=120, mechanism="independent", **BUDGET
)


def of_nodes(plan=NODES, **options):
    return DPFTRL(plan, **{"clipping_norm": 1.0, "cohort_timeout": 0, "seed": 0} | options)


def of_silos(**options):
    return SiloDPFTRL(RECORDS, **{"min_available_nodes": 3, "cohort_timeout": 0} | options)


def silos(count=3, ids=None, gradients=toward_one):
    def silo(message):
        own = [f"{message.metadata.dst_node_id}-{n}" for n in range(PEOPLE)]
        return answer(message, ids=own if ids is None else ids, gradients=gradients)

    return Nodes(count, silo)


def fails(message):
    return Message(Error(2, "down"), reply_to=message)


def raises(arrays, rows):
    raise ZeroDivisionError


def test_ten_nodes_are_refused_before_anything_is_sent(tmp_path):
    plan, grid = make_plan(rounds=3, population=10, cohort=10, epsilon=8, delta=1e-5), Nodes(10)
    strategy = of_nodes(plan, state_dir=tmp_path)
    with pytest.raises(CannotLearnError, match=r"SiloDPFTRL.*more nodes.*larger epsilon"):
        train(strategy, grid, zeros(60_000))
    assert (grid.sent, strategy.privacy_spent().epsilon) == ([], 0)
    assert "cannot learn" in str(report := strategy.rehearse(grid, zeros(60_000)))
    assert not report.ok


def test_a_large_model_with_a_high_noise_ratio_is_let_train():
    strategy = of_nodes()
    assert NODES.rmse * np.sqrt(4e6) / (24 * 100) > 4
    assert configure(strategy, Nodes(600), zeros(4_000_000, np.float16))


def test_only_a_run_that_has_not_begun_is_judged(tmp_path):
    plan, options = plan_of(), {"num_sampled_clients": 2, "state_dir": tmp_path}
    train(of_nodes(plan, safeguards=False, **options), Nodes(4), zeros(1000), num_rounds=1)
    resumed = of_nodes(plan, **options)
    train(resumed, Nodes(4), zeros(1000))
    assert resumed.privacy_spent().num_releases == 6
    assert not resumed._run.order.released.notes.get("watch")  # It began without the count.


@pytest.mark.parametrize(
    "broken", [fails, reply, lambda m: reply(m, np.nan)], ids=["errors", "unchanged", "NaN"]
)
def test_broken_nodes_stop_the_run_and_it_goes_on_once_they_are_mended(broken, tmp_path):
    with pytest.raises(CannotLearnError, match=r"almost nobody.*errors, with NaN"):
        train(stopped := of_nodes(state_dir=tmp_path), Nodes(600, broken))
    assert stopped.privacy_spent().num_releases <= 10
    result = train(of_nodes(state_dir=tmp_path), Nodes(600, lambda m: reply(m, 0.1)))
    assert (result.arrays["w"].numpy() > 1).all()


def test_a_restart_without_a_mend_stops_again_and_safeguards_false_goes_on(tmp_path):
    for _ in range(2):
        with pytest.raises(CannotLearnError, match="almost nobody"):
            train(of_nodes(state_dir=tmp_path), Nodes(600, fails))
    train(last := of_nodes(state_dir=tmp_path, safeguards=False), Nodes(600, fails))
    assert last.privacy_spent().num_releases == 24


@pytest.mark.parametrize("norm", [None, 1.0])
@pytest.mark.parametrize(
    "broken",
    [{"gradients": raises}, {"gradients": flat_loss}, {"ids": []}, {"ids": ["p"] * PEOPLE}],
    ids=["raises", "constant loss", "empty", "one id"],
)
def test_silos_that_contribute_nothing_stop_the_run(broken, norm):
    with pytest.raises(CannotLearnError, match=r"almost nobody.*gradient raises"):
        train(strategy := of_silos(clipping_norm=norm), silos(**broken))
    assert strategy.privacy_spent().num_releases <= 10


def test_a_consortium_that_contributes_nothing_stops(tmp_path):
    members = Members(tmp_path, people=PEOPLE, gradients=flat_loss)
    with pytest.raises(CannotLearnError, match="almost nobody"):
        train(strategy := members.strategy(RECORDS, safeguards=True), members)
    assert strategy.privacy_spent().num_releases <= 10


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize(("rounds", "dtype"), [(1, np.float32), (3, np.float32), (3, np.float16)])
def test_a_model_that_is_not_finite_stops_the_run(rounds, dtype):
    plan = make_plan(rounds=rounds, population=300, cohort=100, **BUDGET)
    strategy = of_nodes(plan, server_learning_rate=1e3 * float(np.finfo(dtype).max))
    with pytest.raises(CannotLearnError, match="NaN or infinity after round 1"):
        train(strategy, Nodes(300, lambda m: reply(m, 0.1)), zeros(4, dtype))


def test_a_run_too_noisy_to_find_its_norm_is_refused():
    plan, grid = make_plan(rounds=2, population=16, cohort=8, **BUDGET), Nodes(16)
    with pytest.raises(CannotLearnError, match=r"SiloDPFTRL.*Give a clipping_norm"):
        train(of_nodes(plan, clipping_norm=None), grid)
    assert not grid.sent


def test_a_run_that_has_not_found_its_norm_by_half_time_stops():
    plan = make_plan(rounds=8, population=160, cohort=20, **BUDGET)

    def far_apart(message):
        return reply(message, np.exp(message.metadata.dst_node_id % 40 - 20.0))

    with pytest.raises(CannotLearnError, match="after round 5, because the noise still hides"):
        train(of_nodes(plan, clipping_norm=None), Nodes(160, far_apart))


def test_a_run_needs_most_of_its_silos_unless_it_is_told_otherwise(tmp_path):
    train(of_silos(state_dir=tmp_path), silos(), num_rounds=1)
    train(of_silos(state_dir=tmp_path, full_cohort_timeout=0), silos(2), num_rounds=2)
    with pytest.raises(TooFewNodesError):
        train(of_silos(state_dir=tmp_path), silos(1), num_rounds=3)
    train(told := of_silos(state_dir=tmp_path, min_cohort=1), silos(1), num_rounds=3)
    assert told.privacy_spent().num_releases == 3


def test_a_round_needs_usable_replies_from_most_silos():
    good = silos().answer
    grid = Nodes(3, lambda m: (good if m.metadata.dst_node_id == 10 else fails)(m))
    with pytest.raises(RuntimeError, match="1 usable replies where min_usable_replies=2"):
        train(strategy := of_silos(), grid)
    assert strategy.privacy_spent().epsilon == 0


def test_a_rehearsal_fails_when_a_silo_is_missing():
    report = of_silos().rehearse(silos(2), zeros())
    assert not report.ok
    assert "Connect the other silos" in str(report)


@pytest.mark.parametrize(
    ("kind", "argument", "replacement"),
    [
        (DPFTRL, "fraction_train", "population= and cohort="),
        (DPFTRL, "min_evaluate_nodes", "strategy.score"),
        (DPFTRL, "train_metrics_aggr_fn", "private_metrics"),
        (LegacyDPFTRL, "fraction_fit", "population= and cohort="),
        (LegacyDPFTRL, "min_available_clients", "min_available_nodes"),
    ],
)
def test_an_argument_of_fedavg_names_its_replacement(kind, argument, replacement):
    with pytest.raises(TypeError, match=f"no argument {argument}.*{replacement}"):
        kind(NODES, **{argument: 1})


@pytest.mark.parametrize("rounds", [1, 2])
def test_a_loop_that_ends_short_of_the_plan_is_told_so(rounds, caplog):
    gc.collect()
    caplog.clear()
    strategy = of_nodes(make_plan(rounds=2, population=200, cohort=100, **BUDGET))
    grid = Nodes(200)
    for t in range(1, rounds + 1):
        strategy.aggregate_train(t, [reply(m, 0.1) for m in configure(strategy, grid)])
    del strategy
    gc.collect()
    assert ("loop ended after round 1 of 2" in caplog.text) == (rounds == 1)


def test_the_count_leaves_the_update_room_beside_large_shares_of_the_users():
    options = {"private_metrics": {"loss": (0, 1)}, "private_metrics_share": 0.5}
    options |= {"clipping_norm": AdaptiveClipping(budget_share=0.2), "num_sampled_clients": 80}
    strategy = of_nodes(plan_of(100, 5, "independent"), **options)
    train(strategy, Nodes(400), num_rounds=1)
    assert strategy.next_round == 2
