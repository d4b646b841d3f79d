"""PyTorch is not in .venv, so pytest ignores this folder. .ci/pytorch installs it and runs it."""

import copy
import subprocess
import sys

import pytest
import torch
from flwr.app import ArrayRecord
from torch import nn

from tests.strategies.federation import Nodes, plan_of, reply_with, strategy_of, train
from tests.strategies.numpy_clients import Clients, legacy_of, secure_clients, secure_of, work

# The noise in a weight is several times the initial variance of 1.
HEAVY_NOISE = {"clipping_norm": 5.0, "num_sampled_clients": 3, "seed": 0}


def make_model(dtype):
    torch.manual_seed(0)
    layers = [nn.Conv1d(2, 16, 3), nn.BatchNorm1d(16), nn.Tanh(), nn.Flatten(), nn.Linear(16, 1)]
    return nn.Sequential(*layers).to(dtype), torch.randn(8, 2, 3).to(dtype)


def loaded(model, arrays):
    model = copy.deepcopy(model)
    model.load_state_dict(dict(zip(model.state_dict(), map(torch.tensor, arrays), strict=True)))
    return model


def fit(model, features, arrays):
    model = loaded(model, arrays).train()
    model(features).abs().mean().backward()
    torch.optim.SGD(model.parameters(), lr=1e-3).step()
    return model.state_dict()


def listed(state_dict):
    return [tensor.numpy() for tensor in state_dict.values()]


def by_message(model, features, **options):
    def answer(message):
        sent = message.content["arrays"].to_numpy_ndarrays()
        return reply_with(message, ArrayRecord(fit(model, features, sent)))

    strategy = strategy_of(plan_of(3, 1), **HEAVY_NOISE, **options)
    train(strategy, Nodes(3, answer), ArrayRecord(model.state_dict()))
    return strategy


def older_api(model, features, make=legacy_of, clients=Clients, **options):
    strategy = make(plan_of(3, 1), listed(model.state_dict()), **HEAVY_NOISE, **options)
    work(strategy, clients(3, lambda _, sent, __: (listed(fit(model, features, sent)), 1, {})))
    return strategy


def secure(model, features, **options):
    return older_api(model, features, secure_of, secure_clients, **options)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("run", [by_message, older_api, secure])
def test_batch_norm_stays_finite_where_a_variance_would_go_negative(run, dtype, caplog):
    model, features = make_model(dtype)
    unguarded = run(model, features, nonnegative_keys=[]).arrays.to_numpy_ndarrays()
    assert loaded(model, unguarded).eval()(features).isnan().all()

    caplog.clear()
    arrays = run(model, features).arrays.to_numpy_ndarrays()

    assert caplog.text.count(" 3 usable") == 3
    assert [x.dtype for x in arrays] == [x.dtype for x in listed(model.state_dict())]
    final = loaded(model, arrays).eval()
    assert final(features).isfinite().all()
    assert [key for key, x in final[1].state_dict().items() if x.min() > 0] == ["running_var"]
    assert final[1].num_batches_tracked == 0


def test_pytorch_itself_refuses_to_hand_flower_bfloat16():
    model, _ = make_model(torch.bfloat16)
    with pytest.raises(TypeError, match="BFloat16"):
        ArrayRecord(model.state_dict())


def test_arrays_and_load_work_when_pytorch_s_private_names_are_gone():
    program = """
import sys, torch
sys.modules["fl_dpftrl.frameworks.pytorch.private"] = None
from fl_dpftrl.frameworks import pytorch
one, other = torch.nn.Linear(2, 1), torch.nn.Linear(2, 1)
pytorch.load(other, pytorch.arrays(one))
assert other.weight.equal(one.weight)
print("loaded")
pytorch.gradients(one, torch.nn.MSELoss(), [])
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout == "loaded\n"
    assert "ModuleNotFoundError" in done.stderr
