import keras
import numpy as np


def classifier(rate=0.1):
    layers = [keras.layers.Dense(6, activation="tanh"), keras.layers.Dense(3, activation="softmax")]
    model = keras.Sequential([keras.Input((3,)), *layers])
    model.compile(keras.optimizers.SGD(rate), "sparse_categorical_crossentropy", metrics=["acc"])
    return model


def examples(node, part):
    random = np.random.default_rng([node, part])
    labels = random.integers(3, size=48)
    return 2 * np.eye(3)[labels] + 0.5 * random.normal(size=(48, 3)), labels
