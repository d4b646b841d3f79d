import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from scipy import special

from fl_dpftrl.frameworks import keras as adapter
from tests.silos import company
from tests.silos.asking import lines_of

X, Y = np.random.default_rng(0).normal(size=(12, 4)).astype("f"), np.arange(12) % 2


def stack(*more, features=4):
    keras.utils.set_random_seed(0)
    return keras.Sequential([keras.Input((features,)), *more])


def lines(model, task, targets=Y, **options):
    predictions = adapter.predictions(model, (X, targets), **options)
    return lines_of(adapter.arrays(model), predictions, task, 12)


@pytest.mark.parametrize(("width", "end"), [(1, None), (1, "sigmoid"), (2, None), (2, "softmax")])
def test_for_two_classes_any_last_layer_gives_the_probability_of_one(width, end):
    model = stack(layers.Dense(4, "sigmoid"), layers.Dropout(0.5), layers.Dense(width, end))
    out = model(X).numpy()
    risks = out if end else special.expit(out) if width == 1 else special.softmax(out, 1)
    assert lines(model, "binary") == pytest.approx(np.c_[Y, risks[:, -1]], abs=1e-6)


def test_one_hot_targets_give_their_class():
    model = stack(layers.Dense(3, "softmax"))
    assert lines(model, "classes", np.eye(3)[Y]) == pytest.approx(np.c_[Y, model(X)], abs=1e-6)
    with pytest.raises(ValueError, match="one or two values"):
        lines(model, "binary")


def test_a_sigmoid_that_is_written_out_must_be_declared():
    model = stack(layers.Dense(1, lambda x: 1 / (1 + tf.exp(-x))))
    with pytest.raises(ValueError, match='outputs="probabilities"'):
        lines(model, "binary")
    found = lines(model, "binary", outputs="probabilities")
    assert found == pytest.approx(np.c_[Y, model(X)], abs=1e-6)


def test_several_outputs_are_refused():
    inputs = keras.Input((4,))
    with pytest.raises(ValueError, match="one output"):
        lines(keras.Model(inputs, [layers.Dense(1)(inputs) for _ in "ab"]), "binary")


def test_no_digit_depends_on_company_and_a_bad_row_loses_only_itself():
    def look_up(x):
        return x * tf.gather(tf.ones(2), tf.cast(x[:, :1] > 50, tf.int32) * 2)

    x = np.random.default_rng(0).normal(size=(len(company.MIXED), 37)).astype("f")
    x[[0, 40]], x[[1, 50], 0] = np.nan, 99
    more = [layers.Lambda(look_up, (37,)), layers.Dense(101, "sigmoid"), layers.Dense(19)]
    model = stack(*more, features=37)
    sent, predictions = adapter.arrays(model), adapter.predictions(model, (x, np.zeros(len(x))))
    failed = company.assert_predicted_apart(sent, predictions, "classes", company.MIXED)
    assert failed == {0, 1, 40, 50}
