"""Flower's real SecAgg+ protocol, with its real keys, shares and masks."""

import numpy as np
import pytest
from flwr.app import ConfigRecord, Error, Message
from flwr.client.mod import secaggplus_mod
from flwr.common import bytes_to_ndarray, ndarray_to_bytes
from flwr.server.workflow import SecAggPlusWorkflow

from fl_dpftrl.strategies import AdaptiveClipping, TooFewNodesError, secagg_dpftrl_mod
from tests.strategies.covariance import implied_mu, planned_mu
from tests.strategies.federation import flat, noiseless, plan_of
from tests.strategies.numpy_clients import (
    Clients,
    Models,
    learn,
    legacy_of,
    secure_clients,
    secure_of,
    serve,
    stage_of,
    work,
)

STAGES = ["setup", "share_keys", "collect_masked_vectors", "unmask"]
COLLECT = STAGES[2]


def dropping(nodes, stage=None):
    """A network that loses these nodes' messages at one stage. None is a plain round's."""

    def network(message, deliver):
        lost = message.metadata.dst_node_id in nodes and stage_of(message) == stage
        return [] if lost else [deliver(message)]

    return network


def changing(stage, change):
    """A network that hands node 10's SecAgg+ record at one stage to `change`."""

    def network(message, deliver):
        reply = deliver(message)
        if message.metadata.dst_node_id == 10 and stage_of(message) == stage:
            change(reply.content["secaggplus_configs"])
        return [reply]

    return network


def plain_round(lost):
    """The model after one plain round of nodes 10 to 12, without the updates of `lost`."""
    strategy = legacy_of(plan_of(1, 1), num_sampled_clients=3, seed=0)
    work(strategy, Clients(3, learn, network=dropping(lost)))
    return pytest.approx(flat(strategy.arrays), abs=1e-7)


def secure_round(fit=learn, **options):
    strategy = secure_of(plan_of(1, 1), seed=0)
    work(strategy, secure_clients(3, fit, **options))
    assert strategy.next_round == 2
    return flat(strategy.arrays)


def test_rounds_with_a_dropout_match_the_plain_path():
    model = [np.zeros((3, 2), np.float32), np.array(7), np.full(2, 30.0), np.array(20.0)]
    options = {
        "num_sampled_clients": 5,
        "clipping_norm": AdaptiveClipping(initial=6.0),
        "private_metrics": {"loss": (0, 5)},
        "frozen_keys": ["2"],
        "server_momentum": 0.9,
        "seed": 1,
    }

    plain, secure = Models(), Models()
    plan = plan_of(3, 1, epsilon=50.0)
    strategy = legacy_of(plan, model, evaluate_fn=plain, **options)
    expected = work(strategy, Clients(5, learn, network=dropping({12})))
    strategy = secure_of(plan, model, evaluate_fn=secure, **options)
    history = work(strategy, secure_clients(5, learn, network=dropping({12}, COLLECT)))

    np.testing.assert_allclose(secure, plain, atol=1e-5)
    assert history.metrics_distributed_fit.keys() == {"loss", "clipping-norm"}
    for name, values in history.metrics_distributed_fit.items():
        np.testing.assert_allclose(values, expected.metrics_distributed_fit[name], atol=1e-6)


def test_the_noise_implies_the_plans_mu_although_a_round_aborts():
    def network(message, deliver):
        lost = message.metadata.group_id == "2" and stage_of(message) == COLLECT
        return [] if lost else [deliver(message)]

    plan, models = plan_of(4, 2), Models()
    strategy = secure_of(plan, [np.zeros(40_000)], clipping_norm=5.0, evaluate_fn=models, seed=0)
    work(strategy, secure_clients(6, network=network))
    noise = np.diff(models, axis=0) * 3 / 5.0
    assert implied_mu(noise, plan) == pytest.approx(planned_mu(plan), rel=0.02)


def test_one_node_moves_the_sum_by_at_most_the_clipping_norm():
    """A nominal cohort this large leaves few levels, so the rounding is far above float error."""
    size, cohort = 10_000, 2**21

    def fit(node, arrays, config):
        return [arrays[0] + 1e30 * (node == 10)], 10**9, {}

    strategy = secure_of(
        noiseless(),
        [np.zeros(size)],
        clipping_norm=20.0,
        num_sampled_clients=cohort,
        min_cohort=3,
        min_available_nodes=3,
    )
    work(strategy, secure_clients(3, fit))
    assert 0.7 * 20 < np.linalg.norm(flat(strategy.arrays) * cohort) <= 20


@pytest.mark.parametrize("stage", STAGES)
def test_a_dropout_counts_as_zero_unless_its_vector_had_arrived(stage):
    lost = set() if stage == "unmask" else {10}
    assert secure_round(network=dropping({10}, stage)) == plain_round(lost)


