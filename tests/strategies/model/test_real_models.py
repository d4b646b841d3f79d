"""Keras models under heavy noise. tests/pytorch has the same for a PyTorch `state_dict`."""

import ml_dtypes
import numpy as np
import pytest
from flwr.app import Array, ArrayRecord

from tests.strategies.federation import Nodes, plan_of, reply_with, strategy_of, train, values
from tests.strategies.numpy_clients import Clients, legacy_of, secure_clients, secure_of, work

FEATURES = np.random.default_rng(0).normal(size=(16, 4)).astype(np.float32)
TARGETS = FEATURES.sum(axis=1, keepdims=True)
# The noise in a weight is several times the initial variance of 1.
HEAVY_NOISE = {"clipping_norm": 5.0, "num_sampled_clients": 3, "seed": 0}


class Network:
    def __init__(self, dtype):
        from fl_dpftrl.simulations.learners.built_in.backend import keras

        keras.utils.set_random_seed(0)
        layers = [keras.Input((4,)), keras.layers.Dense(16, dtype=dtype)]
        layers += [keras.layers.BatchNormalization(), keras.layers.Dense(1)]
        self.model = keras.Sequential(layers)
        self.model.compile(keras.optimizers.SGD(1e-3), "mae")
        self.initial = self.model.get_weights()
        self.paths = [weight.path for weight in self.model.weights]
        self.trained = []

    def fit(self, arrays):
        self.model.set_weights(arrays)
        self.model.train_on_batch(FEATURES, TARGETS)
        self.trained.append(self.model.get_weights())
        return self.trained[-1]

    def predict(self, arrays):
        self.model.set_weights(arrays)
        return np.asarray(self.model(FEATURES))


@pytest.fixture(scope="module", params=["float32", "float16"])
def network(request):
    return Network(request.param)


def by_message(network, keys, **options):
    def named(arrays):
        return ArrayRecord(dict(zip(keys, map(Array, arrays), strict=True)))

    def answer(message):
        sent = list(values(message.content["arrays"]).values())
        return reply_with(message, named(network.fit(sent)))

    strategy = strategy_of(plan_of(3, 1), **HEAVY_NOISE, **options)
    train(strategy, Nodes(3, answer), named(network.initial))
    return strategy


def numbered(network, **options):
    return by_message(network, [str(place) for place in range(len(network.paths))], **options)


def named(network, **options):
    return by_message(network, network.paths, **options)


def older_api(network, make=legacy_of, clients=Clients, **options):
    strategy = make(plan_of(3, 1), network.initial, **HEAVY_NOISE, **options)
    work(strategy, clients(3, lambda _, arrays, __: (network.fit(arrays), 1, {})))
    return strategy


def secure(network, **options):
    return older_api(network, secure_of, secure_clients, **options)


@pytest.mark.slow
@pytest.mark.parametrize("run", [numbered, named, older_api, secure])
def test_keras_with_batch_norm_stays_finite_where_a_variance_would_go_negative(network, run):
    unguarded = run(network, nonnegative_keys=[]).arrays.to_numpy_ndarrays()
    assert np.isnan(network.predict(unguarded)).all()

    network.trained.clear()
    final = run(network).arrays.to_numpy_ndarrays()

    assert np.isfinite(network.predict(final)).all()
    assert [x.dtype for x in final] == [x.dtype for x in network.initial]
    positive = [path for path, x in zip(network.paths, final, strict=True) if x.min() > 0]
    assert [path.split("/")[-1] for path in positive if "batch" in path] == ["moving_variance"]
    assert len(network.trained) == 9
    assert all(np.isfinite(x).all() for arrays in network.trained for x in arrays)


@pytest.mark.slow
@pytest.mark.parametrize("run", [numbered, older_api, secure])
def test_a_bfloat16_keras_model_is_refused_by_name(run):
    network = Network("bfloat16")
    assert network.initial[0].dtype == ml_dtypes.bfloat16
    with pytest.raises(ValueError, match="'0' has type bfloat16"):
        run(network)
    assert not network.trained
