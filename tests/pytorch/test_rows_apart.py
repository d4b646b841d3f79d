"""A row gives the same whatever its company, so a record moves only its own share of the sum."""

import random
from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.parametrizations import weight_norm
from torch.overrides import TorchFunctionMode
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import TensorDataset

from fl_dpftrl.frameworks import pytorch
from tests.pytorch import models
from tests.silos.asking import sum_of

NORM = 1e-3


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def outputs(values, _):
    return values


class Around(nn.Module):
    def __init__(self, layer, call):
        super().__init__()
        self.layer, self.call = layer, call

    def forward(self, *inputs, **named):
        return self.call(self.layer, *inputs, **named)


def counted_rows(model, loss, dataset):
    """Check that the sum is that of each row in a silo of its own, and count those not zero."""
    sent, rows = pytorch.arrays(model), range(len(dataset))

    def total(present):
        ids = [row if row in present else None for row in rows]
        gradients = pytorch.gradients(model, loss, dataset)
        return sum_of(sent, ids, gradients, clipping_norm=NORM, silo={"seed": 0}) / NORM

    everyone, each = total(rows), [total([row]) for row in rows]
    assert np.linalg.norm(everyone - sum(each)) < 1e-10
    return sum(x.any() for x in each)


@pytest.mark.parametrize("place", [0, 3])
@pytest.mark.parametrize(
    "odd",
    [
        {"x": torch.ones(3)},
        {"x": torch.ones(3), "shift": 1, "unknown": 1},
        {"x": torch.ones(3), "shift": 0.5},
        {"x": torch.ones(3).double(), "shift": 1},
    ],
)
def test_a_row_of_another_form_changes_no_other(odd, place):
    def call(layer, x, shift=None):
        if shift is not None:
            x = x + (-shift if shift.is_floating_point() else shift)
        return layer(x.float() * (-1 if x.dtype == torch.float64 else 1))

    dataset = [({"x": torch.randn(3), "shift": 5}, 0) for _ in range(8)]
    dataset[place] = (odd, 0)
    assert counted_rows(Around(nn.Linear(3, 1), call), outputs, dataset) == 8 - ("unknown" in odd)


def test_a_row_sees_only_its_own_text():
    model = Around(nn.Linear(1, 1), lambda layer, x, texts: layer(x * len("".join(texts))))
    assert counted_rows(model, outputs, [(torch.ones(1), "a" * n, 0) for n in range(6)]) == 6


def without_gradient(layer, words):
    with torch.no_grad():
        found = layer(words)
    return found * layer.weight[1]


def look_up(weight, words):
    return torch.embedding(weight, words)


def with_weight(function, layer, words):
    return function(layer.weight, words)


EMBEDDINGS = {
    "tapped": lambda: nn.Embedding(6, 4, padding_idx=0),
    "by frequency": lambda: nn.Embedding(6, 4, padding_idx=0, scale_grad_by_freq=True),
    "weight norm": lambda: weight_norm(nn.Embedding(6, 4)),
    "computed": lambda: Around(
        nn.Embedding(6, 4), lambda e, x: functional.embedding(x, 2 * e.weight, padding_idx=0)
    ),
    "primitive": lambda: Around(nn.Embedding(6, 4), lambda e, x: torch.embedding(e.weight, x)),
    "operator": lambda: Around(
        nn.Embedding(6, 4), lambda e, x: torch.ops.aten.embedding(e.weight, x)
    ),
    "scripted": lambda: Around(nn.Embedding(6, 4), partial(with_weight, torch.jit.script(look_up))),
    "without gradient": lambda: Around(nn.Embedding(6, 4), without_gradient),
    "indexed": lambda: Around(nn.Embedding(6, 4), lambda e, x: e.weight.index_select(0, x[0])),
}


@pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore:There is a performance drop")
@pytest.mark.parametrize("index", [7, -3])
@pytest.mark.parametrize("kind", EMBEDDINGS)
def test_an_index_out_of_range_does_not_land_in_another_row(kind, index):
    words = torch.tensor([[0, 1, 1 + row % 5] for row in range(8)])
    words[3, 2] = index
    dataset = TensorDataset(words, torch.randn(8, 4))
    assert counted_rows(EMBEDDINGS[kind](), torch.mul, dataset) == 7