@pytest.mark.parametrize("stage", STAGES[:2])
@pytest.mark.parametrize("gone", [{10, 11}, {10, 11, 12}])
def test_a_round_that_fails_before_anyone_trains_is_not_spent(stage, gone):
    strategy, grid = secure_of(plan_of(1, 1)), secure_clients(3, network=dropping(gone, stage))
    with pytest.raises(TooFewNodesError, match="not spent"):
        work(strategy, grid)
    assert (strategy.next_round, grid.fitted) == (1, [])


def test_a_round_whose_key_setup_fails_once_runs_again():
    lost = [10, 11, 12]

    def network(message, deliver):
        return [] if lost and lost.pop() else [deliver(message)]

    assert secure_round(network=network) == plain_round(set())


def test_too_few_nodes_for_secagg_pass_as_an_empty_round_on_request():
    strategy = secure_of(plan_of(1, 1), seed=0, min_cohort=0, min_available_nodes=0)
    work(strategy, grid := secure_clients(1, learn))
    assert not grid.sent
    assert flat(strategy.arrays) == plain_round({10, 11, 12})


def test_min_usable_replies_counts_nodes_whose_training_failed():
    strategy = secure_of(plan_of(1, 1), min_usable_replies=1)
    with pytest.raises(RuntimeError, match="has 0 usable replies"):
        work(strategy, secure_clients(3, _raise))
    assert strategy.next_round == 1


@pytest.mark.parametrize("stage", STAGES[2:])
def test_an_aborted_last_round_is_committed_as_noise_alone(stage, tmp_path, caplog):
    models = Models()
    strategy = secure_of(plan_of(1, 1), seed=0, state_dir=tmp_path, evaluate_fn=models)
    work(strategy, secure_clients(3, learn, network=dropping({10, 11}, stage)))
    assert models[-1] == plain_round({10, 11, 12})
    assert "aborted round 1" in caplog.text

    again, grid = secure_of(plan_of(1, 1), seed=0, state_dir=tmp_path), secure_clients(3)
    work(again, grid)
    assert not grid.sent
    assert flat(again.arrays).tolist() == models[-1].tolist()


def _shifted(where, by):
    def change(record):
        weight, vector = map(bytes_to_ndarray, record["masked_params"])
        vector[where] += by
        record["masked_params"] = [ndarray_to_bytes(weight), ndarray_to_bytes(vector)]

    return change


@pytest.mark.parametrize(
    ("stage", "change"),
    [
        (COLLECT, lambda record: record.update({"masked_params": [b"text"]})),
        (COLLECT, _shifted(slice(None), -12345)),
        (COLLECT, _shifted(0, 2**31 + 2**28)),
        ("unmask", ConfigRecord.clear),
    ],
)
def test_a_malformed_reply_aborts_the_round_and_not_the_run(stage, change):
    assert secure_round(network=changing(stage, change)) == plain_round({10, 11, 12})


def test_a_malformed_key_spends_nothing():
    with pytest.raises(TooFewNodesError, match="a reply was malformed"):
        secure_round(network=changing("setup", ConfigRecord.clear))


def test_repeated_replies_count_once():
    assert secure_round(network=lambda m, deliver: [deliver(m)] * 2) == plain_round(set())


def test_a_grid_that_fails_stops_the_run_and_spends_nothing(tmp_path):
    def network(message, deliver):
        raise ConnectionError

    strategy = secure_of(plan_of(1, 1), state_dir=tmp_path)
    with pytest.raises(ConnectionError):
        work(strategy, secure_clients(3, network=network))
    assert strategy.next_round == 1
    work(secure_of(plan_of(1, 1), state_dir=tmp_path), secure_clients(3), rounds=0)  # Unlocked.


def _raise(*_):
    raise OSError("a patient's name")


def _nan(node, arrays, config):
    return [arrays[0] + np.nan], 1, {}


def test_nodes_whose_training_fails_send_zeros_and_look_like_the_others():
    def fit(node, *arguments):
        return {10: _raise, 11: _nan, 12: learn}[node](node, *arguments)

    strategy, grid = secure_of(plan_of(1, 1), seed=0), secure_clients(3, fit)
    history = work(strategy, grid)

    assert flat(strategy.arrays) == plain_round({10, 11})
    assert not any(vars(history).values())
    collected = [reply.content for reply in grid.replies if "fitres.status" in reply.content]
    for content in collected:
        assert len(content.pop("secaggplus_configs")["masked_params"]) == 2
    assert len(collected) == 3
    assert collected[0] == collected[1] == collected[2]


def test_an_error_reply_from_an_inner_mod_becomes_zeros(caplog):
    def refuse(message, context, call_next):
        return Message(Error(1, "no"), reply_to=message)

    assert secure_round(mods=[secagg_dpftrl_mod, refuse]) == plain_round({10, 11, 12})
    assert "no usable reply" in caplog.text
    assert "aborted" not in caplog.text


