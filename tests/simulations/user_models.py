"""Models as users would write them."""

from fl_dpftrl.simulations.learners.built_in.backend import keras, tf

layers = keras.layers


def softmax_with_penalty(input_shape, classes):
    hidden = layers.Dense(5, activation="tanh", kernel_regularizer=keras.regularizers.L2(0.1))
    return keras.Sequential([keras.Input(input_shape), hidden, layers.Dense(classes, "softmax")])


def dropout_and_batch_norm(input_shape, classes):
    middle = [layers.Dense(8), layers.BatchNormalization(), layers.Dropout(0.3)]
    return keras.Sequential([keras.Input(input_shape), *middle, layers.Dense(classes)])


def recurrent(input_shape, classes):
    return keras.Sequential([keras.Input(input_shape), layers.GRU(3), layers.Dense(classes)])


class _NeedsValues(keras.Model):
    """It reads its input with NumPy, so it cannot be compiled at all."""

    def __init__(self):
        super().__init__()
        self.dense = layers.Dense(3, kernel_initializer="zeros")

    def build(self, input_shape):
        self.dense.build(input_shape)

    def call(self, features):
        return self.dense(tf.constant(features.numpy()))


def eager_linear():
    return _NeedsValues()


def one_output(input_shape, classes):
    return keras.Sequential([keras.Input(input_shape), layers.Dense(1, "sigmoid")])


def not_a_model(input_shape, classes):
    return "a model"
