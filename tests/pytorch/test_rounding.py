"""Not even the last digit of a row's gradient depends on its company."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

from fl_dpftrl.frameworks import pytorch
from tests.pytorch import models
from tests.pytorch.test_adapter import agree, one_by_one
from tests.pytorch.test_rows_apart import Around
from tests.silos import company
from tests.silos.asking import rehearsal_of, sum_of


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def assert_apart(model, loss, dataset, **options):
    if not isinstance(dataset, list | TensorDataset):
        dataset = TensorDataset(torch.as_tensor(dataset), torch.zeros(len(dataset)))
    sent, gradients = pytorch.arrays(model), pytorch.gradients(model, loss, dataset)
    options.setdefault("ids", range(len(dataset)))
    company.assert_apart(lambda ids, **asked: sum_of(sent, ids, gradients, **asked), **options)


def linear(kernel):
    layer = nn.Linear(*kernel.shape, bias=False)
    layer.weight.data = torch.tensor(kernel.T.copy())
    return layer


def last_digit(outputs, _):
    return (1e7 * outputs).sin()


def test_a_hinge_that_rounding_decides_is_decided_alike_in_any_company():
    rows, kernel = company.hinge()
    assert_apart(linear(kernel), lambda x, _: (1 - x).relu().sum(), rows)


def test_so_is_a_relu():
    rows, first, second = company.relu_edges()
    assert_apart(nn.Sequential(linear(first), nn.ReLU(), linear(second)), lambda x, _: x, rows)


def by_slot(layer, x):
    """A kernel's last values are computed one by one, and round otherwise than the rest."""
    return (1e7 * layer(x).sigmoid()).sin()[:, :1]


def branching(layer, x):
    return layer(x) if by_slot(layer, x) > 0 else layer(x) + layer(2 * x)


def refusing(layer, x):
    if by_slot(layer, x) > 0.5:
        raise ValueError
    return layer(x)


def indexing(layer, x):
    return layer(x) * torch.ones(1)[(by_slot(layer, x) > 0.5).long()]


def one_at_a_time(layer, x):
    return layer(x) * (x.sum().item() if x[0, 0] > 1 else 1)


@pytest.mark.parametrize("ids", [range(company.ROWS), company.MIXED], ids=["one row", "mixed"])
@pytest.mark.parametrize("call", [branching, refusing, indexing, one_at_a_time])
def test_a_rows_way_depends_neither_on_others_nor_on_its_copies_in_spare_slots(call, ids):
    rows = torch.randn(len(ids), 37)
    rows[5] = torch.nan
    assert_apart(Around(nn.Linear(37, 3), call), last_digit, rows, ids=ids, expected_units=8)


def test_rows_of_several_shapes_and_strides_round_alike_in_any_company():
    def clip(row):
        x = torch.randn(2, 5 + row % 2, 5, 3).permute(0, 3, 1, 2)
        return x if row % 16 == 3 else x.contiguous()

    model = Around(nn.Linear(3, 7), lambda layer, x: layer(x.sum((1, 3, 4))))
    assert_apart(model, last_digit, [(clip(row), 0) for row in range(48)])


@pytest.mark.parametrize("product", [torch.prod, torch.cumprod])
def test_a_zero_in_one_row_does_not_choose_the_formula_for_all(product):
    rows = torch.randn(32, 7)
    rows[0, 0] = 0
    assert_apart(Around(nn.Linear(7, 7), lambda f, x: product(f(x) * x, 1)), last_digit, rows)


@pytest.mark.parametrize("make", models.ALL)
def test_every_kind_of_layer_keeps_the_last_digit_and_passes_a_rehearsal(make):
    model, loss, dataset = make()
    assert_apart(model, loss, dataset, ids=[0, 1, 2, 0, 1, 3, 3, 4, 5, 6, 7, 8], expected_units=4)
    gradients = pytorch.gradients(model, loss, dataset)
    assert rehearsal_of(pytorch.arrays(model), range(12), gradients).errors == ()


