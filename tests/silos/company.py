"""Rows on which rounding decides, and a check that nobody's company changes what they add."""

import numpy as np

from tests.silos.asking import predicted_by

ROWS = 96
# People with 1, 2, 3 and 20 rows, whose rows lie apart.
MIXED = np.random.default_rng(0).permutation(
    np.repeat(range(48), [1] * 31 + [2] * 6 + [3] * 10 + [20])
)


def hinge(seed=0):
    """Two rows, repeated, and a kernel that scores each as 1 up to rounding."""
    rng = np.random.default_rng(seed)
    rows, kernel = rng.normal(size=(2, 30)), rng.normal(size=(30, 10))
    kernel += np.linalg.pinv(rows) @ (1 - rows @ kernel)
    return np.tile(rows, (ROWS // 2, 1)).astype("f4"), kernel.astype("f4")


def relu_edges(seed=0):
    """Rows that are 0 up to rounding in each of the first layer's outputs, and two kernels."""
    rng = np.random.default_rng(seed)
    first, second, rows = (rng.normal(size=shape) for shape in [(37, 11), (11, 3), (ROWS, 37)])
    rows -= rows @ first @ np.linalg.pinv(first)
    return rows.astype("f4"), first.astype("f4"), second.astype("f4")


def assert_apart(total, ids=range(ROWS), **request):
    """`total(ids, **request)` is a silo's sum. Any two sets of people must add up to their union.

    Under one seed each person has the same secrets in all three sums, as in the proof.
    """
    ids = np.asarray(ids)

    def among(present):
        named = [person if there else None for person, there in zip(ids, present, strict=True)]
        return total(named, clipping_norm=1.0, silo={"seed": 0}, **{"expected_units": 40} | request)

    everyone = among(ids >= 0)
    assert everyone.any()
    for some in (ids == ids[0], ids % 2 == 0, ids % 16 == 3):
        assert np.linalg.norm(everyone - among(some) - among(~some)) < 1e-10


def assert_predicted_apart(arrays, predictions, task, ids=range(ROWS)):
    """Each row's line has the same bytes whoever else is there. Returns the rows with NaN."""
    ids = np.asarray(ids)

    def among(present):
        named = [person if there else None for person, there in zip(ids, present, strict=True)]
        return predicted_by(arrays, named, predictions, task, expected_units=40)

    everyone = among(ids >= 0)
    assert sorted(everyone) == list(range(len(ids)))
    for some in (ids == ids[0], ids % 2 == 0, ids % 16 == 3):
        for row, line in (among(some) | among(~some)).items():
            assert line.tobytes() == everyone[row].tobytes()
    return {row for row, line in everyone.items() if np.isnan(line).any()}
