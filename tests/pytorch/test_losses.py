"""What a batch of one and clipping do to a loss, and rows and outputs as people have them."""

from functools import partial

import numpy as np
import pytest
import torch
from opacus import GradSampleModule, PrivacyEngine
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from fl_dpftrl.frameworks import pytorch
from tests.pytorch import models
from tests.pytorch.test_adapter import agree, one_by_one
from tests.pytorch.test_rows_apart import Around, counted_rows
from tests.silos.asking import clipped_sum, rehearsal_of, sum_of

X = torch.randn(12, 6, generator=torch.Generator().manual_seed(0))
LABELS, WEIGHTS = torch.arange(12) % 3, torch.tensor([1.0, 20.0, 5.0])
OUTCOMES = torch.stack([torch.ones(12), 1 + X[:, 0].abs()], 1)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def total_of(model, loss, dataset, norm=1e6, **options):
    gradients = pytorch.gradients(model, loss, dataset, **options)
    return sum_of(pytorch.arrays(model), range(len(dataset)), gradients, clipping_norm=norm)


def rehearsed(model, loss, dataset):
    return rehearsal_of(pytorch.arrays(model), range(12), pytorch.gradients(model, loss, dataset))


def cox(risk, y):
    at_risk = (y[None, :, 1] >= y[:, None, 1]).float()
    return -((risk[:, 0] - (at_risk * risk[:, 0].exp()).sum(1).log()) * y[:, 0]).mean()


def contrastive(outputs, _):
    a, b = functional.normalize(outputs.view(-1, 2, 2), dim=2).unbind(1)
    return functional.cross_entropy(a @ b.T / 0.1, torch.arange(len(a)))


@pytest.mark.parametrize("loss", [cox, contrastive])
def test_a_loss_that_compares_records_is_refused_with_that_cause(loss, caplog):
    model, dataset = nn.Linear(6, 4), TensorDataset(X, OUTCOMES)
    with pytest.raises(ValueError, match=r"batch of one .* Cox's .* discrete-time hazard"):
        total_of(model, loss, dataset)
    for rows in (dataset, list(dataset)):
        (error,) = rehearsed(model, loss, rows).errors
        assert "no gradient for one record, and has one for several" in error
    # Without made-up rows only the records can show it, so a round tells the silo's log alone.
    assert np.abs(total_of(model, loss, list(dataset))).max() < 1e-4
    assert "This silo adds nothing to the round" in caplog.text


def test_a_term_that_compares_records_gets_a_warning_and_a_plain_loss_none():
    def plain(outputs, y):
        return functional.mse_loss(outputs[:, :2], y)

    model, dataset = nn.Linear(6, 4), TensorDataset(X, OUTCOMES)
    found = rehearsed(model, lambda *pair: plain(*pair) + cox(*pair), dataset)
    assert not found.errors
    assert "any term that compares records is lost" in found.warnings[0]
    assert not rehearsed(model, plain, dataset).warnings


def weighted_sum(model, loss, dataset, weights, norm):
    """Each row's plain gradient, clipped, and only then weighted."""
    pairs = zip(one_by_one(model, loss, dataset), weights.tolist(), strict=True)
    return sum(weight * clipped_sum([x], [0], norm) for x, weight in pairs)


def on_log_softmax(outputs, labels, **options):
    return functional.nll_loss(outputs.log_softmax(1), labels, **options)


@pytest.mark.parametrize("batch_size", [1, 256])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize(
    ("loss", "targets"),
    [
        (functional.cross_entropy, LABELS),
        (functional.cross_entropy, torch.eye(3)[LABELS]),
        (on_log_softmax, LABELS),
        (functional.multi_margin_loss, LABELS),
    ],
    ids=["labels", "one-hot", "nll", "margin"],
)
def test_a_losss_class_weights_outlast_the_clipping(loss, targets, reduction, batch_size):
    model, dataset = nn.Linear(6, 3), TensorDataset(X, targets)
    weighted = partial(loss, weight=WEIGHTS, reduction=reduction)
    for norm in (0.01, 1.5, 1e6):
        expected = weighted_sum(model, loss, dataset, WEIGHTS[LABELS] / 20, norm)
        assert agree(total_of(model, weighted, dataset, norm, batch_size=batch_size), expected)


