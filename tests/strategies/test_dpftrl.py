"""The round loop, the model's form, and what reaches the Result."""

import copy
import inspect
import math
import os
import pickle

import ml_dtypes
import numpy as np
import pytest
from flwr.app import ArrayRecord, ConfigRecord, Context, Error, Message, RecordDict
from flwr.clientapp.mod import adaptiveclipping_mod, fixedclipping_mod
from flwr.serverapp import PrivacySpent
from flwr.serverapp.strategy import Strategy

from fl_dpftrl.strategies import DPFTRL, AdaptiveClipping
from tests.strategies.federation import (
    Nodes,
    configure,
    flat,
    learn,
    models_of,
    noiseless,
    plan_of,
    record,
    reply,
    reply_with,
    strategy_of,
    train,
    values,
    zeros,
)


def test_start_our_own_loop_and_flowers_loop_give_the_same_model():
    ours, own, flowers = (strategy_of(seed=2, server_momentum=0.9) for _ in range(3))
    expected = flat(train(ours, Nodes(6, learn)).arrays).tolist()
    grid, arrays = Nodes(6, learn), zeros()
    for t in range(1, 7):
        messages = own.configure_train(t, arrays, ConfigRecord(), grid)
        arrays, _ = own.aggregate_train(t, grid.send_and_receive(messages))
    assert flat(arrays).tolist() == expected
    assert flat(Strategy.start(flowers, Nodes(6, learn), zeros(), 6).arrays).tolist() == expected
    assert isinstance(ours.privacy_spent(), PrivacySpent)
    assert [*inspect.signature(DPFTRL.start).parameters] == [
        *inspect.signature(Strategy.start).parameters
    ]


def test_a_users_loop_may_change_the_model_between_rounds():
    strategy, grid = strategy_of(noiseless(2)), Nodes(2)
    strategy.aggregate_train(1, [reply(m, 0.25) for m in configure(strategy, grid)])
    messages = configure(strategy, grid, record(w=np.full(4, 5.0)))
    arrays, _ = strategy.aggregate_train(2, [reply(m, 0.25) for m in messages])
    assert flat(arrays).tolist() == [5.25] * 4


def test_a_round_is_released_once():
    strategy, grid = strategy_of(), Nodes(4)
    with pytest.raises(RuntimeError, match="not open"):
        strategy.aggregate_train(1, [])
    replies = [reply(message) for message in configure(strategy, grid)]
    with pytest.raises(RuntimeError, match="not open"):
        strategy.aggregate_train(2, replies)
    strategy.aggregate_train(1, replies)
    with pytest.raises(RuntimeError, match="not open"):
        strategy.aggregate_train(1, replies)
    for other in (0, 1, 3):
        with pytest.raises(ValueError, match="once and in order"):
            strategy.configure_train(other, zeros(), ConfigRecord(), grid)


def test_a_round_that_was_run_again_meanwhile_is_not_released_a_second_time():
    strategy, grid = strategy_of(), Nodes(4)
    configure(strategy, grid)

    def slow_replies():
        configure(strategy, grid)
        strategy.aggregate_train(1, [])
        yield from ()

    with pytest.raises(RuntimeError, match="out of date"):
        strategy.aggregate_train(1, slow_replies())
    assert strategy.next_round == 2


def test_a_round_that_released_nothing_runs_again_and_ignores_the_first_attempt():
    strategy, grid = strategy_of(noiseless()), Nodes(50)
    first, second = configure(strategy, grid), configure(strategy, grid)
    assert [m.metadata.dst_node_id for m in first] == [m.metadata.dst_node_id for m in second]
    late, timely = [reply(m, 0.5) for m in first], [reply(m, 0.25) for m in second]
    assert flat(strategy.aggregate_train(1, late + timely)[0]).tolist() == [0.25] * 4


def test_a_round_whose_messages_could_not_be_made_takes_no_replies():
    strategy, grid = strategy_of(), Nodes(4)
    earlier = [reply(message) for message in configure(strategy, grid)]
    with pytest.raises(TypeError):
        strategy.configure_train(1, zeros(), {"not allowed": None}, grid)
    with pytest.raises(RuntimeError, match="not open"):
        strategy.aggregate_train(1, earlier)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_started_strategy_cannot_go_on_in_a_copy_or_a_fork():
    strategy = copy.deepcopy(strategy_of())
    configure(strategy, Nodes(4))
    for duplicate in (copy.copy, copy.deepcopy, pickle.dumps):
        with pytest.raises(TypeError, match="secret noise"):
            duplicate(strategy)
    if not (child := os.fork()):
        try:
            strategy.aggregate_train(1, [])
        except RuntimeError:
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


def test_the_budget_ends_before_anything_is_sent():
    strategy, grid = strategy_of(), Nodes(4)
    with pytest.raises(ValueError, match=r"num_rounds .* to 6, and is 7"):
        train(strategy, grid, num_rounds=7)
    assert grid.sent == []
    final = train(strategy, grid).arrays
    with pytest.raises(ValueError, match="budget ends with round 6"):
        configure(strategy, grid)
    assert flat(train(strategy, grid).arrays).tolist() == flat(final).tolist()
    assert len(grid.sent) == 12


