"""Keeps a PyTorch module from carrying anything from one row to the next."""

import threading
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode

from fl_dpftrl.frameworks.pytorch.isolation.allowed import check_ranges, unwrapped
from fl_dpftrl.frameworks.pytorch.isolation.tape import tensors

# It is told each operation, with its positional and its named arguments and its result.
Notice: TypeAlias = Callable[[Any, Any, Mapping[str, Any], Any], None]

# These change arguments other than their first, and their names do not say so.
_RENORMS = (functional.embedding, functional.embedding_bag)
_AVERAGES = (functional.batch_norm, functional.instance_norm)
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
        new = list({id(layer): layer for layer in found if id(layer) not in originals}.values())
        encoders = [_Padding(x) for x in new if isinstance(x, nn.TransformerEncoder)]
        for layer in new:
            originals[id(layer)] = (layer, vars(layer))
            object.__setattr__(layer, "__dict__", copied(vars(layer)))
        for padding in encoders:
            padding.install()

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


class _Padding:
    """Gives a TransformerEncoder's own result, where it would run on nested tensors.

    Those leave zeros where a text is padded. PyTorch uses none under a mode such as ours, and
    `vmap` could not. This takes the place of `use_nested_tensor`, which only `forward` asks for.
    """

    def __init__(self, encoder: nn.TransformerEncoder) -> None:
        self._encoder, self._asked, self._padding = encoder, False, None
        self._is_trained = any(p.requires_grad for p in encoder.layers[0].parameters())

    def install(self) -> None:
        if getattr(self._encoder, "use_nested_tensor", False):
            self._encoder.use_nested_tensor = self
            self._encoder.layers[0].register_forward_pre_hook(self._before, with_kwargs=True)
            self._encoder.layers[-1].register_forward_hook(self._after)

    def __bool__(self) -> bool:
        self._asked = True
        return False

    def _before(self, layer: nn.Module, args: Any, kwargs: Mapping[str, Any]) -> None:
        asked, self._asked, mask = self._asked, False, kwargs.get("src_key_padding_mask")
        if not asked or layer.training or mask is None or kwargs.get("src_mask") is not None:
            return
        learns = torch.is_grad_enabled() and (self._is_trained or args[0].requires_grad)
        if args[0].ndim == 3 and not learns and not torch.is_autocast_enabled():
            padding = mask != 0
            self._padding = padding & (padding[:, 1:] >= padding[:, :-1]).all()

    def _after(self, _: nn.Module, __: Any, output: Tensor) -> Tensor:
        padding, self._padding = self._padding, None
        return output if padding is None else output.masked_fill(padding[..., None], 0)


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
        if name in _SETTERS or kwargs.get("inplace") or (name[-1:] == "_" and name[-2:] != "__"):
            targets = args[:1]
        elif func in _RENORMS and kwargs.get("max_norm") is not None:
            targets = args[1:2]
        elif func in _AVERAGES and (kwargs.get("training") or kwargs.get("use_input_stats")):
            targets = [*args[1:3], kwargs.get("running_mean"), kwargs.get("running_var")]
        elif "out" in kwargs:
            targets = tensors(kwargs["out"])
        else:
            return []
        return [p for x in targets for p in self._by_storage.get(_address(x), [])]


class OneRow(TorchFunctionMode):  # type: ignore[misc]
    """Watches a row outside `vmap`: checks its indices, and saves a parameter that it writes to."""

    def __init__(self, parameters: Parameters, notice: Notice) -> None:
        super().__init__()
        self._parameters, self._notice = parameters, notice
        self._saved: dict[Tensor, tuple[Tensor, Tensor]] = {}

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        check_ranges(func, args, kwargs)
        for parameter in self._parameters.written_by(func, args, kwargs):
            if parameter not in self._saved:
                self._saved[parameter] = (parameter.data, parameter.data.clone())
        result = func(*args, **kwargs)
        self._notice(func, args, kwargs, result)
        return result

    @contextmanager
    def undoing(self) -> Iterator[None]:
        try:
            yield
        finally:
            for parameter, (data, values) in self._saved.items():
                parameter.data = data.copy_(values)


def _address(x: object) -> int | None:
    """The rows' copies of a trained weight are one memory too, which some kernels write to."""
    if isinstance(x, Tensor):
        with suppress(RuntimeError):  # A sparse or quantised tensor may have no storage.
            return int(unwrapped(x).untyped_storage().data_ptr())
    return None