@pytest.mark.parametrize("form", ["pos_weight", "dict", "list"])
def test_so_do_the_weights_of_two_classes(form):
    model, y = nn.Linear(6, 1), (LABELS == 1).float()[:, None]
    loss = nn.BCEWithLogitsLoss(pos_weight=torch.tensor([4.0]) if form == "pos_weight" else None)
    options = {"class_weight": {"dict": {1: 4}, "list": torch.tensor([0.5, 2])}.get(form)}
    dataset = TensorDataset(X, y)
    expected = weighted_sum(model, nn.BCEWithLogitsLoss(), dataset, (1 + 3 * y[:, 0]) / 4, 0.1)
    assert agree(total_of(model, loss, dataset, 0.1, **options), expected)


def test_a_class_without_weight_adds_nothing():
    model, dataset, weights = nn.Linear(6, 3), TensorDataset(X, LABELS), torch.tensor([0.0, 1, 1])
    expected = weighted_sum(model, functional.cross_entropy, dataset, weights[LABELS], 0.1)
    assert agree(total_of(model, nn.CrossEntropyLoss(weights), dataset, 0.1), expected)


def test_no_target_buys_more_than_the_clipping_norm():
    model, loss = nn.Linear(6, 1), nn.BCEWithLogitsLoss(pos_weight=torch.tensor([4.0]))
    targets = torch.tensor([[1.0], [1e3], [-1e3], [torch.nan]])
    for x, y in zip(X, targets, strict=False):
        assert np.linalg.norm(total_of(model, loss, [(x, y)], 0.1)) <= 0.1
    assert counted_rows(model, loss, TensorDataset(X[:4], targets)) == 2


@pytest.mark.parametrize(
    ("loss", "targets", "class_weight", "form"),
    [
        (
            lambda x, y: functional.binary_cross_entropy_with_logits(x[:, 0], y, 1 + y),
            X[:, 0],
            None,
            "Use pos_weight",
        ),
        (lambda x, y: functional.mse_loss(x[:, 0], y, weight=y), X[:, 0], None, "for each row"),
        (nn.CrossEntropyLoss(WEIGHTS), LABELS, [1, 2, 3], "not to both"),
        (lambda x, _: x, LABELS.expand(3, 12).T, [1, 2, 3], "one label a row"),
        (nn.CrossEntropyLoss(), LABELS, [0, 0, 0], "above 0"),
        (nn.CrossEntropyLoss(), LABELS, {"ill": 2}, "A class in class_weight"),
    ],
)
def test_weights_that_cannot_work_are_refused_with_the_form_that_does(
    loss, targets, class_weight, form
):
    with pytest.raises(ValueError, match=form):
        total_of(nn.Linear(6, 3), loss, TensorDataset(X, targets), class_weight=class_weight)


class Stream(IterableDataset):
    def __len__(self):
        return 12

    def __iter__(self):
        return zip(X, LABELS, strict=True)


@pytest.mark.parametrize(
    ("dataset", "reason"),
    [
        (Stream(), "is an IterableDataset"),
        (zip(X, LABELS, strict=True), "has no such rows"),
        ({"x": X, "label": LABELS}, "has no such rows"),
        (X, "has no such rows"),
    ],
)
def test_a_data_set_without_numbered_rows_is_refused_at_once(dataset, reason):
    with pytest.raises(ValueError, match=reason):
        pytorch.gradients(nn.Linear(6, 3), functional.cross_entropy, dataset)
    with pytest.raises(ValueError, match=reason):
        pytorch.predictions(nn.Linear(6, 3), dataset)