def test_a_row_that_rescales_its_weights_does_so_for_no_other():
    model = Around(nn.Embedding(6, 4), lambda e, x: functional.embedding(x, e.weight, max_norm=0.1))
    before, words = model.layer.weight.clone(), torch.arange(6)[:, None]
    assert counted_rows(model, torch.mul, TensorDataset(words, torch.randn(6, 4))) == 6
    assert model.layer.weight.equal(before)


def test_a_row_that_only_vmap_accepts_works_alone_too():
    words = TensorDataset(torch.arange(6, dtype=torch.int16)[:, None], torch.ones(6))
    counted_rows(nn.Embedding(6, 4), outputs, words)
    # PyTorch's own cross-entropy refuses such labels, and its rule for `vmap` does not.
    labels = TensorDataset(torch.randn(6, 4), torch.ones(6, dtype=torch.int32))
    counted_rows(nn.Linear(4, 3), functional.cross_entropy, labels)


def test_a_model_that_catches_one_rows_error_takes_its_other_path_for_that_row_only():
    def call(layer, words):
        try:
            return layer(words)
        except IndexError:
            return -layer(words.clamp(0, 5))

    dataset = TensorDataset(torch.arange(7)[:, None], torch.ones(7))
    assert counted_rows(Around(nn.Embedding(6, 4), call), outputs, dataset) == 7


def test_inputs_that_were_changed_in_place_are_not_changed_twice_when_rows_branch():
    model = Around(nn.Linear(1, 1), lambda layer, x: layer(x if x.sub_(3) > 0 else -x))
    assert counted_rows(model, outputs, TensorDataset(torch.arange(8.0)[:, None], torch.ones(8)))


class Remembering(nn.Module):
    def __init__(self, where):
        super().__init__()
        self.where, self.tensor, self.number, self.list = where, torch.zeros(()), 0.0, []
        self.register_buffer("buffer", torch.zeros(()))

    def forward(self, values, target):
        if self.where == "list":
            self.list.append(target.item())
        else:
            seen = getattr(self, self.where)
            seen += target.item()
            setattr(self, self.where, seen)
        return values * (self.buffer + self.tensor + self.number + sum(self.list))


@pytest.mark.parametrize("where", ["buffer", "tensor", "number", "list"])
@pytest.mark.parametrize("held", ["as the loss", "as a method", "by the loss", "by the data set"])
def test_no_module_carries_a_record_into_the_next(where, held):
    module, rows = Remembering(where), [(torch.ones(1), x) for x in [-100.0, 1.0, 1.0, 1.0]]

    class Transformed(list):
        def __getitem__(self, row):
            return module(rows[row][0], torch.tensor(rows[row][1])), 0

    loss, dataset = {
        "as the loss": (module, rows),
        "as a method": (module.forward, rows),
        "by the loss": (lambda *pair: module(*pair), rows),
        "by the data set": (outputs, Transformed(rows)),
    }[held]
    assert counted_rows(nn.Linear(1, 1), loss, dataset) == 4
    assert (module.buffer, module.tensor, module.number, module.list) == (0, 0, 0, [])


WRITES = {
    "moving average": lambda p, x: p.data.mul_(0.5).add_(x),
    "through a view": lambda p, x: p[:1].copy_(x.item()),
    "item": lambda p, x: p.__setitem__(0, p[0] + x.item()),
    "new data": lambda p, x: setattr(p, "data", p + x.item()),
    "out": lambda p, x: torch.add(p, x.item(), out=p),
}


@pytest.mark.parametrize("write", WRITES)
def test_no_frozen_parameter_carries_a_record_into_the_next(write):
    def call(layer, x):
        WRITES[write](layer.bias, x[0])
        return layer(x * layer.bias)

    model, x = Around(nn.Linear(1, 1), call), torch.tensor([[-100.0], [1.0], [1.0], [1.0]])
    before = model.layer.bias.requires_grad_(False).clone()
    assert counted_rows(model, outputs, TensorDataset(x, x)) == 4
    assert model.layer.bias.equal(before)


