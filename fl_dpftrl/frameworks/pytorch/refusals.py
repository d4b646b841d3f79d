"""What is wrong with a PyTorch model, loss or data set whatever the records hold."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.utils.parametrize import ParametrizationList
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from fl_dpftrl.frameworks.pytorch import private
from fl_dpftrl.silos.computing.sources import WrongSetupError
from fl_dpftrl.silos.own_log import NOT_COVERED, log

# PyTorch's errors that no value could mend.
_MISFIT = re.compile(
    r"shapes cannot be multiplied|to have (the same dtype|\d+ channels)|must have the same dtype"
    r"|type \(.*\) should be the same|Expected all tensors to be on the same device"
)


def refuse_arguments(model: object, dataset: Any) -> None:
    if not isinstance(model, nn.Module):
        raise ValueError(f"model must be a torch.nn.Module, and is a {type(model).__name__}.")
    kind = type(dataset).__name__
    if isinstance(dataset, DataLoader):
        raise ValueError(
            "dataset is a DataLoader. The silo draws its own rows, so give its dataset."
        )
    if isinstance(dataset, IterableDataset):
        raise ValueError(
            f"dataset is an IterableDataset ({kind}), and the silo reads rows by their number. "
            "Give a data set with __getitem__ and __len__, such as list(dataset)."
        )
    by_number = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
    by_name = isinstance(dataset, Mapping) or hasattr(dataset, "iloc")
    one_array = hasattr(dataset, "dtype") and hasattr(dataset, "shape")
    no_target = type(dataset) is TensorDataset and len(dataset.tensors) < 2
    if not by_number or by_name or one_array or no_target:
        raise ValueError(
            f"dataset[i] must be a row, either (*inputs, target) or a dict, and this {kind} has no "
            "such rows. For arrays, use TensorDataset(inputs, targets)."
        )


@contextmanager
def fitting() -> Iterator[None]:
    """Run a made-up row in this. It may fail for its values, which says nothing of the records."""
    try:
        yield
    except WrongSetupError:
        raise
    except Exception as error:
        if isinstance(error, RuntimeError) and _MISFIT.search(str(error)):
            log.exception("%s The model does not take the data set's tensors.", NOT_COVERED)
            raise ValueError(
                "The data set's tensors do not fit the model, in their type, shape or device. "
                "NumPy's float64 is the usual cause. The silo's own log has the details."
            ) from None


def modules_of(model: nn.Module, loss: object) -> list[nn.Module]:
    """The model, and the loss if that is another module or a method of one."""
    owner = getattr(loss, "__self__", loss)
    return [model, owner] if isinstance(owner, nn.Module) and owner is not model else [model]


def refuse_training(model: nn.Module, loss: object) -> None:
    if isinstance(loss, type):
        raise ValueError(f"loss is the class {loss.__name__}. Give {loss.__name__}().")
    if loss is not None and not callable(loss):
        raise ValueError(f"loss must be a function (outputs, targets), and is {loss!r}.")
    if type(loss).__module__.startswith("opacus."):
        raise ValueError("loss is wrapped by Opacus. The silo clips, so give the original.")
    for where, layer in _layers(model, loss):
        if any(p.requires_grad for p in _spectrally_normed(layer)):
            raise ValueError(
                f"{where} has a spectral norm, whose estimate lives in a buffer that neither "
                "travels nor lasts, so it would stop normalising. Freeze the layer, or register a "
                "parametrization that returns weight / torch.linalg.matrix_norm(weight, 2)."
            )


def _spectrally_normed(layer: nn.Module) -> Iterator[torch.Tensor]:
    """PyTorch has two such norms, a parametrization and an older hook."""
    is_parametrization = isinstance(layer, ParametrizationList)
    if is_parametrization and any(hasattr(step, "n_power_iterations") for step in layer):
        yield from layer.parameters()
    buffers = dict(layer.named_buffers(recurse=False))
    for name, parameter in layer.named_parameters(recurse=False):
        if name.endswith("_orig") and name.removesuffix("orig") + "u" in buffers:
            yield parameter


def _layers(model: nn.Module, loss: object) -> Iterator[tuple[str, nn.Module]]:
    for owner, root in zip(("model", "loss"), modules_of(model, loss), strict=False):
        for name, layer in root.named_modules():
            yield f"Layer {name!r} ({type(layer).__name__}) of the {owner}", layer


def refuse_mixing(model: nn.Module, loss: object) -> None:
    """With one row at a time these would not fail, but would compute something else."""
    for where, layer in _layers(model, loss):
        wraps = type(layer).__module__.startswith("opacus.grad_sample")
        if wraps or hasattr(layer, "autograd_grad_sample_hooks"):
            raise ValueError(
                f"{where} is wrapped by Opacus, whose hooks would take the gradients. The silo "
                "clips by itself, so leave out make_private, or call to_standard_module()."
            )
        if isinstance(layer, torch.jit.ScriptModule):
            raise ValueError(f"{where} is TorchScript, which hides its state. Use the original.")
        tracks = getattr(layer, "track_running_stats", False)
        if isinstance(layer, private.BatchNorm) and (layer.training or not tracks):
            raise ValueError(
                f"{where} uses the statistics of its batch, which mixes records. Replace it with "
                "GroupNorm or LayerNorm, or keep its running statistics and call eval() on it."
            )
        if tracks and layer.training:
            raise ValueError(f"{where} keeps statistics of records. Set track_running_stats=False.")
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.max_norm is not None:
            raise ValueError(f"{where} lets one record rescale weights. Set max_norm=None.")
        if any(any(private.hooks_of(p)) for p in layer.parameters(recurse=False)):
            raise ValueError(
                f"{where} has a hook on a parameter's gradient, which a row's own copy of the "
                "parameter would not run. Do its work in forward."
            )


def refuse_modes(device: torch.device) -> None:
    """A default device is a mode too, but changes no value."""
    modes = (private.dispatch_mode(), *private.function_modes())
    names = [type(x).__name__ for x in modes if x and type(x) is not private.DeviceContext]
    if torch.is_autocast_enabled(device.type):
        names.append("autocast")
    if names:
        raise ValueError(
            f"PyTorch's mode {names[0]} is active, and could change how records are clipped and "
            "summed. Enter it inside the model's forward, not around answer."
        )
