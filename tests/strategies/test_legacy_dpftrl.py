import numpy as np
import pytest
from flwr.client.mod import adaptiveclipping_mod, fixedclipping_mod, secaggplus_mod
from flwr.common import Code, FitRes, Parameters, Status, ndarrays_to_parameters
from flwr.proto.node_pb2 import NodeInfo
from flwr.server import SimpleClientManager
from flwr.server.compat.grid_client_proxy import GridClientProxy
from flwr.server.superlink.fleet.grpc_bidi.grpc_client_proxy import GrpcClientProxy
from flwr.server.workflow import SecAggPlusWorkflow

from fl_dpftrl.strategies import AdaptiveClipping, LegacyDPFTRL
from tests.strategies import federation
from tests.strategies.covariance import implied_mu, planned_mu
from tests.strategies.federation import flat, noiseless, plan_of
from tests.strategies.numpy_clients import Clients, Models, learn, legacy_of, serve, work

both_loops = pytest.mark.parametrize("loop", [serve, work])


def result_of(*arrays, num_examples=1):
    return FitRes(Status(Code.OK, ""), ndarrays_to_parameters(list(arrays)), num_examples, {})


def manager_of(proxies):
    manager = SimpleClientManager()
    for proxy in proxies:
        manager.register(proxy)
    return manager


def open_round(strategy, count):
    """Open round 1 by hand. Returns the chosen proxies, and the others."""
    grid = Clients(count)
    manager = manager_of(GridClientProxy(node, grid, 1) for node in grid.node_ids)
    instructions = strategy.configure_fit(1, strategy.initialize_parameters(manager), manager)
    chosen = [proxy for proxy, _ in instructions]
    return chosen, [proxy for proxy in manager.all().values() if proxy not in chosen]


@both_loops
def test_with_a_seed_it_trains_as_the_message_api_does(loop):
    options = {
        "clipping_norm": AdaptiveClipping(),
        "private_metrics": {"loss": (0, 5)},
        "server_optimizer": "adam",
        "seed": 1,
    }
    modern = federation.strategy_of(**options)
    result = federation.train(modern, federation.Nodes(6, federation.learn))

    strategy = legacy_of(**options)
    history = loop(strategy, Clients(6, learn))

    np.testing.assert_allclose(flat(strategy.arrays), flat(result.arrays), rtol=1e-9)
    for name in ("loss", "clipping-norm"):
        expected = {t: metrics[name] for t, metrics in result.train_metrics_clientapp.items()}
        assert dict(history.metrics_distributed_fit[name]) == pytest.approx(expected)
    assert strategy.privacy_spent() == modern.privacy_spent()


@pytest.mark.parametrize("mechanism", ["independent", "blt"])
def test_the_noise_implies_the_plans_mu(mechanism):
    plan, models = plan_of(mechanism=mechanism), Models()
    strategy = legacy_of(plan, [np.zeros(40_000)], clipping_norm=3.0, evaluate_fn=models, seed=0)
    serve(strategy, Clients(4))
    noise = np.diff(models, axis=0) * 2 / 3.0
    assert implied_mu(noise, plan) == pytest.approx(planned_mu(plan), rel=0.02)


@pytest.mark.parametrize(
    ("results", "moved"),
    [
        ([result_of(np.full(4, 1e30), num_examples=10**9)], 1),
        ([result_of(np.full(4, 9.0)), result_of(np.full(4, 9.0))], 1),
        ([result_of(np.full(4, np.nan)), result_of(np.full(4, 9.0))], 0),
        ([result_of(np.full(4, np.inf))], 0),
        ([result_of(np.ones(1))], 0),
        ([result_of(np.ones(4), np.ones(4))], 0),
        ([result_of(np.ones(4, int))], 0),
        ([result_of()], 0),
        ([FitRes(Status(Code.OK, ""), Parameters([b"text"], ""), 1, {})], 0),
    ],
)
def test_one_node_moves_the_sum_by_at_most_the_clipping_norm(results, moved):
    strategy = legacy_of(noiseless(), clipping_norm=0.5)
    (one, other), (not_chosen,) = open_round(strategy, 3)
    honest = np.array([0.1, 0.2, 0, 0])
    replies = [(other, result_of(honest)), (not_chosen, result_of(np.ones(4)))]
    strategy.aggregate_fit(1, replies + [(one, result) for result in results], [])
    assert np.linalg.norm(2 * flat(strategy.arrays) - honest) == pytest.approx(0.5 * moved, 1e-6)


def test_a_round_is_released_once_and_takes_no_results_of_another_round():
    strategy = legacy_of(min_available_nodes=2)
    (one, _), _ = open_round(strategy, 2)
    results = [(one, result_of(np.ones(4)))]
    with pytest.raises(RuntimeError, match="Round 2 is not open"):
        strategy.aggregate_fit(2, results, [])
    strategy.aggregate_fit(1, results, [])
    with pytest.raises(RuntimeError, match="Round 1 is not open"):
        strategy.aggregate_fit(1, results, [])