@pytest.mark.parametrize("write", WRITES)
def test_nor_does_a_parameter_that_the_server_froze(write):
    def call(layer, x):
        with torch.no_grad():
            WRITES[write](layer.bias, x[0])
        return layer(x * layer.bias)

    model, x = Around(nn.Linear(1, 1), call), torch.tensor([[-100.0], [1.0], [1.0]])
    sent, gradients = pytorch.arrays(model), pytorch.gradients(model, outputs, TensorDataset(x, x))
    everyone, first, others = (
        sum_of(sent, ids, gradients, keys=["layer.weight"])
        for ids in ([0, 1, 2], [0, None, None], [None, 1, 2])
    )
    assert others.any()
    assert everyone == pytest.approx(first + others)
    assert model.layer.bias.grad is None


def test_a_layer_of_the_loss_that_mixes_records_is_refused():
    with pytest.raises(ValueError, match=r"BatchNorm1d\) of the loss"):
        pytorch.gradients(nn.Linear(4, 4), Around(nn.BatchNorm1d(4), outputs), [])


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_is_refused():
    with pytest.raises(ValueError, match="TorchScript"):
        pytorch.gradients(torch.jit.script(nn.Linear(4, 4)), outputs, [])


DRAWS = {
    "Python": random.random,
    "NumPy": np.random.random,
    "PyTorch": lambda: torch.rand(()),
    "PyTorch, untapped": lambda: torch.empty(()).uniform_(),
    "dropout": lambda: functional.dropout(torch.ones(())),
}


@pytest.mark.parametrize("draw", DRAWS)
def test_a_random_branch_is_not_thrown_again_because_of_another_row(draw):
    model = Around(nn.Linear(16, 1, False), lambda f, x: f(x if DRAWS[draw]() < 0.5 else -x))
    dataset = TensorDataset(torch.eye(16), torch.ones(16))
    assert counted_rows(model, outputs, dataset) == 16
    gradients = pytorch.gradients(model, outputs, dataset)
    assert set(sum_of(pytorch.arrays(model), range(16), gradients, silo={"seed": 0})) == {-1, 1}


@pytest.mark.parametrize("draw", ["Python", "NumPy", "PyTorch"])
def test_one_rows_augmentation_does_not_shift_anothers(draw):
    class Augmented(list):
        def __getitem__(self, row):
            return torch.tensor([float(DRAWS[draw]()) - 0.5 for _ in range(3)]), 0

    assert counted_rows(nn.Linear(3, 1), outputs, Augmented(range(8))) == 8


def test_pytorchs_generator_gets_more_than_a_seed_of_32_bits():
    def call(layer, x):
        drawn, again = torch.empty(4).uniform_(), torch.Generator()
        repeated = torch.empty(4).uniform_(generator=again.manual_seed(torch.initial_seed()))
        return layer(x * (drawn != repeated))

    model, dataset = Around(nn.Linear(4, 1, False), call), [(torch.ones(4), 0)]
    assert sum_of(pytorch.arrays(model), [1], pytorch.gradients(model, outputs, dataset)).all()


@pytest.mark.parametrize("make", models.TEXT)
def test_a_text_model_with_dropout_keeps_a_hostile_row_apart(make, caplog):
    model, loss, dataset = make()
    for layer in model.train().modules():
        if isinstance(layer, nn.Dropout):
            layer.p = 0.2
        for name in ("dropout", "attention_dropout"):
            if isinstance(getattr(layer, name, None), float):
                setattr(layer, name, 0.2)
    dataset = [dataset[row] for row in range(6)]
    assert counted_rows(model, loss, dataset) == 6
    assert "slow" not in caplog.text
    for row, index in [(1, 41), (4, -1)]:
        inputs = dataset[row][0]
        (inputs["input_ids"] if isinstance(inputs, dict) else inputs)[2] = index
    assert counted_rows(model, loss, dataset) == 4


@pytest.mark.parametrize("make", [models.mlp, models.cnn, models.frames])
@pytest.mark.parametrize("value", [torch.inf, 3e38, 1e18])
def test_a_huge_row_changes_no_other(make, value):
    model, loss, dataset = make()
    dataset.tensors[0][5] = value
    assert counted_rows(model, loss, dataset) >= 11


def test_a_frozen_layer_does_not_take_the_rows_for_its_features():
    layers = nn.ModuleList([nn.Linear(3, 1), nn.Linear(8, 8).requires_grad_(False)])
    model = Around(layers, lambda layers, x: layers[1](layers[0](x).squeeze()))
    assert counted_rows(model, outputs, TensorDataset(torch.randn(8, 3), torch.zeros(8))) == 0


