"""Which of PyTorch's operations rows may run together, and which values they may be given."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from fl_dpftrl.frameworks.pytorch import private
from fl_dpftrl.frameworks.pytorch.isolation.tape import NotTogetherError, Tape, opaque, tensors

# `vmap` runs these along an axis of their own for the rows, so no value can reach another row.
# That is not so for all operations: it joins the rows' embedding tables, and shifts their indices.
_ROW_BY_ROW = """
    abs add addcdiv addcmul atan atan2 ceil clamp clamp_max clamp_min clip cos cosh div erf erfc exp
    expm1 floor floor_divide fmod lerp log log10 log1p log2 logaddexp logit masked_fill maximum
    minimum mul nan_to_num neg pow reciprocal remainder round rsqrt rsub sign sin sinh sqrt square
    sub tan tanh true_divide trunc where xlogy floordiv mod truediv
    and or xor invert bitwise_and bitwise_not bitwise_or eq ge gt isfinite isinf isnan le
    logical_and logical_not logical_or lt ne
    celu elu gelu glu hardsigmoid hardswish hardtanh leaky_relu log_softmax logsigmoid mish prelu
    relu relu6 selu sigmoid silu softmax softmin softplus softsign threshold
    all amax amin any argmax argmin argsort cumprod cumsum logsumexp max mean min norm prod sort std
    sum topk var var_mean vector_norm
    addmm baddbmm bilinear bmm cosine_similarity dot einsum linear matmul mm mv outer
    scaled_dot_product_attention
    conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d interpolate pad
    adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d adaptive_max_pool1d
    adaptive_max_pool2d avg_pool1d avg_pool2d avg_pool3d max_pool1d max_pool2d max_pool3d
    batch_norm group_norm instance_norm layer_norm normalize rms_norm
    binary_cross_entropy binary_cross_entropy_with_logits cross_entropy huber_loss kl_div l1_loss
    mse_loss nll_loss poisson_nll_loss smooth_l1_loss
    broadcast_tensors broadcast_to cat chunk clone concat contiguous copy detach diagonal diff
    expand expand_as fill flatten flip movedim narrow permute repeat repeat_interleave reshape
    reshape_as roll select split squeeze stack swapaxes t tile transpose tril triu unbind unflatten
    unfold unsqueeze view view_as zero
    gather getitem index_select one_hot scatter scatter_add setitem take_along_dim
    as_tensor bfloat16 bool double float half int long to type type_as
    full_like new_full new_ones new_zeros ones_like zeros_like
    dim is_complex is_contiguous is_floating_point len ndimension numel size
"""
_ALLOWED = frozenset(
    getattr(space, spelling.format(name), None)
    for name in _ROW_BY_ROW.split()
    for spelling in ("{}", "{}_", "__{}__", "__r{}__", "__i{}__")
    for space in (torch, Tensor, functional, torch.linalg)
    # The first is a list of names. The others would turn a row's value into one of Python's.
    if spelling.format(name) not in ("__all__", "__bool__", "__float__", "__int__")
)
# `vmap` tells the truth about these. It does not about `grad_fn` or `is_leaf`, on which hooks hang.
_ATTRIBUTES = """
    T data device dtype imag itemsize layout mT ndim real shape
    is_cpu is_cuda is_meta is_mps is_nested is_quantized is_sparse is_xpu
"""
_ALLOWED |= {getattr(Tensor, name).__get__ for name in _ATTRIBUTES.split()} | {private.weight_norm}


def check_together(func: Any, arguments: Any) -> None:
    """An operation that touches no row's values is the same for all of them."""
    if func not in _ALLOWED and differs_by_row(arguments):
        name = getattr(func, "__name__", func)
        name = func.__self__.__name__ if name == "__get__" else name
        raise NotTogetherError(f"{name} is not known to keep rows apart.")


def vouch_for(values: Any) -> None:
    """Mark the rows' inputs and weights, or what a checked operation has made of them."""
    for x in _of_rows(values):
        x._checked = True


def check_origin(arguments: Any, overriding: Iterable[type]) -> None:
    """Only PyTorch's own code may run below `vmap`, where the chunk is one tensor.

    A subclass or a mode brings other code, such as a quantiser that takes one scale for all rows.
    """
    if (mode := private.dispatch_mode()) and not isinstance(mode, Tape):
        raise NotTogetherError(f"{type(mode).__name__} is not known to keep rows apart.")
    given = list(tensors(arguments))
    of_rows = list(filter(private.is_batchedtensor, given))
    if not of_rows:
        return
    if not all(hasattr(x, "_checked") for x in of_rows):
        raise NotTogetherError("The model runs code that cannot be checked, such as TorchScript.")
    for kind in (*overriding, *(type(unwrapped(x)) for x in given)):
        if kind is not Tensor and kind is not nn.Parameter:
            raise NotTogetherError(f"A {kind.__name__} is not known to keep rows apart.")


def differs_by_row(values: Any) -> bool:
    return next(_of_rows(values), None) is not None


def unwrapped(x: Tensor) -> Tensor:
    return private.get_unwrapped(x) if private.is_batchedtensor(x) else x


def _of_rows(values: Any) -> Iterator[Tensor]:
    return filter(private.is_batchedtensor, tensors(values))


def check_ranges(func: Any, args: Any, kwargs: Mapping[str, Any]) -> None:
    """Raise where a GPU would assert, which disables it for all later rows."""
    if check := _RANGES.get(func):
        check(*args, **kwargs)


def decisive(func: Any, arguments: Any) -> list[Tensor]:
    """The rows' values for which `func` could raise: indices, masks and probabilities."""
    bounded = func is functional.binary_cross_entropy
    return [x for x in _of_rows(arguments) if bounded or not x.is_floating_point()]


def _within(what: str, x: Tensor, most: int, ignored: int | None = None) -> None:
    spared = 0 if ignored is None else ignored

    def check(values: Tensor) -> None:
        found = values.cpu().double().numpy()
        if not (((found >= 0) & (found <= most)) | (found == spared)).all():
            raise IndexError(f"{what} is not between 0 and {most}.")

    opaque(check, unwrapped(x))


def _indices(input: Tensor, weight: Tensor, **_: Any) -> None:
    _within("An index", input, len(weight) - 1)


def _labels(input: Tensor, target: Tensor, *_: Any, ignore_index: int, **__: Any) -> None:
    if not target.is_floating_point():
        _within("A label", target.long(), input.shape[min(1, input.ndim - 1)] - 1, ignore_index)


def _probabilities(input: Tensor, target: Tensor, *_: Any, **__: Any) -> None:
    _within("A probability", input, 1)
    _within("A target", target, 1)


def _classes(input: Tensor, num_classes: int = -1) -> None:
    _within("A class", input, num_classes - 1 if num_classes >= 0 else 2**62)


_RANGES: dict[Any, Callable[..., None]] = {
    functional.embedding: _indices,
    functional.embedding_bag: _indices,
    functional.cross_entropy: _labels,
    functional.nll_loss: _labels,
    functional.binary_cross_entropy: _probabilities,
    functional.one_hot: _classes,
}