@both_loops
def test_clients_that_fail_count_as_zero_and_still_wait_their_turn(loop, caplog):
    def fail(*_):
        raise OSError("no data\nhere")

    failing, idle = Clients(5, fail), Clients(5)
    one, other = legacy_of(seed=2), legacy_of(seed=2)
    loop(one, failing)
    loop(other, idle)

    assert flat(one.arrays).tolist() == flat(other.arrays).tolist()
    cohorts = failing.cohorts()
    assert cohorts == idle.cohorts()
    assert not any(cohorts[t] & cohorts[t + 1] for t in range(1, 6))
    assert "no usable reply" in caplog.text
    assert "no data" in caplog.text


@both_loops
def test_the_history_holds_nothing_that_is_not_covered(loop):
    grid = Clients(4, learn)
    history = loop(legacy_of(), grid)
    assert not any(vars(history).values())
    assert {message.metadata.message_type for message in grid.sent} == {"train"}


@both_loops
def test_users_may_opt_in_to_clients_metrics(loop):
    strategy = legacy_of(
        noiseless(),
        release_client_metrics=True,
        fraction_evaluate=1.0,
        on_evaluate_config_fn=lambda t: {"round": t},
    )
    history = loop(strategy, Clients(2, learn))
    assert history.metrics_distributed_fit == {"loss": [(1, pytest.approx(11 / 21))]}
    assert history.losses_distributed == [(1, pytest.approx((100 + 121) / 21))]
    assert history.metrics_distributed == {"accuracy": [(1, 0.5)], "round": [(1, 1)]}
    assert sum("without noise" in line for line in strategy.statement()["not_covered"]) == 2


def test_aggregation_functions_get_what_fedavg_gives_them():
    def examples(reports):
        return {"examples": sum(count for count, _ in reports)}

    strategy = legacy_of(
        noiseless(),
        release_client_metrics=True,
        fit_metrics_aggregation_fn=examples,
        fraction_evaluate=1.0,
        evaluate_metrics_aggregation_fn=examples,
    )
    history = serve(strategy, Clients(2, learn))
    assert history.metrics_distributed_fit == {"examples": [(1, 2100)]}
    assert history.metrics_distributed == {"examples": [(1, 21)]}


def test_the_fit_config_reaches_the_clients_and_cannot_change_the_norm():
    grid = Clients(2)
    strategy = legacy_of(noiseless(2), on_fit_config_fn=lambda t: {"t": t, "clipping_norm": 9.0})
    serve(strategy, grid)
    assert [(c["t"], c["clipping_norm"]) for _, c in grid.fitted] == [(1, 1)] * 2 + [(2, 1)] * 2


@pytest.mark.parametrize(
    ("mod", "norm"), [(fixedclipping_mod, 0.1), (adaptiveclipping_mod, AdaptiveClipping())]
)
def test_flowers_clipping_mods_change_nothing(mod, norm):
    with_mod, without = (legacy_of(noiseless(6), clipping_norm=norm, seed=3) for _ in range(2))
    serve(with_mod, Clients(4, learn, [mod]))
    serve(without, Clients(4, learn))
    assert np.linalg.norm(flat(without.arrays)) > 0.1
    np.testing.assert_allclose(flat(with_mod.arrays), flat(without.arrays), atol=1e-5)


def test_integer_frozen_and_scalar_arrays():
    model = [np.zeros(2, np.float32), np.array(7), np.full(2, 3.0), np.array(0.0)]
    strategy = legacy_of(noiseless(), model, frozen_keys=["2"], clipping_norm=3**0.5 / 2)
    serve(strategy, Clients(2, lambda _, arrays, __: ([np.array(x + 1) for x in arrays], 1, {})))
    arrays = strategy.arrays.to_numpy_ndarrays()
    assert [(x.dtype, x.shape) for x in arrays] == [(x.dtype, x.shape) for x in model]
    assert flat(strategy.arrays) == pytest.approx([0.5, 0.5, 7, 3, 3, 0.5], 1e-6)


