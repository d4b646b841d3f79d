import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from fl_dpftrl.frameworks import pytorch
from tests.pytorch import models
from tests.pytorch.test_rounding import branching, indexing, one_at_a_time, refusing
from tests.pytorch.test_rows_apart import Around
from tests.silos import company
from tests.silos.asking import lines_of


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def lines(model, dataset, task, **options):
    predictions = pytorch.predictions(model, dataset, **options)
    return lines_of(pytorch.arrays(model), predictions, task, len(dataset))


ENDS = {
    "one logit": (1, lambda x: x, torch.sigmoid),
    "a squeezed logit": (1, lambda x: x.squeeze(), torch.sigmoid),
    "a sigmoid": (1, lambda x: x.sigmoid().view(-1), torch.sigmoid),
    "two logits": (2, lambda x: x, lambda x: x.softmax(1)[:, 1:]),
    "a softmax": (2, nn.Softmax(1), lambda x: x.softmax(1)[:, 1:]),
    "a log-softmax": (2, nn.LogSoftmax(1), lambda x: x.softmax(1)[:, 1:]),
    "a gate": (1, lambda x: x * x.sigmoid(), lambda x: (x * x.sigmoid()).sigmoid()),
}


@pytest.mark.parametrize("batch_size", [1, 256])
@pytest.mark.parametrize("end", ENDS)
def test_for_two_classes_any_last_layer_gives_the_probability_of_one(end, batch_size, caplog):
    width, last, risk = ENDS[end]
    x, y = torch.randn(12, 4), torch.arange(12) % 2
    model = Around(nn.Linear(4, width), lambda layer, x: last(layer(x)))
    found = lines(model, TensorDataset(x, y), "binary", batch_size=batch_size)
    assert found == pytest.approx(np.c_[y, risk(model.layer(x)).detach()], abs=1e-6)
    assert not caplog.text


def test_a_sigmoid_that_is_written_out_must_be_declared():
    x, y = torch.randn(12, 4), torch.zeros(12)
    model = Around(nn.Linear(4, 1), lambda layer, x: 1 / (1 + (-layer(x)).exp()))
    with pytest.raises(ValueError, match='outputs="probabilities"'):
        lines(model, TensorDataset(x, y), "binary")
    for task, options in [("binary", {"outputs": "probabilities"}), ("regression", {})]:
        found = lines(model, TensorDataset(x, y), task, **options)
        assert found == pytest.approx(np.c_[y, model(x).detach()], abs=1e-6)


def test_the_sent_arrays_are_scored_in_eval_mode_and_the_modes_are_put_back():
    def make():
        return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 3))

    model, sent, dataset = make(), make().eval(), models.labelled(torch.randn(12, 4))
    model[1].eval()
    found = lines_of(pytorch.arrays(sent), pytorch.predictions(model, dataset), "classes", 12)
    x, y = dataset.tensors
    assert found == pytest.approx(np.c_[y, sent(x).softmax(1).detach()], abs=1e-6)
    assert [layer.training for layer in model.modules()] == [True, True, False, True, True]


@pytest.mark.parametrize("make", [models.cnn, models.frames, models.ragged_lstm, models.attention])
def test_every_kind_of_layer_gives_its_own_outputs(make, caplog):
    model, _, dataset = make()
    expected = torch.cat([model(dataset[row][0][None]) for row in range(12)]).softmax(1).detach()
    assert lines(model, dataset, "classes")[:, 1:] == pytest.approx(expected.numpy(), abs=1e-6)
    assert not caplog.text


def test_hugging_faces_rows_and_logits_are_taken():
    model, _, pairs = models.bert_with_lora()
    found = lines(model, [{**x, "label": y, "text": "a"} for x, y in pairs], "classes")
    x, y = torch.utils.data.default_collate(pairs)
    assert found == pytest.approx(np.c_[y, model(**x).logits.softmax(1).detach()], abs=1e-6)


@pytest.mark.parametrize(
    ("task", "x", "reason"),
    [
        ("binary", torch.ones(12, 4), "one or two values"),
        ("regression", torch.ones(12, 4), "one value"),
        ("classes", torch.ones(12, 4).double(), "float64 is the usual cause"),
    ],
)
def test_a_model_that_fits_neither_task_nor_data_is_refused(task, x, reason):
    with pytest.raises(ValueError, match=reason):
        lines(nn.Linear(4, 3), models.labelled(x), task)


@pytest.mark.parametrize("ids", [range(company.ROWS), company.MIXED], ids=["one row", "mixed"])
@pytest.mark.parametrize("call", [branching, refusing, indexing, one_at_a_time])
def test_no_digit_depends_on_company(call, ids):
    model, x = Around(nn.Linear(37, 3), call), torch.randn(len(ids), 37)
    x[5] = torch.nan
    predictions = pytorch.predictions(model, TensorDataset(x, torch.zeros(len(x))))
    failed = company.assert_predicted_apart(pytorch.arrays(model), predictions, "classes", ids)
    assert 5 in failed
    assert len(failed) < 0.6 * len(x) if call in (refusing, indexing) else failed == {5}


def test_a_token_out_of_range_or_a_row_that_cannot_be_read_loses_only_itself():
    model, _, dataset = models.attention()
    dataset.tensors[0][3, 0] = 40

    class Broken(list):
        def __getitem__(self, row):
            return dataset[row if row != 8 else 99]

    predictions = pytorch.predictions(model, Broken(range(12)))
    sent = pytorch.arrays(model)
    assert company.assert_predicted_apart(sent, predictions, "classes", range(12)) == {3, 8}


def test_a_last_operation_that_cannot_be_checked_sees_one_row():
    def call(layer, words):
        with torch._C.DisableTorchFunction():  # As in an extension that is written in C++.
            return torch.embedding(layer.weight + 0 * words, words)

    model, words = Around(nn.Embedding(6, 4), call), torch.arange(8)[:, None] % 6
    words[3] = 7  # Under `vmap` that is a line of the next slot's table.
    predictions = pytorch.predictions(model, TensorDataset(words, torch.zeros(8)))
    sent = pytorch.arrays(model)
    assert company.assert_predicted_apart(sent, predictions, "classes", range(8)) == {3}
