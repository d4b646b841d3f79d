"""Keeps a PyTorch module from carrying anything from one row to the next."""

import threading
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode

from fl_dpftrl.frameworks.pytorch.allowed import check_ranges, differs_by_row

_SETTERS = ("__set__", "__setitem__", "__iand__", "__ior__", "__ixor__")


@contextmanager
def forgetting(layers: Iterable[nn.Module], stand_ins: Mapping[int, Tensor]) -> Iterator[None]:
    """Give each layer a copy of its buffers and attributes, and drop the copy afterwards.

    That goes for any other module that the block calls too, such as one that a loss function holds.
    Parameters are not copied. One whose `id` is in `stand_ins` is replaced.
    """
    originals: dict[int, tuple[nn.Module, dict[str, Any]]] = {}
    copies, thread = dict(stand_ins), threading.get_ident()

    def copied(x: Any) -> Any:
        kind = type(x)
        if kind is dict or kind is OrderedDict:
            return kind({name: copied(value) for name, value in x.items()}) if x else kind()
        if kind is list or kind is tuple:
            return kind(map(copied, x))
        if kind is Tensor and id(x) not in copies:
            copies[id(x)] = x.clone()
        return x.copy() if kind is set or kind is deque else copies.get(id(x), x)

    def cover(found: Iterable[nn.Module]) -> None:
        for layer in found:
            if id(layer) not in originals:
                originals[id(layer)] = (layer, vars(layer))
                object.__setattr__(layer, "__dict__", copied(vars(layer)))

    def called(layer: nn.Module, _: object) -> None:
        if id(layer) not in originals and threading.get_ident() == thread:
            cover(list(layer.modules()))

    try:
        cover(layers)
        with register_module_forward_pre_hook(called):
            yield
    finally:
        for layer, attributes in originals.values():
            object.__setattr__(layer, "__dict__", attributes)


class Parameters:
    """The layers' own parameters, which can be too large to copy for every call."""

    def __init__(self, layers: Iterable[nn.Module]) -> None:
        self._by_storage: dict[int | None, list[Tensor]] = defaultdict(list)
        for layer in layers:
            for parameter in layer.parameters(recurse=False):
                if address := _address(parameter):
                    self._by_storage[address].append(parameter)

    def written_by(self, func: Any, args: Any, kwargs: Mapping[str, Any]) -> list[Tensor]:
        name = getattr(func, "__name__", "")
        in_place = name in _SETTERS or (name.endswith("_") and not name.endswith("__"))
        target = args[0] if in_place and args else kwargs.get("out")
        return [] if target is None else self._by_storage.get(_address(target), [])


class OneRow(TorchFunctionMode):  # type: ignore[misc]
    """Watches a row outside `vmap`: checks its indices, and saves a parameter that it writes to."""

    def __init__(self, parameters: Parameters) -> None:
        super().__init__()
        self._parameters = parameters
        self._saved: dict[Tensor, tuple[Tensor, Tensor]] = {}

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        check_ranges(func, args, kwargs or {})
        for parameter in self._parameters.written_by(func, args, kwargs or {}):
            if parameter not in self._saved:
                self._saved[parameter] = (parameter.data, parameter.data.clone())
        return func(*args, **kwargs or {})

    @contextmanager
    def undoing(self) -> Iterator[None]:
        try:
            yield
        finally:
            for parameter, (data, values) in self._saved.items():
                parameter.data = data.copy_(values)


def _address(x: object) -> int | None:
    if isinstance(x, Tensor) and not differs_by_row(x):
        with suppress(RuntimeError):  # A sparse or quantised tensor may have no storage.
            return int(x.untyped_storage().data_ptr())
    return None