def test_a_trained_layer_refuses_a_bare_number_alone_as_it_does_in_company():
    model = Around(nn.Linear(1, 1), lambda layer, x: layer(x.squeeze()))
    assert counted_rows(model, outputs, TensorDataset(torch.randn(8, 1), torch.zeros(8))) == 0


def by_largest(x):
    return x / x.abs().max()


def with_an_outlier():
    rows = torch.randn(8, 4)
    rows[2] *= 1000
    return TensorDataset(rows, torch.randn(8, 2))


class Scaling(torch.Tensor):
    """Divides a layer's input by its largest value, as dynamic quantisation does."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func is not functional.linear:
            return super().__torch_function__(func, types, args, kwargs)
        with torch._C.DisableTorchFunctionSubclass():
            return func(by_largest(args[0]), *args[1:])


@pytest.mark.parametrize("frozen", [["bias"], ["weight", "bias"]])
def test_a_subclass_of_tensor_sees_one_row(frozen):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2))
    for name in frozen:
        values = getattr(model[0], name).detach().as_subclass(Scaling)
        setattr(model[0], name, nn.Parameter(values, requires_grad=False))
    assert counted_rows(model, outputs, with_an_outlier()) == 8


class ScaledInput(torch.Tensor):
    """The same below `vmap`, where the whole chunk is one tensor."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values):
        return cls._make_wrapper_subclass(cls, values.shape, values.stride(), dtype=values.dtype)

    def __init__(self, values):
        self.values = values

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        plain = [x.values if isinstance(x, cls) else x for x in args]
        if func is torch.ops.aten.addmm.default:
            return func(plain[0], by_largest(plain[1]), plain[2])
        out = func(*plain, **kwargs or {})
        return out if func is torch.ops.aten.detach.default else cls(out)


def test_a_trained_layer_gives_a_subclassed_input_one_row():
    shift = ScaledInput(torch.zeros(4))
    model = Around(nn.Linear(4, 2), lambda layer, x: layer(x + shift))
    assert counted_rows(model, lambda x, _: x**2, with_an_outlier()) == 8


class ScalingFactor(ScaledInput):
    """Rescales whatever it is multiplied with, as a quantised weight does to its input."""

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        if func in (torch.ops.aten.mm.default, torch.ops.aten.mul.Tensor):
            return func(*(x.values if isinstance(x, cls) else by_largest(x) for x in args))
        return cls(func(*(x.values if isinstance(x, cls) else x for x in args), **kwargs or {}))


@pytest.mark.parametrize("use", [functional.linear, torch.matmul, lambda x, w: x * w[0]])
def test_a_subclass_that_is_not_trained_sees_one_row(use):
    frozen = ScalingFactor(torch.randn(4, 4))
    model = Around(nn.Linear(4, 2), lambda layer, x: layer(use(x, frozen)))
    assert counted_rows(model, functional.mse_loss, with_an_outlier()) == 8


def test_a_weight_that_is_no_tensor_sees_one_row():
    frozen = ScalingFactor(torch.randn(4, 4))

    class Wrapped:
        ndim = 2

        @classmethod
        def __torch_function__(cls, func, _, args=(), kwargs=None):
            return func(args[0], frozen)

    model = Around(nn.Linear(4, 2), lambda layer, x: layer(functional.linear(x, Wrapped())))
    assert counted_rows(model, functional.mse_loss, with_an_outlier()) == 8


class ScalingKernels(TorchDispatchMode):
    def __torch_dispatch__(self, func, _, args=(), kwargs=None):
        if func is torch.ops.aten.addmm.default:
            args = (args[0], by_largest(args[1]), args[2])
        return func(*args, **kwargs or {})


class ScalingFunctions(TorchFunctionMode):
    def __torch_function__(self, func, _, args=(), kwargs=None):
        if func is functional.linear:
            args = (by_largest(args[0]), *args[1:])
        return func(*args, **kwargs or {})


def saving_eight_bits():
    def pack(x):
        step = x.detach().abs().max() / 127
        return (x.detach() / step).round().to(torch.int8), step

    return torch.autograd.graph.saved_tensors_hooks(pack, lambda saved: saved[0] * saved[1])


