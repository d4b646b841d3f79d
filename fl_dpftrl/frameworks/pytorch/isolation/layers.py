"""Common layers on a whole chunk with shared weights, from inside `torch.func.vmap`.

Each stands in for an operation of PyTorch, and treats its leading axis row by row. It keeps the
layer's input, and the gradient of its output then gives each row's gradient of the weight.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fl_dpftrl.frameworks.pytorch import private
from fl_dpftrl.frameworks.pytorch.isolation.allowed import differs_by_row
from fl_dpftrl.silos.computing.forms import (
    TERMS,
    WIDEST,
    Dense,
    Form,
    Forms,
    Outer,
    ghost_squares,
    wide,
)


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


class SharedLayers:
    """A stand-in returns None to decline. `copies` are the weights with an axis for the rows."""

    def __init__(self, leaves: Mapping[str, Tensor], rows: int) -> None:
        self._leaves, self._rows = leaves, rows
        self.copies = {key: leaf.expand(rows, *leaf.shape) for key, leaf in leaves.items()}
        self._makers: list[Callable[[Tensor], Forms]] = []
        self.outputs: list[Any] = []

    def enter(self, copies: Mapping[str, Tensor]) -> None:
        """Here `copies` are as they are inside `vmap`."""
        self._keys = {id(copy): key for key, copy in copies.items()}
        self.level = private.current_level()

    def forms(self, gradients: Sequence[Tensor | None]) -> defaultdict[str | None, list[Form]]:
        """Each weight's forms, given the gradients of `outputs`."""
        found = defaultdict(list)
        for make, gradient in zip(self._makers, gradients, strict=True):
            for key, form in make(gradient).items() if gradient is not None else ():
                found[key].append(form)
        self._makers.clear()
        self.outputs.clear()
        return found

    def whole(self, x: Tensor) -> Tensor:
        return private.remove_batch_dim(x, self.level, self._rows, 0)

    def by_row(self, whole: Tensor) -> Tensor:
        return private.add_batch_dim(whole, 0, self.level)

    def _run(self, function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """Leave `vmap` and enter it again, as it does itself.

        The public way, an `autograd.Function` with a rule, took a sixth of an MLP's whole step.
        """
        return self.by_row(function(self.whole(x)))

    def key(self, weight: Tensor | None) -> str | None:
        return self._keys.get(id(weight))

    def shared(self, weight: Tensor | None) -> Any:
        key = self.key(weight)
        return weight if key is None else self._leaves[key]

    def _shareable(self, weight: Tensor, bias: Tensor | None) -> bool:
        """A computed bias might differ by row."""
        plain = bias is None or self.key(bias) is not None or isinstance(bias, torch.nn.Parameter)
        return self.key(weight) is not None and plain and torch.is_grad_enabled()

    def _keep(self, given: Tensor, x: Tensor, out: Tensor, make: Callable[..., Forms]) -> None:
        """`x` is made from `given`. Whether it is a copy can depend on the number of rows."""
        given, x, version = given.detach(), x.detach(), private.version_of(given)

        def checked(gradient: Tensor) -> Forms:
            if private.version_of(given) != version:
                raise RuntimeError("A layer's input was changed in place after the layer used it.")
            return make(x, gradient)

        # The edge stays right when the model goes on to change `out` in place.
        self.outputs.append(torch.autograd.graph.get_gradient_edge(out))
        self._makers.append(checked)

    def keep_product(
        self,
        given: Tensor,
        x: Tensor,
        out: Tensor,
        weights: tuple[Tensor, Tensor | None],
        *,
        flipped: bool = False,
        arrange: Callable[[Tensor], Tensor] = lambda gradient: gradient,
    ) -> None:
        """`x` has the axes rows, terms and features, and so has `arrange(out)` once reshaped."""
        weight_key, bias_key = map(self.key, weights)

        def make(x: Tensor, gradient: Tensor) -> Forms:
            gradient = arrange(gradient).reshape(*x.shape[:2], -1).to(x.dtype)
            outer = Outer(x, gradient) if flipped else Outer(gradient, x)
            return {weight_key: outer} | (
                {bias_key: Dense(_over_terms(gradient))} if bias_key else {}
            )

        self._keep(given, x, out, make)

    def linear(
        self, input: Tensor, weight: Tensor, bias: Tensor | None = None, *, flipped: bool = False
    ) -> Tensor | None:
        # Outside `vmap`, one number for each row would pass for one row's features.
        if input.ndim == 0 or weight.ndim != 2 or (bias is not None and bias.ndim != 1):
            return None
        if not self._shareable(weight, bias):
            return None
        matrix, offset = self.shared(weight), self.shared(bias)

        def run(whole: Tensor) -> Tensor:
            x = whole.reshape(len(whole), -1, whole.shape[-1]).contiguous()
            out = functional.linear(x.flatten(0, 1), matrix.T if flipped else matrix, offset)
            self.keep_product(whole, x, out, (weight, bias), flipped=flipped)
            return out.view(*whole.shape[:-1], -1)

        return self._run(run, input)

    def _addmm(self, *args: Tensor, **options: Any) -> Tensor | None:
        """The linear layer of Hugging Face's GPT-2."""
        if options or len(args) != 3:
            return None
        return self.linear(args[1], args[2], args[0], flipped=True)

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
        weight_key, bias_key = self.key(weight), self.key(bias)
        kernel, offset = self.shared(weight), self.shared(bias)
        steps = (stride, padding, dilation)
        convolve, kernel_gradient = _CONVOLUTIONS[axes]

        def make(x: Tensor, gradient: Tensor) -> Forms:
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
        key, table = self.key(weight), self.shared(weight)

        def make(places: Tensor, gradient: Tensor) -> Forms:
            if padding_idx is not None:
                gradient = gradient.masked_fill((places == padding_idx % len(table))[..., None], 0)
            return {key: Lookup(places, gradient, gradient.new_empty(len(places), len(table), 0))}

        def run(whole: Tensor) -> Tensor:
            places = whole.reshape(len(whole), -1)
            out = functional.embedding(places.flatten(), table)
            self._keep(whole, places.long(), out, lambda x, g: make(x, g.reshape(*x.shape, -1)))
            return out.view(*whole.shape, -1)

        return self._run(run, input)

    def _bag(
        self, input: Tensor, weight: Tensor, *, mode: str, padding_idx: int | None, **options: Any
    ) -> Tensor | None:
        """Bags of one length, or with `offsets`, a row that is one bag."""
        scales, offsets = options["per_sample_weights"], options["offsets"]
        if input.ndim == 1 and offsets is not None and not differs_by_row(offsets):
            if offsets.tolist() != ([0, len(input)] if options["include_last_offset"] else [0]):
                return None
            input, scales, offsets = input[None], None if scales is None else scales[None], None
        unusual = scales is not None and (mode != "sum" or scales.shape != input.shape)
        if input.ndim != 2 or not input.numel() or offsets is not None or unusual:
            return None
        plain = {name: options[name] for name in ("max_norm", "scale_grad_by_freq")}
        if (found := self._embedding(input, weight, padding_idx, **plain)) is None:
            return None
        found = found if scales is None else found * scales[..., None]
        if padding_idx is None:
            return found.max(1).values if mode == "max" else getattr(found, mode)(1)
        padding = (input == padding_idx % len(weight))[..., None]
        if mode == "max":
            return (
                found.masked_fill(padding, -math.inf).max(1).values.masked_fill(padding.all(1), 0)
            )
        total = found.masked_fill(padding, 0).sum(1)
        return total / (~padding).sum(1).clamp(min=1) if mode == "mean" else total

    def _cross_entropy(self, input: Tensor, target: Tensor, **options: Any) -> Tensor | None:
        """For one label, in two kernels. `vmap`'s own rule takes a dozen."""
        plain = options["weight"] is options["size_average"] is options["reduce"] is None
        one_label = input.ndim == 2 and input.shape[:1] == target.shape == (1,)
        if not plain or not one_label or target.dtype != torch.int64:
            return None
        if options["reduction"] not in ("mean", "sum"):
            return None
        labels, options["reduction"] = self.whole(target)[:, 0], "none"
        return self._run(lambda x: functional.cross_entropy(x[:, 0], labels, **options), input)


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
STAND_INS: dict[Any, Callable[..., Any]] = {
    functional.conv1d: partial(SharedLayers._convolution, axes=1),
    functional.conv2d: partial(SharedLayers._convolution, axes=2),
    functional.linear: SharedLayers.linear,
    torch.addmm: SharedLayers._addmm,
    functional.max_pool2d: SharedLayers._max_pool,
    functional.embedding: SharedLayers._embedding,
    functional.embedding_bag: SharedLayers._bag,
    functional.cross_entropy: SharedLayers._cross_entropy,
}
