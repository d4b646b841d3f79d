import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from fl_dpftrl.frameworks import keras as adapter
from tests.frameworks.test_keras import FEATURES, LABELS, LOSS, head, one_by_one
from tests.silos.asking import clipped_sum, rehearsal_of, sum_of

X = FEATURES[:, 0, :, 0]
TARGETS = [(n == LABELS).astype("f") for n in (1, 2)]


def by_name(values):
    return dict(zip("ba", values, strict=True))


def two_heads(pack):
    keras.utils.set_random_seed(0)
    inputs = keras.Input((4,))
    return keras.Model(inputs, pack([layers.Dense(1, "sigmoid", name=x)(inputs) for x in "ba"]))


def total_of(model, loss, dataset, norm=1e6, **options):
    gradients = adapter.gradients(model, loss, dataset, **options)
    return sum_of(adapter.arrays(model), range(12), gradients, clipping_norm=norm)


@pytest.mark.parametrize(
    ("outputs", "targets", "loss", "weights"),
    [
        (list, list, "binary_crossentropy", None),
        (list, list, ["mse", "mae"], [0.5, 3]),
        (list, by_name, {"a": "mse", "b": "mae"}, {"a": 2.0, "b": 1.0}),
        (by_name, by_name, {"a": "mse", "b": "mae"}, None),
    ],
)
def test_several_outputs_give_what_a_compiled_model_does(outputs, targets, loss, weights):
    model = two_heads(outputs)
    model.compile(loss=loss, loss_weights=weights)
    with tf.GradientTape() as tape:
        value = 12 * model.compute_loss(X, targets(TARGETS), model(X))
    found = tape.gradient(value, list(adapter._trainable(model).values()))
    total = total_of(model, loss, (X, targets(TARGETS)), loss_weights=weights)
    assert total == pytest.approx(np.concatenate([np.ravel(x) for x in found]), abs=1e-4)


@pytest.mark.parametrize(
    ("loss", "targets"), [(["mse"] * 3, TARGETS), ({"c": "mse"}, TARGETS), ("mse", TARGETS[0])]
)
def test_losses_or_targets_that_miss_the_outputs_are_refused(loss, targets):
    with pytest.raises(ValueError, match="must match the model's 2 outputs"):
        total_of(two_heads(list), loss, (X, targets))


def test_class_weights_outlast_the_clipping():
    model, shares = head(), np.array([0.1, 1, 0.1])[LABELS]
    each = [clipped_sum([x], [0], 0.5) for x in one_by_one(model, FEATURES)]
    total = total_of(model, LOSS, (FEATURES, LABELS), 0.5, class_weight={1: 10})
    assert total == pytest.approx(shares @ each, abs=1e-3)


def test_a_loss_that_compares_records_is_refused_with_that_cause():
    def cox(times, risks):
        at_risk = tf.cast(tf.transpose(times) >= times, tf.float32)
        return tf.math.log(at_risk @ tf.exp(risks)) - risks

    model = keras.Sequential([keras.Input((4,)), layers.Dense(1)])
    gradients = adapter.gradients(model, cox, (X, np.abs(X[:, :1])))
    (error,) = rehearsal_of(adapter.arrays(model), range(12), gradients).errors
    assert "batch of one" in error


def test_a_spectral_norm_is_refused():
    model = keras.Sequential([keras.Input((4,)), layers.SpectralNormalization(layers.Dense(1))])
    with pytest.raises(ValueError, match="would stop normalising"):
        adapter.gradients(model, "mse", (X, TARGETS[0]))