@pytest.mark.parametrize(
    ("in_forward", "around_answer"),
    [
        (saving_eight_bits, nullcontext),
        (nullcontext, saving_eight_bits),
        (ScalingKernels, nullcontext),
        (ScalingFunctions, nullcontext),
        (partial(torch.autocast, "cpu"), nullcontext),
    ],
)
def test_code_that_pytorch_calls_back_sees_one_row(in_forward, around_answer):
    def call(layers, x):
        with in_forward():
            return layers(x).float()

    model = Around(nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 2)), call)
    with around_answer():
        assert counted_rows(model, functional.mse_loss, with_an_outlier()) == 8


@pytest.mark.parametrize("mode", [ScalingKernels, ScalingFunctions, partial(torch.autocast, "cpu")])
def test_a_mode_that_would_reach_the_clipping_is_refused(mode):
    model = nn.Linear(4, 2)
    gradients = pytorch.gradients(model, functional.mse_loss, with_an_outlier())
    sent = pytorch.arrays(model)
    with mode(), pytest.raises(ValueError, match=f"{type(mode()).__name__} is active"):
        sum_of(sent, range(8), gradients)


def test_a_function_with_its_own_rule_for_vmap_sees_one_row():
    class Scale(torch.autograd.Function):
        forward = staticmethod(by_largest)
        setup_context = staticmethod(lambda *_: None)
        vmap = staticmethod(lambda _, axes, x: (by_largest(x), axes[0]))

    model = Around(nn.Linear(4, 2), lambda layer, x: layer(Scale.apply(x)))
    assert counted_rows(model, functional.mse_loss, with_an_outlier()) == 8


def test_a_narrow_convolution_with_channels_last_is_the_same_in_company():
    model = nn.Conv2d(1, 4, 3, (1, 2)).to(memory_format=torch.channels_last)
    dataset = TensorDataset(torch.randn(17, 1, 12, 3), torch.zeros(17))
    assert counted_rows(model, lambda x, _: x**2, dataset) == 17


@pytest.mark.parametrize("layer", [partial(nn.Linear, 3, 2), partial(nn.Conv1d, 2, 2, 2)])
def test_a_slice_that_is_changed_after_use_fails_in_company_as_it_does_alone(layer):
    def call(layer, x):
        x = x * 1
        out = layer(x[:, :2])
        x.mul_(2)
        return out

    dataset = TensorDataset(torch.randn(4, 4, 3), torch.zeros(4))
    assert counted_rows(Around(layer(), call), outputs, dataset) == 0


def test_a_nan_does_not_cross_rows_in_a_bfloat16_convolution():
    model = nn.Sequential(nn.Conv2d(3, 5, 3, padding=1), nn.Conv2d(5, 5, 3, 2)).bfloat16()
    images = torch.randn(8, 3, 12, 12).bfloat16()
    images[5] = torch.nan
    assert counted_rows(model, lambda x, _: x**2, TensorDataset(images, torch.zeros(8))) == 7


@pytest.mark.parametrize(
    ("function", "loss", "targets"),
    [
        (functional.embedding, lambda x, y: x * functional.embedding(y, torch.ones(3, 3)), [1, 3]),
        (functional.cross_entropy, functional.cross_entropy, [1, 3]),
        (functional.nll_loss, functional.nll_loss, [1, -1]),
        (functional.one_hot, lambda x, y: x * functional.one_hot(y, 3), [1, 3]),
        (
            functional.binary_cross_entropy,
            lambda x, y: functional.binary_cross_entropy(x[:, 0].sigmoid(), y),
            [1.0, torch.nan],
        ),
    ],
)
def test_a_value_on_which_a_gpu_would_assert_never_reaches_the_device(
    function, loss, targets, caplog, monkeypatch
):
    calls = []

    def watch(_, func, __, args=(), kwargs=None):
        calls.append(func)
        return func(*args, **kwargs or {})

    monkeypatch.setattr(DeviceContext, "__torch_function__", watch)
    model, dataset = nn.Linear(2, 3), [(torch.ones(2), y) for y in torch.tensor(targets)]
    with torch.device("cpu"):
        total = sum_of(pytorch.arrays(model), [1, 2], pytorch.gradients(model, loss, dataset))
    assert total.any()
    assert "1 of 2 people count as zero" in caplog.text
    assert calls.count(function) == 1  # For the sound row, once it is alone.
