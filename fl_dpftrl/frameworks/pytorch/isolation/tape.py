"""Records the kernels of one shared call, and plays them for other rows without the model's Python.

Slots need narrow calls, and `vmap`, autograd and our checks take longer than a narrow call's
kernels. A tape follows the memory that is computed from its inputs, so whatever else it holds has
nothing of the recorded rows. Their values reach Python only through `opaque`, which is played too.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from fl_dpftrl.frameworks.pytorch import private

# Gives an argument from the tensors that a play has made so far.
_Getter = Callable[[dict[int, Tensor]], Any]


class NotTogetherError(Exception):
    """The rows must run one at a time."""


class OtherBranchError(Exception):
    """These rows take another way through the model than the recorded ones did."""


@dataclass(frozen=True)
class _Step:
    function: Callable[..., Any]
    args: list[_Getter]
    kwargs: list[tuple[str, _Getter]]
    made: list[tuple[int, int, tuple[int, ...]]]
    """For each result that is new memory: its place among them, its number and its strides."""
    answer: bool | None
    last_uses: list[int] = field(default_factory=list)


class Tape(private.DispatchMode):
    """Enter it to record, call `end`, and `play` it with inputs of the same shapes and strides."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self._steps: list[_Step] = []
        self._memory: dict[StorageWeakRef, tuple[int, tuple[Any, ...]]] = {}
        self._constants: set[StorageWeakRef | None] = set()
        self._last_use: dict[int, int] = {}
        self._inputs = [self._follow(x) for x in inputs]

    def end(self, outputs: Sequence[Tensor]) -> None:
        self._outputs = self._getter(list(outputs))
        for number, step in self._last_use.items():
            if step < len(self._steps):
                self._steps[step].last_uses.append(number)

    def play(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        held = {n: x for n, x in zip(self._inputs, inputs, strict=True) if n is not None}
        with torch.no_grad():
            for step in self._steps:
                kwargs = {name: get(held) for name, get in step.kwargs} if step.kwargs else {}
                out = step.function(*[get(held) for get in step.args], **kwargs)
                if step.answer is not None and out != step.answer:
                    raise OtherBranchError
                for place, number, strides in step.made:
                    held[number] = out[place] if isinstance(out, tuple | list) else out
                    if held[number].stride() != strides:  # Its views would cut across the rows.
                        raise NotTogetherError("A kernel lays out its result in several ways.")
                for number in step.last_uses:
                    del held[number]
            return list(self._outputs(held))

    def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _claims_to_view(func):
            # In inference mode, `reshape` and `contiguous` come here whole, and they may copy.
            out, given = func(*args, **kwargs), set(map(_storage, tensors([args, kwargs])))
            if all(_storage(x) in given for x in tensors(out)):
                return out
        written = set(map(_storage, _written(func, args, kwargs)))
        if not any(_storage(x) in self._memory for x in tensors([args, kwargs])):
            if written & self._constants:
                raise NotTogetherError("The model changes a tensor that the rows have used.")
            return func(*args, **kwargs)
        if not written <= self._memory.keys():
            raise NotTogetherError("The model writes rows to a tensor that they all share.")
        if _reads_values(func):  # One row's values would choose how all are computed.
            raise NotTogetherError(f"{func} reads the values of all rows at once.")
        return self._record(func, args, kwargs, answers=False)

    def opaque(self, function: Callable[..., Any], args: Sequence[Tensor]) -> Any:
        with private.without_dispatch_mode():
            return self._record(function, args, {}, answers=True)

    def _record(self, function: Any, args: Any, kwargs: dict[str, Any], *, answers: bool) -> Any:
        getters = list(map(self._getter, args)), [(k, self._getter(x)) for k, x in kwargs.items()]
        out = function(*args, **kwargs)
        results = enumerate(out if isinstance(out, tuple | list) else [out])
        made = [
            (place, number, x.stride())
            for place, x in results
            if isinstance(x, Tensor) and (number := self._follow(x)) is not None
        ]
        answer = out if answers and isinstance(out, bool) else None
        self._steps.append(_Step(function, *getters, made, answer))
        return out

    def _follow(self, x: Tensor) -> int | None:
        """Number the tensor's memory, unless it has a number."""
        storage = _storage(x)
        if storage is None or storage in self._constants:
            raise NotTogetherError("The rows make a tensor that has no plain memory of its own.")
        if storage in self._memory:
            return None
        number = len(self._memory)
        self._memory[storage], self._last_use[number] = (number, _layout(x)), len(self._steps)
        return number

    def _getter(self, x: Any) -> _Getter:
        if isinstance(x, tuple | list) and next(tensors(x), None) is not None:
            each = list(map(self._getter, x))
            return lambda held: [get(held) for get in each]
        if not isinstance(x, Tensor):
            return lambda _: x
        if (storage := _storage(x)) not in self._memory:
            self._constants.add(storage)
            constant = x.detach()
            return lambda _: constant
        (number, made), (kind, *view) = self._memory[storage], _layout(x)
        self._last_use[number] = len(self._steps)
        if kind != made[0]:
            raise NotTogetherError("The model reads a row's memory as another type.")
        if (kind, *view) == made:
            return lambda held: held[number]
        return lambda held: held[number].as_strided(*view)


def opaque(function: Callable[..., Any], *args: Tensor) -> Any:
    """Call our own `function` on whole tensors, outside `vmap`, and again in each play.

    It may raise, write to `args`, or return new tensors or a bool. It must get all that differs
    between calls through `args`. A play in which the bool differs raises OtherBranchError.
    """
    with private.outside_vmap():
        mode, values = private.dispatch_mode(), [x.data for x in args]
        return mode.opaque(function, values) if isinstance(mode, Tape) else function(*values)


def uncompiled() -> Any:
    """Run the original of a compiled model. There is none before the compiler is imported."""
    return torch.compiler.set_stance("force_eager") if private.has_compiler() else nullcontext()


def tensors(values: Any) -> Iterator[Tensor]:
    if isinstance(values, Tensor):
        yield values
    elif isinstance(values, dict | tuple | list):
        for x in values.values() if isinstance(values, dict) else values:
            yield from tensors(x)


def _storage(x: Tensor) -> StorageWeakRef | None:
    """All views of one memory give the same, however they were made."""
    plain = type(x) in (Tensor, torch.nn.Parameter) and x.layout == torch.strided
    return StorageWeakRef(x.untyped_storage()) if plain else None


def _layout(x: Tensor) -> tuple[Any, ...]:
    return (x.dtype, x.is_conj(), x.is_neg()), x.shape, x.stride(), x.storage_offset()


@cache
def _claims_to_view(func: Any) -> bool:
    return bool(func.is_view or func is private.unsafe_view or torch.Tag.inplace_view in func.tags)


@cache
def _reads_values(func: Any) -> bool:
    """Indexing does so for a mask, but `vmap` refuses a row's own."""
    tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    return func is not torch.ops.aten.index.Tensor and not tags.isdisjoint(func.tags)


def _written(func: Any, args: Any, kwargs: dict[str, Any]) -> Iterator[Tensor]:
    for place, argument in enumerate(private.schema_of(func).arguments):
        if argument.is_write:
            yield from tensors(args[place] if place < len(args) else kwargs.get(argument.name))