def test_a_run_that_is_interrupted_inside_a_release_does_not_start_its_budget_again(monkeypatch):
    strategy, grid = strategy_of(), Nodes(4)
    train(strategy, grid, num_rounds=2)

    def interrupt(*arguments):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr("fl_dpftrl.aggregation.optimizers.Optimizer.step", interrupt)
        with pytest.raises(KeyboardInterrupt):
            train(strategy, grid)
    with pytest.raises(RuntimeError, match="spend the budget again"):
        train(strategy, grid)
    assert strategy.privacy_spent().num_releases == 2


def test_the_model_keeps_its_keys_order_shapes_and_types():
    model = record(
        z=np.ones((2, 3), np.float32),
        steps=np.int64(7),
        half=np.ones(2, np.float16),
        mask=np.array([True, False]),
        scalar=np.float64(1),
        empty=np.ones((0, 2), np.float32),
        frozen=np.full(2, 3.0, np.float32),
    )

    def answer(message):
        return reply(message, {"steps": 5, "mask": True, "frozen": np.nan})

    final = values(train(strategy_of(frozen_keys=["frozen"]), Nodes(4, answer), model).arrays)
    assert [(k, x.shape, x.dtype) for k, x in final.items()] == [
        (k, x.shape, x.dtype) for k, x in values(model).items()
    ]
    for key in ("steps", "mask", "frozen"):
        np.testing.assert_array_equal(final[key], model[key].numpy())


@pytest.mark.parametrize("frozen", [{"frozen": np.full(2, 1e6)}, {}])
def test_frozen_arrays_take_no_share_of_the_norm_and_need_not_come_back(frozen):
    grid = Nodes(2, lambda m: reply_with(m, record(w=np.full(4, 0.25), **frozen)))
    strategy = strategy_of(noiseless(), frozen_keys=["frozen"])
    result = train(strategy, grid, record(w=np.zeros(4), frozen=np.zeros(2)))
    assert flat(result.arrays).tolist() == [0.25] * 4 + [0, 0]


@pytest.mark.parametrize(
    ("model", "options", "cause"),
    [
        (record(w=np.zeros(2, ml_dtypes.bfloat16)), {}, "'w' has type bfloat16"),
        (record(w=np.zeros(2, complex)), {}, "'w' has type complex128"),
        (record(w=np.zeros(2, int)), {}, "no floating-point array"),
        (record(w=np.array([np.nan])), {}, "'w' of the model holds NaN"),
        (zeros(), {"frozen_keys": ["v"]}, r"frozen_keys holds \['v'\]"),
    ],
)
def test_a_model_that_cannot_be_trained_is_refused_before_anything_is_sent(model, options, cause):
    grid = Nodes(4)
    with pytest.raises(ValueError, match=cause):
        train(strategy_of(**options), grid, model)
    assert grid.sent == []


KERAS_BATCH_NORM = [np.ones((3, 50)), *(np.full(50, x) for x in (0.0, 1.0, 0.0, 0.0, 1.0))]


@pytest.mark.parametrize(
    ("model", "options", "variance"),
    [
        (record(**{"bn.weight": np.ones(50), "bn.running_var": np.ones(50)}), {}, "bn.running_var"),
        (ArrayRecord(KERAS_BATCH_NORM), {}, "5"),
        (record(u=np.ones(50), v=np.ones(50)), {"nonnegative_keys": ["v"]}, "v"),
    ],
)
def test_noise_leaves_no_negative_variance_and_other_arrays_free(model, options, variance):
    final = values(train(strategy_of(**options, seed=0), Nodes(4), model).arrays)
    assert [key for key, x in final.items() if (x > 0).all()] == [variance]


def test_train_config_reaches_the_clients_under_the_chosen_record_names():
    strategy = strategy_of(arrayrecord_key="model", configrecord_key="settings")
    config = ConfigRecord({"proximal-mu": 0.1})
    content = strategy.configure_train(1, zeros(), config, Nodes(4))[0].content
    assert list(content) == ["model", "settings"]
    assert dict(content["settings"]) == {"proximal-mu": 0.1, "server-round": 1, "clipping_norm": 1}
    assert dict(config) == {"proximal-mu": 0.1}


def through(mod, answer):
    context = Context(1, 1, {}, RecordDict(), {})
    return lambda message: mod(message, context, lambda m, _: answer(m))


@pytest.mark.parametrize("mod", [fixedclipping_mod, adaptiveclipping_mod])
@pytest.mark.parametrize("norm", [0.1, AdaptiveClipping(initial=0.1)])
def test_flowers_client_side_clipping_gives_the_same_run(mod, norm):
    plain, clipped = (
        models_of(strategy_of(clipping_norm=norm, seed=0), Nodes(6, answer))
        for answer in (learn, through(mod, learn))
    )
    np.testing.assert_allclose(clipped, plain, atol=1e-5)


