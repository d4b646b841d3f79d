import functools

import numpy as np
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression

DIGITS = np.arange(10)


def regression(steps, arrays=None):
    model = LogisticRegression(max_iter=steps, warm_start=True)
    model.classes_ = DIGITS
    model.coef_, model.intercept_ = arrays or (np.zeros((10, 64)), np.zeros(10))
    return model


@functools.cache
def share(node, nodes):
    """A node's training and test examples. `fit` needs every digit among the first."""
    images, labels = load_digits(return_X_y=True)
    own = np.argsort(labels, kind="stable")[node::nodes]
    train, test = np.delete(own, np.s_[node % 4 :: 4]), own[node % 4 :: 4]
    return (images[train] / 16, labels[train]), (images[test] / 16, labels[test])
