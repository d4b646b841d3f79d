"""From a data set's rows to a batch of tensors, which is always `(*inputs, target)`."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.data import TensorDataset, default_collate

from fl_dpftrl.aggregation.randomness import derive
from fl_dpftrl.frameworks import losses
from fl_dpftrl.frameworks.pytorch.isolation.state import forgetting
from fl_dpftrl.frameworks.pytorch.isolation.tape import NotTogetherError
from fl_dpftrl.silos import generators
from fl_dpftrl.silos.computing.slots import Call, RowsDisagreeError
from fl_dpftrl.silos.computing.sources import WrongSetupError

_RAGGED = "The rows differ in their keys, types or shapes."
_TARGETS = ("labels", "label", "target")


class Reader:
    """With `own_loss`, a dict's target goes to the model too, as in Hugging Face's `Trainer`."""

    def __init__(
        self, dataset: Any, model: nn.Module, device: torch.device, key: bytes, *, own_loss: bool
    ) -> None:
        self._dataset, self._model, self._own_loss = dataset, model, own_loss
        self.device, self._key = device, key
        self._parameters = inspect.signature(model.forward).parameters

    def read(self, call: Call) -> Any:
        if type(self._dataset) is TensorDataset:
            tensors = self._dataset.tensors
            batch = [x.index_select(0, torch.tensor(call.rows, device=x.device)) for x in tensors]
        else:
            read = {i: self._item(int(call.rows[i]), call.tags[i]) for i in set(call.originals)}
            # Collating would take the first row's keys, and promote all rows to the widest type.
            if len(call.rows) > 1:
                kinds: dict[object, int] = {}
                side = {i: kinds.setdefault(outline(item), len(kinds)) for i, item in read.items()}
                if len(kinds) > 1:
                    raise RowsDisagreeError([side[i] for i in call.originals], _RAGGED)
            batch = default_collate([read[i] for i in call.originals])
        return each(lambda x: x.to(self.device), batch)

    def made_up(self) -> Any:
        """Rows that are nobody's, or None. Only a TensorDataset's outline needs no record."""
        if type(self._dataset) is not TensorDataset:
            return None
        return [
            torch.from_numpy(losses.made_up(x.shape[1:], x.is_floating_point(), seed)).to(
                self.device, x.dtype
            )
            for seed, x in enumerate(self._dataset.tensors)
        ]

    def seed(self, *labels: str | int) -> None:
        key = derive(self._key, *labels)
        if self.device.type != "cpu":
            torch.manual_seed(int.from_bytes(key[:8]))
        generators.seed(key)

    def _item(self, row: int, tag: int) -> Any:
        self.seed("data", tag)
        with forgetting((), {}):
            item = self._dataset[row]
        if isinstance(item, Mapping):
            return self._of_columns(item)
        if not isinstance(item, tuple | list) or len(item) < 2:
            raise WrongSetupError("dataset[i] must be the tuple (*inputs, target), or a dict")
        return item

    def _of_columns(self, item: Mapping[str, Any]) -> Any:
        """Texts are left out, and so are columns that the model has no argument for."""
        columns = {
            name: torch.as_tensor(x) if isinstance(x, list | float) else x
            for name, x in item.items()
            if _is_numeric(x)
        }
        name = next((name for name in _TARGETS if name in columns), None)
        if name is None and not self._own_loss:
            raise WrongSetupError(f"a row that is a dict must hold numbers under one of {_TARGETS}")
        target = columns.pop(name) if name else 0
        known = {name: x for name, x in columns.items() if name in self._parameters}
        if len(columns) == 1 and not known and not self._own_loss and not self._takes_any():
            return *columns.values(), target
        inputs = columns if self._takes_any() else known
        if name and self._own_loss:
            inputs[name if name in self._parameters else "labels"] = target
        return inputs, target

    def _takes_any(self) -> bool:
        return any(p.kind is p.VAR_KEYWORD for p in self._parameters.values())


def outline(x: Any) -> object:
    """All of a row but its values."""
    if isinstance(x, torch.Tensor | np.ndarray | np.number | np.bool):
        return type(x), x.dtype, x.shape
    if isinstance(x, int | float):
        return type(x)
    if isinstance(x, Mapping):
        return type(x), *((name, outline(value)) for name, value in x.items())
    if isinstance(x, tuple | list):
        return type(x), *map(outline, x)
    raise NotTogetherError(f"Every row would see the other rows' {type(x).__name__}.")


def each(change: Callable[..., torch.Tensor], batch: Any) -> Any:
    """Change each tensor of a nested batch. A tokenizer's output becomes a plain dict."""
    if isinstance(batch, torch.Tensor):
        return change(batch)
    if isinstance(batch, tuple | list):
        return [each(change, x) for x in batch]
    if isinstance(batch, Mapping):
        return {name: each(change, x) for name, x in batch.items()}
    return batch


def _is_numeric(x: Any) -> bool:
    if isinstance(x, list):
        return not x or _is_numeric(x[0])
    if isinstance(x, np.ndarray | np.generic):
        return x.dtype.kind in "biuf"
    return isinstance(x, torch.Tensor | int | float)
