import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint
from torch.utils.data import TensorDataset, default_collate

from fl_dpftrl.frameworks import pytorch
from fl_dpftrl.silos.computing.summing import margin
from tests.pytorch import models
from tests.silos.asking import clipped_sum, rehearsal_of, sum_of
from tests.strategies.federation import flat, record, values

PEOPLE = {"one row each": range(12), "several rows": [0, 1, 2, 0, 1, 2, 3, 3, 3, 4, 5, 6]}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def one_by_one(model, loss, dataset):
    trained = [p for p in model.parameters() if p.requires_grad]
    for row in range(len(dataset)):
        x, target = default_collate([dataset[row]])
        value = loss(model(**x) if isinstance(x, dict) else model(x), target).mean()
        found = torch.autograd.grad(value, trained, materialize_grads=True)
        yield torch.cat([part.flatten() for part in found]).double().numpy()


def agree(total, expected, tolerance=1e-3):
    return np.linalg.norm(total - expected) < tolerance * np.linalg.norm(expected)


@pytest.mark.parametrize("people", PEOPLE)
@pytest.mark.parametrize("make", models.ALL)
def test_the_sum_is_that_of_one_backward_pass_for_each_record(make, people, caplog):
    model, loss, dataset = make()
    each, sent = list(one_by_one(model, loss, dataset)), pytorch.arrays(model)
    pytorch.load(model, {key: 0 * x for key, x in values(sent).items()})
    norm = float(np.median(np.linalg.norm(each, axis=1)))

    total = sum_of(
        sent, PEOPLE[people], pytorch.gradients(model, loss, dataset), clipping_norm=norm
    )

    assert agree(total, clipped_sum(each, PEOPLE[people], norm / (1 + margin(1))), 1e-4)
    assert make is models.ragged_lstm or "slow" not in caplog.text
    assert all(p.grad is None for p in model.parameters())


def reverse_unless_leaf(_, __, output):
    if not output.is_leaf:
        output.register_hook(torch.neg)


@pytest.mark.filterwarnings("ignore:Full backward hook", "ignore:Using a non-full backward hook")
@pytest.mark.parametrize(
    "way", ["kept weights", "hook", "old hook", "inner hook", "checkpoint", "frozen checkpoint"]
)
def test_no_path_of_an_ordinary_backward_pass_is_lost(way):
    class Checkpointed(nn.Linear):
        def forward(self, x):
            return checkpoint(super().forward, x.requires_grad_(), use_reentrant=True)

    middle = (Checkpointed if "checkpoint" in way else nn.Linear)(4, 4)
    model = nn.Sequential(nn.Linear(4, 4), middle, nn.Linear(4, 3))
    model[0].requires_grad_(way != "frozen checkpoint")
    if way == "hook":
        middle.register_full_backward_hook(lambda _, inputs, __: (-inputs[0],))
    if way == "old hook":
        middle.register_backward_hook(lambda _, inputs, __: tuple(-x for x in inputs))
    if way == "inner hook":
        middle.register_forward_hook(reverse_unless_leaf)
    trained = [p for p in model.parameters() if p.requires_grad]

    def loss(outputs, targets):
        penalty = sum(p.square().sum() for p in trained) if way == "kept weights" else 0
        return cross_entropy(outputs, targets) + penalty

    dataset = models.labelled(torch.randn(12, 4))
    for x, target in dataset:
        loss(model(x[None]), target[None]).backward()
    expected = torch.cat([p.grad.flatten() for p in trained])
    total = sum_of(pytorch.arrays(model), range(12), pytorch.gradients(model, loss, dataset))
    assert agree(total, expected.numpy())
    assert torch.cat([p.grad.flatten() for p in trained]).equal(expected)


@pytest.mark.parametrize("register", ["register_hook", "register_post_accumulate_grad_hook"])
def test_a_hook_on_a_parameters_gradient_is_refused(register):
    model = nn.Linear(4, 3)
    getattr(model.weight, register)(torch.triu)
    with pytest.raises(ValueError, match="hook"):
        pytorch.gradients(model, cross_entropy, [])


