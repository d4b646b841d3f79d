"""A PyTorch model's trainable weights as Flower's arrays, and its gradients and predictions."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from flwr.app import ArrayRecord
from numpy.typing import NDArray
from torch import nn

from fl_dpftrl import checks
from fl_dpftrl.frameworks import losses, scales, weights
from fl_dpftrl.silos.computing.predicting import Model, Predictor, Scale
from fl_dpftrl.silos.computing.sources import CHUNK_ROWS, Adapter, Arrays, Source

__all__ = ["arrays", "gradients", "load", "predictions"]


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
    model: nn.Module,
    loss: Callable[[Any, Any], Any] | None,
    dataset: Any,
    *,
    class_weight: losses.ClassWeight = None,
    batch_size: int = CHUNK_ROWS,
) -> Adapter:
    """Each row's gradient, for `fl_dpftrl.silos.answer`, which also loads the model.

    The model and the loss see every row as a batch of one, so no layer can mix records.

    Parameters
    ----------
    model : torch.nn.Module
        It runs in the mode and on the device that it is in. BatchNorm must be in `eval()` mode.
    loss : callable or None
        `loss(outputs, targets)`, such as `torch.nn.CrossEntropyLoss()`, whose `weight` or
        `pos_weight` outlasts the clipping. One that needs a tensor is given `outputs.logits`. With
        None, the model is given the labels, and its own `outputs.loss` is used.
    dataset : torch.utils.data.Dataset or list
        `dataset[i]` is `(*inputs, target)`, or a dict of the model's arguments and its "labels" or
        "label". Rows of one shape are much faster, so pad texts to a public length.
    class_weight : dict or list, optional
        Each class's weight, for a loss that has none of its own. It must not come from the records.
    batch_size : int
        The most rows that run at once. It limits the memory needed.
    """
    from fl_dpftrl.frameworks.pytorch import refusals

    refusals.refuse_arguments(model, dataset)
    refusals.refuse_mixing(model, loss)
    refusals.refuse_training(model, loss)
    class_weights = losses.weight_table(class_weight)
    return _Gradients(model, loss, dataset, class_weights, checks.whole("batch_size", batch_size))


def predictions(
    model: nn.Module, dataset: Any, *, outputs: str | None = None, batch_size: int = CHUNK_ROWS
) -> Predictor:
    """Each row's prediction, for `fl_dpftrl.silos.answer`, which also loads the model.

    Parameters
    ----------
    model : torch.nn.Module
        It runs in `eval()` mode, and is put back afterwards. For a row it gives one value, or one
        for each class, as a tensor or as `outputs.logits`.
    dataset : torch.utils.data.Dataset or list
        As for `gradients`. A target is a number, a class from 0 on, or one-hot.
    outputs : "logits" or "probabilities", optional
        By default they are probabilities if the model ends in a sigmoid or a softmax, and otherwise
        logits. Regression takes them as they are.
    batch_size : int
        The most rows that run at once. It limits the memory needed.
    """
    from fl_dpftrl.frameworks.pytorch import refusals

    refusals.refuse_arguments(model, dataset)
    scale = scales.stated(outputs)
    return _Predictions(model, dataset, scale, checks.whole("batch_size", batch_size))


@dataclass(frozen=True, repr=False)
class _Gradients(Adapter):
    model: nn.Module
    loss: Callable[[Any, Any], Any] | None
    dataset: Any
    class_weights: NDArray[Any] | None
    batch_size: int

    def __len__(self) -> int:
        return len(self.dataset)

    @contextmanager
    def open(self, arrays: Arrays, keys: Sequence[str], key: bytes) -> Iterator[Source]:
        from fl_dpftrl.frameworks.pytorch.reading import Reader
        from fl_dpftrl.frameworks.pytorch.row_gradients import RowGradients
        from fl_dpftrl.frameworks.pytorch.running import Runner

        load(self.model, arrays)
        device = self.model.get_parameter(keys[0]).device
        reader = Reader(self.dataset, self.model, device, key, own_loss=self.loss is None)
        runner = Runner(self.model, self.loss, reader, keys, key)
        table = self.class_weights
        shares = None if table is None else torch.tensor(table / table.max(), device=device)
        with _own_generator(device), torch.inference_mode(False), torch.enable_grad():
            yield RowGradients(runner, self.loss, shares).source(self.batch_size)


@dataclass(frozen=True, repr=False)
class _Predictions(Predictor):
    model: nn.Module
    dataset: Any
    scale: Scale | None
    batch_size: int

    def __len__(self) -> int:
        return len(self.dataset)

    @contextmanager
    def open(self, arrays: Arrays, key: bytes) -> Iterator[Model]:
        from fl_dpftrl.frameworks.pytorch.reading import Reader
        from fl_dpftrl.frameworks.pytorch.row_predictions import RowPredictions, inferring
        from fl_dpftrl.frameworks.pytorch.running import Runner

        load(self.model, arrays)
        device = self.model.get_parameter(next(iter(arrays))).device
        reader = Reader(self.dataset, self.model, device, key, own_loss=False)
        with _own_generator(device), inferring(self.model):
            runner = Runner(self.model, None, reader, (), key)
            yield RowPredictions(runner, self.scale).model(self.batch_size)


def _own_generator(device: torch.device) -> Any:
    return torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type)


def _numpy(parameter: torch.Tensor) -> NDArray[Any]:
    dtype = torch.promote_types(parameter.dtype, torch.float32)
    values: NDArray[Any] = parameter.detach().to("cpu", dtype).numpy()
    return values
