"""A PyTorch model's trainable weights as Flower's arrays, and its gradients for a silo."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from flwr.app import ArrayRecord
from numpy.typing import NDArray
from torch import nn
from torch.utils.data import DataLoader

from fl_dpftrl import checks
from fl_dpftrl.frameworks import weights
from fl_dpftrl.silos.computing.sources import CHUNK_ROWS, Adapter, Arrays, Source

__all__ = ["arrays", "gradients", "load"]


def arrays(model: nn.Module) -> ArrayRecord:
    """The parameters that require a gradient, by name, with a tied one once.

    bfloat16 and float16 become float32. After `load`, a weight that training has not moved comes
    back as it was sent, and not as the model's type rounded it.
    """
    trainable = {name: _numpy(p) for name, p in model.named_parameters() if p.requires_grad}
    return weights.record(model, trainable)


def load(model: nn.Module, arrays: Mapping[str, Any]) -> None:
    """Copy what `arrays` made into the model, keeping each parameter's type and device.

    Raises a ValueError, and changes nothing, if a trainable parameter is missing, a key is unknown
    or a shape differs.
    """
    parameters = dict(model.named_parameters())
    shapes = {name: tuple(p.shape) for name, p in parameters.items()}
    sent = weights.checked(arrays, shapes, [n for n, p in parameters.items() if p.requires_grad])
    with torch.no_grad():
        for name, values in sent.items():
            parameters[name].copy_(
                torch.from_numpy(values if values.flags.carray else values.copy())
            )
    narrow = [name for name in sent if parameters[name].element_size() < 4]
    weights.remember(model, sent, {name: _numpy(parameters[name]) for name in narrow})


def gradients(
    model: nn.Module, loss: Callable[[Any, Any], Any], dataset: Any, *, batch_size: int = CHUNK_ROWS
) -> Adapter:
    """Each row's gradient, for `fl_dpftrl.silos.answer`, which also loads the model.

    The model and the loss see every row as a batch of one, so no layer can mix records.

    Parameters
    ----------
    model : torch.nn.Module
        It runs in the mode and on the device that it is in. BatchNorm must be in `eval()` mode.
    loss : callable
        `loss(outputs, targets)`, such as `torch.nn.CrossEntropyLoss()`.
    dataset : torch.utils.data.Dataset or list
        `dataset[i]` is `(*inputs, target)`. A dict as the only input gives the model keyword
        arguments. Rows of one shape are much faster, so pad texts to a public length.
    batch_size : int
        The most rows that run at once. It limits the memory needed.
    """
    from fl_dpftrl.frameworks.pytorch.allowed import refuse_mixing

    if not callable(loss):
        raise ValueError(f"loss must be a function (outputs, targets), and is {loss!r}.")
    if isinstance(dataset, DataLoader):
        raise ValueError(
            "dataset is a DataLoader. The silo draws its own rows, so give its dataset."
        )
    refuse_mixing(model, loss)
    return _Gradients(model, loss, dataset, checks.whole("batch_size", batch_size))


@dataclass(frozen=True, repr=False)
class _Gradients(Adapter):
    model: nn.Module
    loss: Callable[[Any, Any], Any]
    dataset: Any
    batch_size: int

    def __len__(self) -> int:
        return len(self.dataset)

    @contextmanager
    def open(self, arrays: Arrays, keys: Sequence[str], key: bytes) -> Iterator[Source]:
        from fl_dpftrl.frameworks.pytorch.rows import RowGradients

        load(self.model, arrays)
        rows = RowGradients(self.model, self.loss, self.dataset, keys, key, self.batch_size)
        devices = [] if rows.device.type == "cpu" else [rows.device]
        with torch.random.fork_rng(devices, device_type=rows.device.type), torch.enable_grad():
            yield Source(rows.forms, rows.chunk_rows, rows.overhead())


def _numpy(parameter: torch.Tensor) -> NDArray[Any]:
    dtype = torch.promote_types(parameter.dtype, torch.float32)
    values: NDArray[Any] = parameter.detach().to("cpu", dtype).numpy()
    return values