def test_a_key_that_the_server_froze_takes_no_share_of_the_norm():
    model, loss, dataset = models.mlp()
    sent = pytorch.arrays(model)
    gradients = pytorch.gradients(model, loss, dataset, batch_size=5)
    total = sum_of(sent, range(12), gradients, keys=["2.bias", "5.weight"], clipping_norm=0.1)
    model.requires_grad_(False)
    model[2].bias.requires_grad = model[5].weight.requires_grad = True
    assert agree(total, clipped_sum(list(one_by_one(model, loss, dataset)), range(12), 0.1))


def test_a_bfloat16_model_gives_its_gradients():
    model, loss, dataset = models.mlp()
    model.bfloat16()
    dataset = [(x.bfloat16(), y) for x, y in dataset]
    total = sum_of(pytorch.arrays(model), range(12), pytorch.gradients(model, loss, dataset))
    assert agree(total, sum(one_by_one(model, loss, dataset)), 0.02)


@pytest.mark.parametrize("make", [models.mlp, models.cnn])
def test_a_nan_or_a_label_out_of_range_loses_only_its_own_record(make):
    model, loss, dataset = make()
    others = np.delete(list(one_by_one(model, loss, dataset)), [2, 7], axis=0)
    dataset.tensors[0][2], dataset.tensors[1][7] = torch.nan, 99
    gradients = pytorch.gradients(model, loss, dataset)
    total = sum_of(pytorch.arrays(model), range(12), gradients, clipping_norm=0.1)
    assert agree(total, clipped_sum(others, range(10), 0.1))


def test_dropout_differs_by_row_and_ignores_and_keeps_the_apps_seed():
    model = nn.Sequential(nn.Dropout(), nn.Linear(50, 1, bias=False))
    dataset = TensorDataset(torch.ones(200, 50), torch.zeros(200))

    def total(**silo):
        torch.manual_seed(0)
        gradients = pytorch.gradients(model, lambda outputs, _: outputs, dataset)
        return sum_of(pytorch.arrays(model), range(200), gradients, silo=silo).tolist()

    assert total() != total()
    assert torch.get_rng_state().equal(torch.manual_seed(0).get_state())
    assert total(seed=1) == total(seed=1) == pytest.approx([200] * 50, abs=60)


def test_a_layer_cannot_carry_one_record_into_the_next():
    class Remembering(nn.Linear):
        def forward(self, x):
            self.seen += x.sum()
            return super().forward(x + self.seen)

    model = Remembering(1, 1, bias=False)
    model.register_buffer("seen", torch.zeros(()))
    gradients = pytorch.gradients(model, lambda outputs, _: outputs, [(torch.ones(1), 0)] * 5)
    assert sum_of(pytorch.arrays(model), range(5), gradients).tolist() == [10]


@pytest.mark.parametrize(
    "layer",
    [
        nn.BatchNorm1d(4),
        nn.SyncBatchNorm(4),
        nn.BatchNorm1d(4, track_running_stats=False).eval(),
        nn.InstanceNorm1d(4, track_running_stats=True),
        nn.Embedding(4, 4, max_norm=1),
    ],
)
def test_a_layer_that_mixes_records_is_refused_by_name(layer):
    with pytest.raises(ValueError, match=f"'1' \\({type(layer).__name__}"):
        pytorch.gradients(nn.Sequential(nn.Linear(4, 4), layer), cross_entropy, [])


def test_batch_norm_that_goes_back_to_training_is_refused():
    model, loss, dataset = models.cnn()
    gradients = pytorch.gradients(model, loss, dataset)
    with pytest.raises(ValueError, match="BatchNorm2d"):
        sum_of(pytorch.arrays(model.train()), range(12), gradients)


def test_a_data_loader_is_refused_by_name():
    model, loss, dataset = models.mlp()
    with pytest.raises(ValueError, match="is a DataLoader"):
        pytorch.gradients(model, loss, torch.utils.data.DataLoader(dataset))