def through_numpy(layer, x):
    scale = torch.zeros(3)
    scale.numpy()[:] = np.arange(3)
    return layer(x) * scale


def into_a_buffer(layer, x):
    out = x.new_zeros(1, 5)
    out[:, 1:4] = layer(x).detach() + layer(x)
    return out.unsqueeze_(0).sin()


def from_the_weights(layer, x):
    out = layer(torch.ones(1, 4)) + layer.bias * torch.tensor(2.0).add_(1)
    out += x[:, :3]
    return out.sin()


def pooling(layer, x):
    return functional.max_pool2d((layer(x)[..., None] * x).expand(1, 2, 3, 4), 2, 1, ceil_mode=True)


@pytest.mark.parametrize("call", [through_numpy, into_a_buffer, from_the_weights, pooling])
def test_later_calls_play_the_first_ones_kernels_on_their_own_rows(call, caplog):
    passes = []
    model = Around(nn.Linear(4, 3), lambda *given: passes.append(1) or call(*given))
    dataset = list(zip(torch.randn(40, 4), torch.randn(40), strict=True))
    gradients = pytorch.gradients(model, torch.mul, dataset, batch_size=4)
    total = sum_of(pytorch.arrays(model), range(40), gradients)
    assert (len(passes), caplog.text) == (1, "")
    assert agree(total, sum(one_by_one(model, torch.mul, dataset)), 1e-5)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_compiled_model_is_recorded_as_the_original(caplog):
    model, loss, dataset = models.mlp()
    compiled = torch.compile(model, backend="eager")
    total = sum_of(pytorch.arrays(compiled), range(12), pytorch.gradients(compiled, loss, dataset))
    assert agree(total, sum(one_by_one(model, loss, dataset)), 1e-5)
    assert not caplog.text


def test_a_constant_that_changes_after_its_use_is_not_played_with_its_last_value():
    def call(layer, x):
        shift = torch.zeros(4)
        x = x + shift
        shift += 1
        return layer(x + shift)

    model, dataset = Around(nn.Linear(4, 3), call), TensorDataset(torch.randn(9, 4), torch.ones(9))
    total = sum_of(pytorch.arrays(model), range(9), pytorch.gradients(model, torch.mul, dataset))
    assert agree(total, sum(one_by_one(model, torch.mul, dataset)), 1e-5)


@pytest.mark.parametrize("options", [{}, {"label_smoothing": 0.2}, {"ignore_index": 1}])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_cross_entropy_is_pytorchs_own(reduction, options):
    model, loss = nn.Linear(4, 3), nn.CrossEntropyLoss(reduction=reduction, **options)
    dataset = models.labelled(torch.randn(12, 4))
    total = sum_of(pytorch.arrays(model), range(12), pytorch.gradients(model, loss, dataset))
    assert agree(total, sum(one_by_one(model, loss, dataset)), 1e-5)


@pytest.mark.parametrize("kind", ["pooling", "recurrent"])
def test_a_copy_that_passes_for_a_view_does_not_give_later_calls_the_recorded_rows(kind, caplog):
    lstm = nn.LSTM(2, 2, batch_first=True).requires_grad_(False)

    def call(layer, x):
        with torch.inference_mode():
            x = lstm(x)[0] if kind == "recurrent" else functional.max_pool2d(x[:, :, None], 1)
        return layer(x.flatten(1).clone())

    model = Around(nn.Linear(4, 3), call)
    dataset = TensorDataset(torch.randn(40, 2, 2), torch.randn(40))
    gradients = pytorch.gradients(model, torch.mul, dataset, batch_size=4)
    with torch.inference_mode():  # Around `answer` it changes nothing.
        total = sum_of(pytorch.arrays(model), range(40), gradients)
    assert agree(total, sum(one_by_one(model, torch.mul, dataset)), 1e-5)
    assert not caplog.text
