"""Checks each operation inside `torch.func.vmap`, and runs common layers with shared weights.

Each stand-in is an operation that treats its leading axis row by row. It keeps the layer's input,
and the gradient of its output then gives each row's gradient of the weight.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fl_dpftrl.frameworks.pytorch import private
from fl_dpftrl.frameworks.pytorch.allowed import (
    check_origin,
    check_ranges,
    check_together,
    decisive,
    differs_by_row,
    vouch_for,
)
from fl_dpftrl.frameworks.pytorch.draws import RowDraws
from fl_dpftrl.frameworks.pytorch.state import Parameters
from fl_dpftrl.frameworks.pytorch.tape import NotTogetherError, opaque
from fl_dpftrl.silos.computing.forms import TERMS, WIDEST, Dense, Form, Outer, ghost_squares, wide
from fl_dpftrl.silos.computing.slots import RowsDisagreeError


@dataclass(frozen=True)
class Lookup:
    """An embedding's `Outer`, whose left vectors are one-hot. `table` has only a shape."""

    places: Tensor
    right: Tensor
    table: Tensor

    def dense(self) -> Tensor:
        right = wide(self.right)
        total = right.new_zeros(*self.table.shape[:2], right.shape[2])
        return total.scatter_add_(1, self.places[..., None].expand_as(right), right).flatten(1)

    def pooled(self, people: int) -> Form:
        places, width = self.places.reshape(people, -1), self.right.shape[2]
        right, table = self.right.reshape(people, -1, width), self.table[:people]
        terms = places.shape[1]
        if terms * (terms + width) >= table.shape[1] * width or terms > TERMS or width > WIDEST:
            return Dense(Lookup(places, right, table).dense()).pooled(people)
        return Lookup(places, wide(right), table)

    def squares(self) -> Tensor:
        same = self.places[:, :, None] == self.places[:, None, :]
        return ghost_squares(wide(same), self.right @ self.right.mT)

    def summed(self) -> Tensor:
        right = wide(self.right).flatten(0, 1)
        total = right.new_zeros(self.table.shape[1], right.shape[1])
        return total.index_add_(0, self.places.flatten(), right).flatten()

    def add_to(self, total: Tensor, weights: Tensor) -> None:
        places, terms = self.places.flatten(), (self.right * weights[:, None, None]).flatten(0, 1)
        for some_places, some_terms in zip(places.split(TERMS), terms.split(TERMS), strict=True):
            # Each line of the total is rounded once a block, as the margin assumes.
            lines, line_of = some_places.unique(return_inverse=True)
            sums = terms.new_zeros(len(lines), terms.shape[1]).index_add_(0, line_of, some_terms)
            total.view(-1, terms.shape[1]).index_add_(0, lines, sums)