def test_the_server_clips_again_what_a_clients_mod_let_through():
    answers = {
        10: through(fixedclipping_mod, lambda m: reply(m, np.nan)),
        11: lambda m: reply(m, 9),
    }
    grid = Nodes(2, lambda m: answers[m.metadata.dst_node_id](m))
    np.testing.assert_allclose(flat(train(strategy_of(noiseless()), grid).arrays), 0.25, rtol=1e-5)


def test_clients_numbers_stay_out_of_the_result():
    grid = Nodes(4, learn)
    result = train(strategy_of(), grid)
    assert result.train_metrics_clientapp == result.evaluate_metrics_clientapp == {}
    assert len(grid.sent) == 12


def test_opting_in_releases_clients_numbers_and_the_statement_says_so():
    def answer(message):
        node = message.metadata.dst_node_id
        if node == 12:
            return Message(Error(0, "no"), reply_to=message)
        loss = node + 100 * (message.metadata.message_type == "evaluate")
        return reply(message, loss=loss, odd=math.nan, **{"num-examples": 3 if node == 10 else 1})

    options = {"fraction_evaluate": 1.0, "release_client_metrics": True}
    strategy = strategy_of(noiseless(), num_sampled_clients=3, **options)
    result = train(strategy, Nodes(3, answer))
    assert dict(result.train_metrics_clientapp[1]) == {"loss": 10.25}
    assert dict(result.evaluate_metrics_clientapp[1]) == {"loss": 110.25}
    for words in ("training metrics", "Federated evaluation"):
        assert words in str(strategy.statement()["not_covered"])
        assert words not in str(strategy_of().statement()["not_covered"])


def test_a_metric_that_is_a_list_is_averaged_or_named_in_the_log(caplog):
    grid = Nodes(2, lambda m: reply(m, recalls=[m.metadata.dst_node_id, 1], loss=1))
    result = train(strategy_of(noiseless(), release_client_metrics=True), grid)
    assert result.train_metrics_clientapp[1]["recalls"] == [10.5, 1]
    train(strategy_of(plan_of(3, 1), private_metrics={"recalls": (0, 1), "loss": (0, 1)}), grid)
    assert (
        caplog.text.count("private metric") == caplog.text.count("'recalls' is missing or a") == 1
    )


def test_central_evaluation_sees_the_first_model_and_each_release():
    result = train(strategy_of(), Nodes(4), evaluate_fn=lambda t, _: {"round": t})
    assert result.evaluate_metrics_serverapp == {t: {"round": t} for t in range(7)}


def test_a_reply_that_comes_on_a_later_pull_still_counts():
    class Slow(Nodes):
        pulls = 0

        def pull_messages(self, message_ids):
            self.pulls += 1
            return super().pull_messages(message_ids) if self.pulls > 2 else []

    result = strategy_of(noiseless()).start(Slow(2, lambda m: reply(m, 0.25)), zeros())
    assert flat(result.arrays).tolist() == [0.25] * 4


BAD_NUMBERS = [math.nan, math.inf, -1, "1", True]
BAD_ARGUMENTS = {
    "clipping_norm": [*BAD_NUMBERS, 0],
    "num_sampled_clients": [*BAD_NUMBERS, 0, 2.5],
    "server_learning_rate": [*BAD_NUMBERS, 0, [0.1], lambda t: math.nan],
    "server_momentum": [*BAD_NUMBERS, 1],
    "server_optimizer": ["rmsprop"],
    "beta_1": [0.9],
    "cohort_timeout": BAD_NUMBERS,
    "min_available_nodes": BAD_NUMBERS,
    "min_cohort": [*BAD_NUMBERS, 3],
    "min_usable_replies": [*BAD_NUMBERS, 3],
    "full_cohort_timeout": BAD_NUMBERS,
    "frozen_keys": ["w", [0]],
    "private_metrics": [["loss"], {"loss": (1, 0)}, {"loss": (0, math.inf)}, {"loss": 5}],
    "private_metrics_share": [*BAD_NUMBERS, 0, 0.9],
    "fraction_evaluate": [*BAD_NUMBERS, 1.5],
    "release_client_metrics": ["false"],
    "arrayrecord_key": ["config", 3],
    "state_dir": ["", 3],
    "seed": [*BAD_NUMBERS, 0.5],
}


@pytest.mark.parametrize("name", BAD_ARGUMENTS)
def test_a_bad_argument_is_refused_by_name(name):
    plan = plan_of()
    for value in BAD_ARGUMENTS[name]:
        with pytest.raises(ValueError, match=name):
            strategy_of(plan, **{name: value})


@pytest.mark.parametrize(("num_rounds", "warned"), [(3, True), (6, False), (None, False)])
def test_a_run_that_stops_short_of_its_plan_says_so(num_rounds, warned, caplog):
    train(strategy_of(), Nodes(40, learn), num_rounds=num_rounds)
    assert ("stops short of the plan's 6 rounds" in caplog.text) == warned
