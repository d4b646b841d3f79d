"""Layers that have a stand-in give PyTorch's own gradients, and run many rows at once."""

import itertools

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, rnn
from torch.utils.data import TensorDataset

from fl_dpftrl.frameworks import pytorch
from tests.pytorch.test_adapter import agree, one_by_one
from tests.pytorch.test_rounding import assert_apart, last_digit
from tests.pytorch.test_rows_apart import Around, counted_rows
from tests.silos.asking import clipped_sum, lines_of, rehearsal_of, sum_of

IDS = [0, 1, 2, 0, 1, 3, 3, 4, 5, 6, 7, 8]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def wavy(outputs, _):
    return (outputs + torch.arange(outputs.numel()).view_as(outputs)).sin().sum()


def assert_own(model, inputs):
    dataset = TensorDataset(inputs, torch.zeros(12))
    each = list(one_by_one(model, wavy, dataset))
    norm = float(np.median(np.linalg.norm(each, axis=1)))
    gradients = pytorch.gradients(model, wavy, dataset)
    total = sum_of(pytorch.arrays(model), IDS, gradients, clipping_norm=norm, expected_units=4)
    assert agree(total, clipped_sum(each, IDS, norm))


def everything(layer, *inputs):
    out, last = layer(*inputs)
    return torch.cat([x.flatten() for x in (out, *(last if isinstance(last, tuple) else [last]))])


def relu_rnn(*sizes, **options):
    return nn.RNN(*sizes, nonlinearity="relu", **options)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN, relu_rnn])
@pytest.mark.parametrize(
    ("options", "shape"),
    [
        ({"batch_first": True}, (5, 3)),
        ({"num_layers": 2, "bidirectional": True, "bias": False}, (5, 3)),
        ({"num_layers": 2, "bidirectional": True, "batch_first": True}, (2, 5, 3)),
        ({}, (2, 5, 3)),
    ],
)
def test_a_recurrent_layer_gives_its_own_gradients(kind, options, shape, caplog):
    """A row of three axes is a batch of two for the layer."""
    model = Around(kind(3, 4, **options), lambda f, x: everything(f, x[0]))
    assert_own(model, torch.randn(12, *shape))
    assert not caplog.text


@pytest.mark.parametrize("frozen", ["nothing", "weight_hh", "_ih", "l0"])
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_so_it_does_partly_frozen_used_twice_and_from_a_learned_start(kind, frozen, caplog):
    def call(layers, x):
        start = layers[1](x[:, :1])
        out, last = layers[0](x, (start, 2 * start) if kind is nn.LSTM else start)
        return everything(layers[0], out[..., :3].relu(), last)

    layers = nn.ModuleList([kind(3, 4, batch_first=True), nn.Linear(3, 4)])
    for name, parameter in layers[0].named_parameters():
        parameter.requires_grad_(frozen not in name)
    assert_own(Around(layers, call), torch.randn(12, 5, 3))
    assert not caplog.text


@pytest.mark.parametrize("kind", [nn.LSTMCell, nn.GRUCell, nn.RNNCell])
def test_so_does_a_cell_in_a_loop(kind, caplog):
    def call(cell, x):
        state = None
        for step in x.unbind(1):
            state = cell(step, state)
        return torch.cat(state) if kind is nn.LSTMCell else state

    assert_own(Around(kind(3, 4, bias=kind is not nn.RNNCell), call), torch.randn(12, 5, 3))
    assert not caplog.text


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("way", ["packed", "projected"])
def test_what_has_no_stand_in_gives_them_a_row_at_a_time(way):
    def call(layer, x):
        lengths = 1 + (x[:, 1:, 0] > 0).sum(1)
        return layer(rnn.pack_padded_sequence(x, lengths, True) if way == "packed" else x)[1][0]

    layer = nn.LSTM(3, 4, batch_first=True, proj_size=2 * (way == "projected"))
    assert_own(Around(layer, call), torch.randn(12, 5, 3))


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_no_digit_of_a_recurrent_layer_depends_on_company(kind):
    model, x = (
        Around(kind(3, 7, 2, batch_first=True, dropout=0.2), everything),
        torch.randn(40, 5, 3),
    )
    x[5, 2], x[6, 0] = torch.nan, 1e30
    assert_apart(model, last_digit, x)


