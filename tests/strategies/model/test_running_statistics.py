import numpy as np
import pytest
from flwr.app import ArrayRecord

from tests.strategies.federation import (
    Nodes,
    models_of,
    noiseless,
    plan_of,
    record,
    reply,
    strategy_of,
    train,
    values,
)

ONES, ZEROS = np.ones(3, np.float32), np.zeros(3, np.float32)
MATRIX, COUNT = np.zeros((3, 3), np.float32), np.array(7)

# Each model, and the keys of its mean and its variance.
MODELS = {
    "PyTorch": ({"w": MATRIX, "bn.running_mean": ZEROS, "bn.running_var": ONES}, 1, 2),
    "Keras": ({"w": MATRIX, "bn/moving_mean": ZEROS, "bn/moving_variance": ONES}, 1, 2),
    "Flax": ({"w": MATRIX, "batch_stats/bn/mean": ZEROS, "batch_stats/bn/var": ONES}, 1, 2),
    "Normalization": ({"w": MATRIX, "norm/mean": ZEROS, "norm/variance": ONES}, 1, 2),
    "a list": (dict(zip("01234", [MATRIX, ONES, ZEROS, ZEROS, ONES], strict=True)), 3, 4),
    "Normalization in a list": (dict(zip("0123", [ZEROS, ONES, COUNT, MATRIX], strict=True)), 0, 1),
}


def pulling(keys, target=0.05):
    def answer(message):
        sent = values(message.content["arrays"])
        return reply(message, {key: 0.65 * (target - sent[key]) for key in keys})

    return answer


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(
    "optimizer", [{"server_momentum": 0.9, "server_learning_rate": 2}, {"server_optimizer": "adam"}]
)
def test_statistics_are_averaged_whatever_the_optimiser_does_to_the_rest(name, optimizer):
    model, *places = MODELS[name]
    floats = [key for key, array in model.items() if array.dtype.kind == "f"]
    strategy = strategy_of(noiseless(5), clipping_norm=100.0, **optimizer)
    after = values(train(strategy, Nodes(2, pulling(floats)), record(**model)).arrays)
    averaged = [
        key for key in floats if np.allclose(after[key], 0.05 + 0.35**5 * (model[key] - 0.05))
    ]
    assert averaged == [list(model)[place] for place in places]


def test_statistics_are_averaged_across_the_tiles_of_a_large_model():
    model = record(w=np.zeros(30_000), running_mean=np.zeros(40_000), v=np.zeros(9))
    strategy = strategy_of(noiseless(), clipping_norm=1e3, server_learning_rate=3)
    after = values(train(strategy, Nodes(2, lambda m: reply(m, 0.5)), model).arrays)
    assert [set(array.tolist()) for array in after.values()] == [{1.5}, {0.5}, {1.5}]


@pytest.mark.parametrize("name", MODELS)
def test_under_noise_a_variance_stays_above_one_rounds_noise(name, caplog):
    model, _, place = MODELS[name]
    key, plan, seen = list(model)[place], plan_of(20, 1, noise_multiplier=0.4), []
    train(
        strategy_of(plan, seed=0),
        Nodes(2, pulling([key], 0.0)),
        record(**model),
        evaluate_fn=lambda _, arrays: seen.append(arrays[key].numpy().min()),
    )
    assert min(seen) == pytest.approx(0.4 * 1.0 / 2)
    assert caplog.text.count("freeze them") == 1


def test_without_noise_a_tiny_variance_is_left_alone(caplog):
    model = record(running_var=np.full(3, 1e-20))
    assert (models_of(strategy_of(noiseless(3)), Nodes(2), model) == 1e-20).all()
    assert "freeze" not in caplog.text


def test_a_trained_array_that_is_only_called_var_is_left_to_the_optimiser():
    model = record(**{"a.var": ONES, "b.mean": ZEROS, "b.var": -ONES})
    strategy = strategy_of(noiseless(), clipping_norm=100.0, server_learning_rate=2)
    models = models_of(strategy, Nodes(2, lambda m: reply(m, -1)), model)
    assert np.diff(models, axis=0).tolist() == [[-2] * 9]


def test_a_resumed_run_treats_the_same_arrays_as_statistics(tmp_path):
    def build(folder):
        return strategy_of(plan_of(), server_momentum=0.9, seed=0, state_dir=folder)

    model, grid = ArrayRecord(list(MODELS["a list"][0].values())), Nodes(4, pulling("01234"))
    train(build(tmp_path), grid, model, num_rounds=3)
    assert train(build(tmp_path), grid, model).arrays == train(build(None), grid, model).arrays