@both_loops
def test_a_new_strategy_goes_on_from_the_last_commit(loop, tmp_path):
    options = {"seed": 4, "server_momentum": 0.9, "fraction_evaluate": 0.5}
    unbroken = legacy_of(**options)
    loop(unbroken, Clients(4, learn))

    def config(server_round):
        if server_round == 4:
            raise KeyboardInterrupt
        return {}

    first = legacy_of(**options, state_dir=tmp_path, on_fit_config_fn=config)
    with pytest.raises(KeyboardInterrupt):
        loop(first, Clients(4, learn))
    grid = Clients(4, learn)
    second = legacy_of(**options, state_dir=tmp_path, evaluate_fn=Models())
    history = loop(second, grid)

    assert {message.metadata.group_id for message in grid.sent} == {"4", "5", "6"}
    assert [t for t, _ in history.losses_centralized] == [3, 4, 5, 6]
    np.testing.assert_allclose(flat(second.arrays), flat(unbroken.arrays), rtol=1e-9)

    grid, models = Clients(4), Models()
    third = legacy_of(**options, state_dir=tmp_path, evaluate_fn=models)
    loop(third, grid)
    assert not grid.sent
    assert np.array_equal(models, [flat(second.arrays)])
    assert third.privacy_spent() == unbroken.privacy_spent()


def test_a_folder_that_is_in_use_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("fl_dpftrl.files.lock.WAIT_SECONDS", 0)
    first, grid = legacy_of(state_dir=tmp_path), Clients(4)
    serve(first, Clients(4), rounds=1)
    with pytest.raises(RuntimeError, match="in use"):
        serve(legacy_of(state_dir=tmp_path), grid)
    assert not grid.sent


@both_loops
def test_a_round_past_the_plan_is_refused_before_it_is_sent(loop):
    strategy, grid = legacy_of(plan_of(2, 1)), Clients(2)
    with pytest.raises(ValueError, match="budget ends with round 2"):
        loop(strategy, grid, rounds=3)
    assert len(grid.sent) == 4
    assert strategy.next_round == 3


@both_loops
def test_too_few_nodes_spend_nothing_and_the_same_strategy_goes_on(loop):
    strategy, grid = legacy_of(min_available_nodes=2), Clients(2)
    with pytest.raises(RuntimeError, match="Round 2 needs min_cohort"):
        loop(strategy, grid)
    assert strategy.next_round == 2

    grid.node_ids += [12, 13]
    loop(strategy, grid)
    assert len(grid.sent) == 12
    assert grid.cohorts()[2] == {12, 13}


def test_a_node_is_known_by_its_public_key():
    class Renamed(Clients):
        def get_nodes(self):
            return [NodeInfo(node_id=n, public_key=bytes([n % 2 + 1])) for n in self.node_ids]

    strategy, grid = legacy_of(min_available_nodes=2), Renamed(2)
    serve(strategy, grid, rounds=1)
    grid.node_ids = [20, 21]
    with pytest.raises(RuntimeError, match="allows 0 of them"):
        serve(strategy, grid)


def test_clients_of_start_server_are_known_by_name():
    strategy = legacy_of(noiseless(2, 2))
    manager = manager_of(GrpcClientProxy(name, None) for name in "abcd")
    parameters, names = strategy.initialize_parameters(manager), []
    for t in (1, 2):
        chosen = [proxy for proxy, _ in strategy.configure_fit(t, parameters, manager)]
        results = [(proxy, result_of(np.full(4, 0.25 * t))) for proxy in chosen]
        parameters, _ = strategy.aggregate_fit(t, results, [])
        names += [proxy.cid for proxy in chosen]
    assert sorted(names) == list("abcd")
    assert flat(strategy.arrays) == pytest.approx([0.5] * 4)


def test_flowers_bare_secure_aggregation_is_refused_and_releases_nothing():
    strategy = legacy_of(plan_of(1, 1), num_sampled_clients=3)
    with pytest.raises(RuntimeError, match="Use SecAggDPFTRL"):
        work(strategy, Clients(3, mods=[secaggplus_mod]), fit_workflow=SecAggPlusWorkflow(3, 2))
    assert strategy.next_round == 1
    assert not flat(strategy.arrays).any()


@pytest.mark.parametrize(
    "arguments",
    [
        {"initial_parameters": None},
        {"initial_parameters": [np.zeros(4)]},
        {"fit_metrics_aggregation_fn": dict},
        {"evaluate_metrics_aggregation_fn": dict},
        {"on_fit_config_fn": {"epochs": 1}},
        {"evaluate_fn": 1},
        {"clipping_norm": -1},
    ],
)
def test_a_bad_argument_is_refused_by_name(arguments):
    with pytest.raises(ValueError, match=f"^{next(iter(arguments))}"):
        legacy_of(**arguments)


def test_it_is_built_from_a_run_config():
    run_config = {"num-server-rounds": 2, "epsilon": 3.0, "delta": 1e-5}
    run_config |= {"clipping-norm": 1.0, "num-sampled-clients": 2}
    initial = ndarrays_to_parameters([np.zeros(4)])
    run_config = {f"dpftrl.{key}": value for key, value in run_config.items()}
    strategy = LegacyDPFTRL.from_run_config(run_config, initial_parameters=initial)
    serve(strategy, Clients(4))
    assert strategy.privacy_spent().epsilon == pytest.approx(3.0, 1e-3)