def test_ids_of_another_length_are_refused():
    model, loss, dataset = models.mlp()
    with pytest.raises(ValueError, match="one id for each row"):
        sum_of(pytorch.arrays(model), range(11), pytorch.gradients(model, loss, dataset))


def test_a_rehearsal_names_the_layer_that_is_never_used():
    model, loss, dataset = models.attention()
    found = rehearsal_of(pytorch.arrays(model), range(12), pytorch.gradients(model, loss, dataset))
    assert (found.errors, found.warnings) == ((), ())
    assert found.unchanged == ("unused.weight", "unused.bias")


def test_arrays_hold_a_tied_weight_once_and_nothing_frozen():
    gpt2 = models.tied_gpt2()[0]
    assert set(gpt2.state_dict()) - set(pytorch.arrays(gpt2)) == {"lm_head.weight"}
    keys = list(pytorch.arrays(models.bert_with_lora()[0]))
    assert [("lora_" in key, "classifier" in key).index(True) for key in keys] == [0] * 8 + [1] * 2
    assert not any("running" in key for key in pytorch.arrays(models.cnn()[0]))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_rounding_of_a_narrow_model_does_not_come_back_as_an_update(dtype):
    sent, model = pytorch.arrays(nn.Linear(50, 4)), nn.Linear(50, 4).to(dtype)
    pytorch.load(model, sent)
    assert flat(pytorch.arrays(model)).tobytes() == flat(sent).tobytes()

    before = model.bias.detach().float()
    with torch.no_grad():
        model.bias += 0.25
    update = flat(pytorch.arrays(model)) - flat(sent)
    assert update[200:] == pytest.approx((model.bias.detach() - before).numpy(), abs=1e-7)
    assert model.bias.dtype == dtype


@pytest.mark.parametrize(
    ("sent", "reason"),
    [
        (record(weight=np.ones((1, 2))), "lack the trainable 'bias'"),
        (record(weight=np.ones((1, 2)), bias=[1.0], **dict.fromkeys("abcde", 0.0)), "and 2 more"),
        (record(weight=np.ones((1, 2)), bias=1.0), "'bias' has shape"),
    ],
)
def test_arrays_of_another_model_are_refused_and_change_nothing(sent, reason):
    model = nn.Linear(2, 1)
    with pytest.raises(ValueError, match=reason):
        pytorch.load(model, sent)
    assert (model.weight != 1).all()


@pytest.mark.parametrize(
    "options",
    [
        {"is_causal": True, "scale": 0.3},
        {"attn_mask": torch.ones(3, 3).tril(-1).bool()},
        {"attn_mask": torch.arange(9.0).view(3, 3)},
    ],
)
def test_attention_with_a_dropout_that_drops_nothing_is_pytorchs_own(options, caplog):
    class Grouped(nn.Linear):
        def forward(self, x):
            query, key, value = super().forward(x).split([4, 2, 2], dim=1)
            return scaled_dot_product_attention(
                query, key, value, dropout_p=1e-12, enable_gqa=True, **options
            )

    model, dataset = Grouped(5, 5), TensorDataset(torch.randn(4, 8, 3, 5), torch.randn(4, 5))
    total = sum_of(pytorch.arrays(model), range(4), pytorch.gradients(model, torch.mul, dataset))
    assert agree(total, sum(one_by_one(model, torch.mul, dataset)))
    assert not caplog.text


def test_dropout_of_channels_drops_them_whole_and_at_its_rate(caplog):
    model = nn.Sequential(nn.Dropout2d(0.2), nn.Flatten(), nn.Linear(12, 1, bias=False))
    dataset = TensorDataset(torch.ones(1000, 3, 2, 2), torch.zeros(1000))
    gradients = pytorch.gradients(model, lambda outputs, _: outputs, dataset)
    total = sum_of(pytorch.arrays(model), range(1000), gradients, silo={"seed": 0}).reshape(3, 4)
    assert [len(set(x)) for x in (*total, total[:, 0])] == [1, 1, 1, 3]
    assert total == pytest.approx(1000, abs=60)
    assert not caplog.text
