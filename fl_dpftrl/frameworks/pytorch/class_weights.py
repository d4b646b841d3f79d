"""Weights of classes, which a batch of one cancels and clipping undoes.

A row whose weight is a share s of the largest gets s times its gradient, and is clipped at s times
the norm. The largest weight is that of the loss's table, and so depends on no record.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import functional

from fl_dpftrl.silos.computing.sources import WrongSetupError


class _Term(NamedTuple):
    weights: Tensor
    """One for each of the row's labels."""
    largest: Tensor
    divided_by: Tensor | None
    """The mean weight, where the loss has divided by it."""


class Weighing:
    """Notices the weighted losses of one row. `shares` is `class_weight` over its largest."""

    def __init__(self, shares: Tensor | None) -> None:
        self._shares = shares
        self._calls: list[tuple[Any, Any, Mapping[str, Any]]] = []

    def notice(self, func: Any, args: Any, kwargs: Mapping[str, Any], _: Any) -> None:
        if func in _TERMS and any(kwargs.get(x) is not None for x in ("weight", "pos_weight")):
            self._calls.append((func, args, kwargs))

    def applied(self, loss: Tensor, target: Tensor) -> tuple[Tensor, ...]:
        """The loss, and if it has weights, the row's share."""
        found = (_TERMS[func](*args, **kwargs) for func, args, kwargs in self._calls)
        terms = [term for term in found if term]
        if self._shares is not None:
            if terms:
                raise WrongSetupError("give weights to the loss or as class_weight, not to both")
            if target.numel() > 1 and (target.ndim > 2 or not target.is_floating_point()):
                raise WrongSetupError("class_weight needs one label a row, as a number or one-hot")
            label = target.argmax() if target.numel() > 1 else target.sum().float().round().long()
            share = self._shares.gather(0, label.clamp(0, len(self._shares) - 1)[None]).sum()
            return loss * share, share
        if not terms:
            return (loss,)
        if len(terms) > 1 and any(term.divided_by is not None for term in terms):
            raise WrongSetupError('a sum of several weighted losses needs reduction="sum" in each')
        largest: Tensor = sum(term.largest for term in terms)
        lost = 1 if terms[0].divided_by is None else terms[0].divided_by
        share = sum(term.weights.amax() for term in terms) / largest
        return loss * (len(terms) * lost / largest).detach(), share.detach()


def _of_labels(
    input: Tensor, target: Tensor, *, weight: Tensor, ignore_index: int, reduction: str, **_: Any
) -> _Term:
    if target.is_floating_point():  # PyTorch's mean does not divide by the weights then.
        classes_last = target.movedim(min(1, target.ndim - 1), -1)
        return _Term((classes_last * weight).sum(-1), weight.amax(), None)
    counts = (target != ignore_index).flatten()
    weights = weight.gather(0, target.flatten().long() * counts) * counts
    mean = weights.sum() / counts.sum().clamp(min=1)
    return _Term(weights, weight.amax(), mean if reduction == "mean" else None)


def _of_margins(_: Tensor, target: Tensor, *, weight: Tensor, **__: Any) -> _Term:
    return _Term(weight.gather(0, target.flatten()), weight.amax(), None)


def _of_values(
    _: Tensor, target: Tensor, *, weight: Tensor | None, pos_weight: Any = None, **__: Any
) -> _Term | None:
    if weight is not None and weight.numel() == 1:
        raise WrongSetupError(
            "clipping undoes a weight for each row. Use pos_weight in the loss, or give the "
            "adapter's gradients a class_weight"
        )
    if pos_weight is None:
        return None
    return _Term(1 + (pos_weight - 1) * target, pos_weight.amax().clamp(min=1), None)


_TERMS: dict[Any, Callable[..., _Term | None]] = {
    functional.cross_entropy: _of_labels,
    functional.nll_loss: _of_labels,
    functional.multi_margin_loss: _of_margins,
    functional.binary_cross_entropy: _of_values,
    functional.binary_cross_entropy_with_logits: _of_values,
    functional.mse_loss: _of_values,
    functional.huber_loss: _of_values,
}