def test_users_may_opt_in_to_clients_metrics():
    strategy = secure_of(noiseless(), release_client_metrics=True, fraction_evaluate=1.0)
    history = work(strategy, secure_clients(3, learn))
    assert history.metrics_distributed_fit == {"loss": [(1, pytest.approx((11 + 2 * 12) / 33))]}
    assert history.metrics_distributed == {"accuracy": [(1, 0.5)]}


def test_a_node_with_only_flowers_mod_is_left_out_before_it_trains(caplog):
    def mods(node):
        return [secaggplus_mod if node == 10 else secagg_dpftrl_mod]

    strategy, grid = secure_of(plan_of(1, 1), seed=0), Clients(3, learn, mods)
    work(strategy, grid)
    assert flat(strategy.arrays) == plain_round({10})
    assert grid.cohorts() == {1: {11, 12}}
    assert "node 10: 'it does not run secagg_dpftrl_mod" in caplog.text


@pytest.mark.parametrize("mods", [[], [secaggplus_mod], [secaggplus_mod, secagg_dpftrl_mod]])
def test_a_cohort_without_our_mod_is_refused_and_spends_nothing(mods):
    strategy, grid = secure_of(plan_of(1, 1)), Clients(3, mods=mods)
    with pytest.raises(RuntimeError, match="No node of the cohort runs secagg_dpftrl_mod"):
        work(strategy, grid)
    assert strategy.next_round == 1
    assert not grid.fitted


def test_a_threshold_that_the_cohort_cannot_meet_spends_nothing():
    strategy = secure_of(plan_of(1, 1), num_shares=5, reconstruction_threshold=4)
    with pytest.raises(RuntimeError, match=r"asks for 4 shares .* a key has 3"):
        work(strategy, secure_clients(3))
    assert strategy.next_round == 1


@pytest.mark.parametrize(
    "loop", [serve, lambda *run: work(*run, fit_workflow=SecAggPlusWorkflow(3, 2))]
)
def test_flowers_own_loops_are_refused_before_anything_is_sent(loop):
    grid = secure_clients(6)
    with pytest.raises(RuntimeError, match=r"strategy\.fit_workflow"):
        loop(secure_of(), grid)
    assert not grid.sent


def test_more_rounds_than_the_plan_has_are_refused_before_anything_is_sent():
    grid = secure_clients(6)
    with pytest.raises(ValueError, match="num_rounds must be a whole number from 1 to 6"):
        work(secure_of(), grid, rounds=7)
    assert not grid.sent


@pytest.mark.parametrize("fit_workflow", [None, SecAggPlusWorkflow(3, 2)])
def test_the_mod_does_not_train_for_another_server(fit_workflow):
    grid = secure_clients(3)
    work(legacy_of(plan_of(1, 1), num_sampled_clients=3), grid, fit_workflow=fit_workflow)
    assert not grid.fitted


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"max_weight": 1000}, "max_weight. The bound"),
        ({"clipping_range": 8.0}, "clipping_range. The bound"),
        ({"quantization_range": 2**22}, "quantization_range. The bound"),
        ({"modulus_range": 2**32}, "modulus_range. The bound"),
        ({"min_cohort": 1}, "two nodes"),
        ({"num_sampled_clients": 2**28}, "rounding could take more than 50%"),
        ({"num_sampled_clients": 2**32}, "0 levels"),
        ({"num_sampled_clients": 9, "num_shares": 4}, "num_shares must be odd"),
        ({"num_shares": 2}, "num_shares"),
        ({"num_shares": 3.0}, "num_shares"),
        ({"reconstruction_threshold": 1}, "would mean 100%"),
        ({"num_shares": 1}, "would mean 100%"),
        ({"reconstruction_threshold": 0}, "reconstruction_threshold"),
        ({"reconstruction_threshold": 3}, "reconstruction_threshold"),
        ({"timeout": float("nan")}, "timeout"),
    ],
)
def test_settings_that_would_break_the_bound_or_every_round_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        secure_of(**arguments)


def test_the_statement_says_what_rests_on_the_clients():
    added = set(secure_of().statement()["assumptions"]) - set(
        legacy_of().statement()["assumptions"]
    )
    assert any("rests on the clients" in sentence for sentence in added)
    assert any("Dropouts and aborts do not depend" in sentence for sentence in added)
    assert "missing" not in secure_of().statement()["adjacency"]
    assert "still takes part" in secure_of().statement()["adjacency"]


@pytest.mark.parametrize("stage", STAGES)
def test_a_stage_that_flower_has_renamed_is_refused_before_any_message(monkeypatch, stage):
    monkeypatch.delattr(SecAggPlusWorkflow, f"{stage}_stage")
    strategy, sent = secure_of(plan_of(1, 1)), []
    with pytest.raises(RuntimeError, match=f"needs: {stage}_stage"):
        work(strategy, secure_clients(3, learn, network=lambda message, _: sent.append(message)))
    assert (strategy.next_round, sent) == (1, [])
