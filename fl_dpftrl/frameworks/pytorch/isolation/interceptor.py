"""Checks each operation inside `torch.func.vmap`, and hands some to their stand-ins."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fl_dpftrl.frameworks.pytorch import private
from fl_dpftrl.frameworks.pytorch.isolation import allowed, recurrent
from fl_dpftrl.frameworks.pytorch.isolation.cells import CELLS, ONE_STEP
from fl_dpftrl.frameworks.pytorch.isolation.draws import RowDraws
from fl_dpftrl.frameworks.pytorch.isolation.layers import STAND_INS, SharedLayers
from fl_dpftrl.frameworks.pytorch.isolation.state import Notice, Parameters
from fl_dpftrl.frameworks.pytorch.isolation.tape import NotTogetherError, opaque
from fl_dpftrl.silos.computing.slots import RowsDisagreeError


class Interceptor(TorchFunctionMode):  # type: ignore[misc]
    def __init__(
        self, layers: SharedLayers, originals: Tensor, draws: RowDraws, shared: Parameters
    ) -> None:
        super().__init__()
        self.layers, self._originals, self._draws = layers, originals, draws
        self._parameters = shared
        self._errors: list[Exception] = []
        self.has_branched = False

    @contextmanager
    def watching(self, copies: dict[str, Tensor], row: Any, notice: Notice) -> Iterator[None]:
        """`copies` are the trained weights, and `row` the data, as they are inside `vmap`."""
        allowed.vouch_for([copies, row])
        self.layers.enter(copies)
        self._notice = notice
        try:
            with self:
                yield
        finally:
            # A model that catches one row's error would send all rows down its other path.
            if self._errors:
                del self._errors[1:]
                raise self._errors.pop()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        try:
            allowed.check_origin([args, kwargs], types)
            result = self._call(func, types, args, kwargs)
        except (TypeError, AttributeError):  # No value causes these, so the model may catch them.
            raise
        except Exception as error:
            self._errors.append(error)
            raise
        allowed.vouch_for(result)
        self._notice(func, args, kwargs, result)
        return result

    def _call(self, func: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if private.maybe_current_level() != self.layers.level:
            raise NotTogetherError("The model uses a transform of its own.")
        for x in allowed.decisive(func, [args, kwargs]):
            opaque(_align, self.layers.whole(x), self._originals)
        allowed.check_ranges(func, args, kwargs)
        if self._parameters.written_by(func, args, kwargs):
            raise NotTogetherError("The model writes to a parameter that all rows share.")
        if func is functional.multi_head_attention_forward:  # Its own operations are intercepted.
            with self:
                return torch.overrides.redispatch_function(func, types, args, kwargs)
        for owner, stand_ins in ((self, _OWN), (self.layers, STAND_INS), (self._draws, _DRAWS)):
            if func in stand_ins and (out := stand_ins[func](owner, *args, **kwargs)) is not None:
                return out
        allowed.check_together(func, [args, kwargs])
        return func(*args, **kwargs)

    def _bool(self, condition: Tensor) -> bool:
        """`vmap` refuses any branch on a value. Here rows run together while they agree."""
        self.has_branched = True
        return bool(opaque(_agreed, self.layers.whole(condition), self._originals))

    def _requires_grad(self, x: Tensor) -> bool:
        """`vmap` says no for every row's tensor, and backward hooks would then be left out."""
        return bool(allowed.unwrapped(x).requires_grad)

    def _contains(self, tensor: Tensor, element: Any) -> bool:
        return self._bool((tensor == element).any())

    def _recurrent(self, *args: Any, cell: Any, **named: Any) -> Any:
        return None if named else recurrent.run(cell, self.layers, self._draws, *args)

    def _step(self, *args: Any, cell: Any, **named: Any) -> Any:
        return None if named else recurrent.step(cell, self.layers, *args)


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


_OWN: dict[Any, Callable[..., Any]] = {
    Tensor.__bool__: Interceptor._bool,
    Tensor.__contains__: Interceptor._contains,
    Tensor.requires_grad.__get__: Interceptor._requires_grad,
    **{func: partial(Interceptor._recurrent, cell=cell) for func, cell in CELLS.items()},
    **{func: partial(Interceptor._step, cell=cell) for func, cell in ONE_STEP.items()},
}
_DRAWS: dict[Any, Callable[..., Any]] = {
    functional.dropout: RowDraws.dropout,
    functional.dropout1d: partial(RowDraws.dropout, axes=1),
    functional.dropout2d: partial(RowDraws.dropout, axes=2),
    functional.dropout3d: partial(RowDraws.dropout, axes=3),
    functional.scaled_dot_product_attention: RowDraws.attention,
    torch.rand: RowDraws.rand,
    torch.randn: partial(RowDraws.rand, normal=True),
    torch.rand_like: RowDraws.rand_like,
    torch.randn_like: partial(RowDraws.rand_like, normal=True),
}