@pytest.mark.parametrize(
    ("mode", "padding", "form"),
    [
        *itertools.product(["sum", "mean", "max"], [None, 0], ["lines"]),
        ("mean", None, "offsets"),
        ("sum", 0, "weights"),
    ],
)
def test_a_bag_gives_its_own_gradients(mode, padding, form, caplog):
    def call(bag, words):
        if form == "offsets":
            return bag(words[0], torch.tensor([0]))
        return bag(words, per_sample_weights=words.cos() if form == "weights" else None)

    words = torch.randint(6, (12, 5))
    words[4] = 0
    assert_own(Around(nn.EmbeddingBag(6, 4, mode=mode, padding_idx=padding), call), words)
    assert not caplog.text


@pytest.mark.parametrize("index", [7, -3])
def test_a_word_out_of_range_does_not_land_in_another_rows_bag(index):
    words = torch.randint(6, (8, 3))
    words[3, 2] = index
    assert counted_rows(nn.EmbeddingBag(6, 4), wavy, TensorDataset(words, torch.zeros(8))) == 7


def test_normal_draws_are_standard_and_each_rows_own(caplog):
    def call(layer, x):
        drawn = torch.randn_like(x)
        return layer(torch.cat([drawn, drawn**2, drawn**4, drawn * torch.randn(1, 1)], 1))

    model, x = Around(nn.Linear(4, 1, bias=False), call), torch.ones(4000, 1)
    gradients = pytorch.gradients(model, torch.mul, TensorDataset(x, x))
    total = sum_of(pytorch.arrays(model), range(4000), gradients, silo={"seed": 0})
    assert total / 4000 == pytest.approx([0, 1, 3, 0], rel=0.15, abs=0.06)
    assert not caplog.text
    assert counted_rows(model, torch.mul, TensorDataset(x[:6], x[:6])) == 6


def encoded(frozen):
    """With padding at the end, nested tensors leave zeros there. Row 1 has a gap instead."""

    def call(layers, x):
        return layers[1](layers[0](x, src_key_padding_mask=x[..., 0] == 0).mean(1))

    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2)
    x = torch.randn(12, 6, 8) * (torch.arange(6) < 3 + torch.arange(12)[:, None] % 4)[..., None]
    x[1, 1] = 0
    layers = nn.ModuleList([encoder.requires_grad_(not frozen), nn.Linear(8, 1)])
    return Around(layers, call).eval(), x


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("frozen", [True, False])
def test_an_encoder_in_eval_mode_gives_its_own_result_over_padding(frozen, caplog):
    model, x = encoded(frozen)
    assert_own(model, x)
    with torch.no_grad():
        expected = [model(row[None]).item() for row in x]
    for batch_size in (1, 256):
        rows = pytorch.predictions(model, TensorDataset(x, torch.zeros(12)), batch_size=batch_size)
        found = lines_of(pytorch.arrays(model), rows, "regression", 12)[:, 1]
        assert found == pytest.approx(expected, abs=1e-5)
    assert not caplog.text


@pytest.mark.parametrize("norm", [parametrizations.spectral_norm, nn.utils.spectral_norm])
def test_a_spectral_norm_is_refused_unless_it_is_frozen(norm):
    model = nn.Sequential(norm(nn.Linear(4, 4)), nn.Linear(4, 2))
    with pytest.raises(ValueError, match=r"Layer '0.* has a spectral norm"):
        pytorch.gradients(model, wavy, [])
    model[0].requires_grad_(False).eval()
    assert_own(model, torch.randn(12, 4))


def test_the_norm_that_the_refusal_suggests_works():
    class Normed(nn.Module):
        def forward(self, weight):
            return weight / torch.linalg.matrix_norm(weight, 2)

    model = parametrize.register_parametrization(nn.Linear(4, 3), "weight", Normed())
    assert_own(model, torch.randn(12, 4))


def test_a_rehearsal_warns_of_any_other_buffer_that_is_dropped():
    def call(layer, x):
        layer.seen.add_(x.sum())
        return layer(x)

    model = Around(nn.Linear(4, 2), call)
    model.layer.register_buffer("seen", torch.zeros(()))
    gradients = pytorch.gradients(model, wavy, TensorDataset(torch.randn(12, 4), torch.ones(12)))
    found = rehearsal_of(pytorch.arrays(model), range(12), gradients)
    assert not found.errors
    assert "changes 'layer.seen' as it runs" in found.warnings[0]