class Interceptor(TorchFunctionMode):  # type: ignore[misc]
    def __init__(
        self, leaves: Mapping[str, Tensor], originals: Tensor, draws: RowDraws, shared: Parameters
    ) -> None:
        super().__init__()
        self._leaves, self._rows, self._draws = leaves, len(originals), draws
        self._originals = originals
        self._parameters = shared
        self._makers: list[Callable[[Tensor], dict[str | None, Form]]] = []
        self._errors: list[Exception] = []
        self.outputs: list[Any] = []

    @contextmanager
    def watching(self, copies: dict[str, Tensor], row: Any) -> Iterator[None]:
        """`copies` are the trained weights, and `row` the data, as they are inside `vmap`."""
        vouch_for([copies, row])
        self._keys = {id(copy): key for key, copy in copies.items()}
        self._level = private.current_level()
        try:
            with self:
                yield
            # A model that catches one row's error would send all rows down its other path.
            if self._errors:
                raise self._errors[0]
        finally:
            self._errors.clear()

    def forms(self, gradients: Sequence[Tensor | None]) -> defaultdict[str | None, list[Form]]:
        """Each weight's forms, given the gradients of `outputs`."""
        found = defaultdict(list)
        for make, gradient in zip(self._makers, gradients, strict=True):
            for key, form in make(gradient).items() if gradient is not None else ():
                found[key].append(form)
        self._makers.clear()
        self.outputs.clear()
        return found

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            check_origin([args, kwargs], types)
            result = self._call(func, types, args, kwargs or {})
        except Exception as error:
            self._errors.append(error)
            raise
        vouch_for(result)
        return result

    def _call(self, func: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if private.maybe_current_level() != self._level:
            raise NotTogetherError("The model uses a transform of its own.")
        for x in decisive(func, [args, kwargs]):
            opaque(_align, self._whole(x), self._originals)
        check_ranges(func, args, kwargs)
        if self._parameters.written_by(func, args, kwargs):
            raise NotTogetherError("The model writes to a parameter that all rows share.")
        if func is functional.multi_head_attention_forward:  # Its own operations are intercepted.
            with self:
                return torch.overrides.redispatch_function(func, types, args, kwargs)
        for owner, stand_ins in ((self, _LAYERS), (self._draws, _DRAWS)):
            if func in stand_ins and (out := stand_ins[func](owner, *args, **kwargs)) is not None:
                return out
        check_together(func, [args, kwargs])
        return func(*args, **kwargs)

    def _whole(self, x: Tensor) -> Tensor:
        return private.remove_batch_dim(x, self._level, self._rows, 0)

    def _run(self, function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """Leave `vmap` and enter it again, as it does itself.

        The public way, an `autograd.Function` with a rule, took a sixth of an MLP's whole step.
        """
        return private.add_batch_dim(function(self._whole(x)), 0, self._level)

    def _key(self, weight: Tensor | None) -> str | None:
        return self._keys.get(id(weight))

    def _shared(self, weight: Tensor | None) -> Any:
        key = self._key(weight)
        return weight if key is None else self._leaves[key]

    def _shareable(self, weight: Tensor, bias: Tensor | None) -> bool:
        """A computed bias might differ by row."""
        plain = bias is None or self._key(bias) is not None or isinstance(bias, torch.nn.Parameter)
        return self._key(weight) is not None and plain and torch.is_grad_enabled()

    def _keep(
        self, given: Tensor, x: Tensor, out: Tensor, make: Callable[..., dict[str | None, Form]]
    ) -> None:
        """`x` is made from `given`. Whether it is a copy can depend on the number of rows."""
        given, x, version = given.detach(), x.detach(), private.version_of(given)

        def checked(gradient: Tensor) -> dict[str | None, Form]:
            if private.version_of(given) != version:
                raise RuntimeError("A layer's input was changed in place after the layer used it.")
            return make(x, gradient)

        # The edge stays right when the model goes on to change `out` in place.
        self.outputs.append(torch.autograd.graph.get_gradient_edge(out))
        self._makers.append(checked)

    def _linear(
        self, input: Tensor, weight: Tensor, bias: Tensor | None = None, *, flipped: bool = False
    ) -> Tensor | None:
        # Outside `vmap`, one number for each row would pass for one row's features.
        if input.ndim == 0 or weight.ndim != 2 or (bias is not None and bias.ndim != 1):
            return None
        if not self._shareable(weight, bias):
            return None
        weight_key, bias_key = self._key(weight), self._key(bias)
        matrix, offset = self._shared(weight), self._shared(bias)

        def make(x: Tensor, gradient: Tensor) -> dict[str | None, Form]:
            gradient = gradient.reshape(*x.shape[:2], -1).to(x.dtype)
            outer = Outer(x, gradient) if flipped else Outer(gradient, x)
            return {weight_key: outer} | (
                {bias_key: Dense(_over_terms(gradient))} if bias_key else {}
            )

        def run(whole: Tensor) -> Tensor:
            x = whole.reshape(len(whole), -1, whole.shape[-1]).contiguous()
            out = functional.linear(x.flatten(0, 1), matrix.T if flipped else matrix, offset)
            self._keep(whole, x, out, make)
            return out.view(*whole.shape[:-1], -1)

        return self._run(run, input)

    def _addmm(self, *args: Tensor, **options: Any) -> Tensor | None:
        """The linear layer of Hugging Face's GPT-2."""
        if options or len(args) != 3:
            return None
        return self._linear(args[1], args[2], args[0], flipped=True)

    def _convolution(
        self,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
        *,
        axes: int,
    ) -> Tensor | None:
        batched = input.ndim == weight.ndim == axes + 2
        if not self._shareable(weight, bias) or not batched or isinstance(padding, str):
            return None
        weight_key, bias_key = self._key(weight), self._key(bias)
        kernel, offset = self._shared(weight), self._shared(bias)
        steps = (stride, padding, dilation)
        convolve, kernel_gradient = _CONVOLUTIONS[axes]

        def make(x: Tensor, gradient: Tensor) -> dict[str | None, Form]:
            rows, gradient = len(x), gradient.unflatten(0, x.shape[:2]).to(x.dtype)
            # Each row's channels become groups of their own, with a kernel of their own.
            images, outputs = (each.transpose(0, 1).flatten(1, 2) for each in (x, gradient))
            shape = (rows * len(kernel), *kernel.shape[1:])
            kernels = kernel_gradient(images, shape, outputs, *steps, rows * groups)
            return {weight_key: Dense(kernels.unflatten(0, (rows, -1)))} | (
                {bias_key: Dense(gradient.flatten(3).sum((1, 3)))} if bias_key else {}
            )

        def run(whole: Tensor) -> Tensor:
            x = row_major(whole)
            out = convolve(x.flatten(0, 1), row_major(kernel), offset, *steps, groups)
            self._keep(whole, x, out, make)
            return out.unflatten(0, x.shape[:2])

        return self._run(run, input)

    def _max_pool(self, input: Tensor, *args: Any, **options: Any) -> Tensor | None:
        """A processor finds the same maxima several times as quickly if channels come last."""
        if input.ndim != 4 or not input.is_cpu or not differs_by_row(input):
            return None

        def run(whole: Tensor) -> Tensor:
            x = whole.flatten(0, 1).contiguous(memory_format=torch.channels_last)
            out = functional.max_pool2d(x, *args, **options)
            return row_major(out).unflatten(0, whole.shape[:2])

        return self._run(run, input)

    def _embedding(
        self, input: Tensor, weight: Tensor, padding_idx: int | None = None, **options: Any
    ) -> Tensor | None:
        if options["max_norm"] is not None:
            return None
        if not differs_by_row(weight):  # A frozen table.
            return functional.embedding(input, weight, padding_idx, **options)
        if not self._shareable(weight, None) or options["scale_grad_by_freq"]:
            return None
        key, table = self._key(weight), self._shared(weight)

        def make(places: Tensor, gradient: Tensor) -> dict[str | None, Form]:
            if padding_idx is not None:
                gradient = gradient.masked_fill((places == padding_idx % len(table))[..., None], 0)
            return {key: Lookup(places, gradient, gradient.new_empty(len(places), len(table), 0))}

        def run(whole: Tensor) -> Tensor:
            places = whole.reshape(len(whole), -1)
            out = functional.embedding(places.flatten(), table)
            self._keep(whole, places.long(), out, lambda x, g: make(x, g.reshape(*x.shape, -1)))
            return out.view(*whole.shape, -1)

        return self._run(run, input)

    def _cross_entropy(self, input: Tensor, target: Tensor, **options: Any) -> Tensor | None:
        """For one label, in two kernels. `vmap`'s own rule takes a dozen."""
        plain = options["weight"] is options["size_average"] is options["reduce"] is None
        one_label = input.ndim == 2 and input.shape[:1] == target.shape == (1,)
        if not plain or not one_label or target.dtype != torch.int64:
            return None
        if options["reduction"] not in ("mean", "sum"):
            return None
        labels, options["reduction"] = self._whole(target)[:, 0], "none"
        return self._run(lambda x: functional.cross_entropy(x[:, 0], labels, **options), input)

    def _bool(self, condition: Tensor) -> bool:
        """`vmap` refuses any branch on a value. Here rows run together while they agree."""
        return bool(opaque(_agreed, self._whole(condition), self._originals))

    def _requires_grad(self, x: Tensor) -> bool | None:
        """`vmap` says no for every row's tensor, and backward hooks would then be left out."""
        return private.get_unwrapped(x).requires_grad if differs_by_row(x) else None

    def _contains(self, tensor: Tensor, element: Any) -> bool:
        return self._bool((tensor == element).any())


def _align(whole: Tensor, originals: Tensor) -> None:
    """Give spare slots the values of the row that they repeat, which they may round differently.

    A row could otherwise fail for its copies' sake, and so only where others leave slots free.
    """
    if not (wanted := whole[originals]).equal(whole):
        whole[torch.arange(len(whole), device=whole.device)] = wanted


def _agreed(conditions: Tensor, originals: Tensor) -> bool:
    taken = (conditions.reshape(len(conditions))[originals] != 0).tolist()
    if len(set(taken)) > 1:
        raise RowsDisagreeError(taken)
    return bool(taken[0])


def row_major(x: Tensor) -> Tensor:
    """On a processor, PyTorch 2.13 convolves some narrow batches wrongly if channels come last.

    `contiguous` would leave a tensor of one channel as it is.
    """
    return x.flatten().contiguous().view(x.shape)


def _over_terms(gradient: Tensor) -> Tensor:
    return gradient[:, 0] if gradient.shape[1] == 1 else gradient.sum(1)


_CONVOLUTIONS = {
    1: (functional.conv1d, torch.nn.grad.conv1d_weight),
    2: (functional.conv2d, torch.nn.grad.conv2d_weight),
}
_LAYERS: dict[Any, Callable[..., Any]] = {
    functional.conv1d: partial(Interceptor._convolution, axes=1),
    functional.conv2d: partial(Interceptor._convolution, axes=2),
    functional.linear: Interceptor._linear,
    torch.addmm: Interceptor._addmm,
    functional.max_pool2d: Interceptor._max_pool,
    functional.embedding: Interceptor._embedding,
    functional.cross_entropy: Interceptor._cross_entropy,
    Tensor.__bool__: Interceptor._bool,
    Tensor.__contains__: Interceptor._contains,
    Tensor.requires_grad.__get__: Interceptor._requires_grad,
}
_DRAWS: dict[Any, Callable[..., Any]] = {
    functional.dropout: RowDraws.dropout,
    functional.dropout1d: partial(RowDraws.dropout, axes=1),
    functional.dropout2d: partial(RowDraws.dropout, axes=2),
    functional.dropout3d: partial(RowDraws.dropout, axes=3),
    functional.scaled_dot_product_attention: RowDraws.attention,
    torch.rand: RowDraws.rand,
}