@pytest.mark.filterwarnings("ignore:Secure RNG")
@pytest.mark.parametrize("mode", ["hooks", "ghost", "ew", "functorch"])
def test_a_model_that_opacus_wrapped_is_refused_at_once(mode):
    model, dataset = nn.Linear(6, 3), TensorDataset(X, LABELS)
    wrapped, *_ = PrivacyEngine().make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), 0.1),
        data_loader=DataLoader(dataset, 4),
        noise_multiplier=1.0,
        max_grad_norm=1.0,
        grad_sample_mode=mode,
    )
    for given in [wrapped] if mode == "ew" else [wrapped, model]:
        with pytest.raises(ValueError, match="wrapped by Opacus"):
            pytorch.gradients(given, functional.cross_entropy, dataset)


def test_a_model_that_was_unwrapped_works():
    model, dataset = (
        GradSampleModule(nn.Linear(6, 3)).to_standard_module(),
        TensorDataset(X, LABELS),
    )
    expected = sum(one_by_one(model, functional.cross_entropy, dataset))
    assert agree(total_of(model, functional.cross_entropy, dataset), expected)


@pytest.mark.parametrize(
    ("loss", "x", "reason"),
    [
        (nn.CrossEntropyLoss, X, r"Give CrossEntropyLoss\(\)"),
        (None, X, "must have a `loss`"),
        (functional.cross_entropy, X.double(), "float64 is the usual cause"),
        (functional.cross_entropy, X[:, :5], "do not fit the model"),
    ],
)
def test_what_would_fail_for_every_row_is_refused(loss, x, reason):
    with pytest.raises(ValueError, match=reason):
        total_of(nn.Linear(6, 3), loss, TensorDataset(x, LABELS))


@pytest.mark.parametrize("loss", [None, nn.CrossEntropyLoss(), "on the outputs"])
@pytest.mark.parametrize("target", ["label", "labels"])
def test_hugging_faces_rows_and_outputs_are_taken(loss, target, caplog):
    model, on_outputs, pairs = models.bert_with_lora()
    rows = [
        {name: x.tolist() for name, x in inputs.items()} | {target: y, "text": "Jane", "idx": 7}
        for inputs, y in pairs
    ]
    total = total_of(model, on_outputs if isinstance(loss, str) else loss, rows)
    assert agree(total, sum(one_by_one(model, on_outputs, pairs)))
    assert not caplog.text


def test_a_dicts_one_column_goes_to_a_plain_model_whatever_its_name():
    model, rows = nn.Linear(6, 3), [{"img": x, "label": y} for x, y in zip(X, LABELS, strict=True)]
    expected = sum(one_by_one(model, functional.cross_entropy, TensorDataset(X, LABELS)))
    assert agree(total_of(model, functional.cross_entropy, rows), expected)


def test_a_model_that_cannot_run_together_is_tried_that_way_only_once():
    passes = []
    model = Around(nn.Linear(6, 1), lambda f, x: passes.append(1) or f(x * x.max().item()))
    dataset = list(zip(X, LABELS, strict=True))
    total = total_of(model, torch.mul, dataset)
    assert len(passes) == 12 + 2  # Once for a shared call, and once for a row's own.
    assert agree(total, sum(one_by_one(model, torch.mul, dataset)))


def test_after_a_branch_it_is_tried_once_for_each_shared_call():
    passes = []

    def call(layer, x):
        passes.append(1)
        return layer(x * x.max().item()) if x.isfinite().all() else x

    total_of(Around(nn.Linear(6, 1), call), torch.mul, list(zip(X, LABELS, strict=True)))
    assert len(passes) <= 2 * 12 + 6  # A row's own call is tried under `vmap` too.


def test_a_way_that_only_some_rows_take_sends_no_other_row_apart():
    def call(layer, x):
        return (1e7 * layer(x * (x.sum().item() if x[0, 0] > 0 else 1))).sin()

    dataset = TensorDataset(torch.randn(24, 37), torch.ones(24))
    assert counted_rows(Around(nn.Linear(37, 3), call), torch.mul, dataset) == 24
