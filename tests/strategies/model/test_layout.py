import numpy as np
import pytest
from flwr.app import Array

from fl_dpftrl.strategies.model.layout import Layout


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", ">f4"])
@pytest.mark.parametrize("shape", [(), (0, 3), (5,), (2, 3, 4), (1,) * 30])
def test_released_arrays_are_what_flower_would_have_made(dtype, shape):
    values = np.arange(np.prod(shape)).astype(dtype).reshape(shape)
    model = {"tested": Array(values), "other": Array(np.ones(2, np.float32))}
    layout = Layout(model)
    released, expected = layout.unflatten(layout.flatten(model), model)["tested"], model["tested"]
    for field in ("dtype", "shape", "stype", "data"):
        assert getattr(released, field) == getattr(expected, field)


def test_a_reply_is_read_without_a_copy():
    model = {"weights": Array(np.ones((3, 2), np.float32))}
    (piece,) = Layout(model).read(model)
    assert piece.base is model["weights"].data
