"""Each row's gradient in PyTorch, from one forward and one backward pass over a chunk.

The forward pass runs under `torch.func.vmap`, where the model sees a batch of one and a copy of the
weights that is the row's own. A call either gives each row what it would in that place beside any
other rows, or raises. A single row for which it raises gets an ordinary backward pass.
"""

from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.autograd.graph import disable_saved_tensors_hooks
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.data import TensorDataset, default_collate

from fl_dpftrl.aggregation.randomness import derive
from fl_dpftrl.frameworks import costs
from fl_dpftrl.frameworks.pytorch.allowed import modules_of, refuse_mixing, refuse_modes
from fl_dpftrl.frameworks.pytorch.draws import RowDraws
from fl_dpftrl.frameworks.pytorch.interceptor import Interceptor, row_major
from fl_dpftrl.frameworks.pytorch.state import OneRow, Parameters, forgetting
from fl_dpftrl.frameworks.pytorch.tape import (
    NotTogetherError,
    OtherBranchError,
    Tape,
    tensors,
    uncompiled,
)
from fl_dpftrl.silos import generators
from fl_dpftrl.silos.computing.forms import Dense, Form, Outer, wide
from fl_dpftrl.silos.computing.slots import Call, RowsDisagreeError
from fl_dpftrl.silos.computing.sources import chunk_rows

_SAVED = "A hook on saved tensors, which checkpointing uses too, would see all rows at once."
_RAGGED = "The rows differ in their keys, types or shapes."
_OF_SEQUENCES = (nn.Embedding, nn.MultiheadAttention)
# About how many times as quickly an accelerator gets through a row. Python is no quicker there.
_ACCELERATION = 32
# For the latest shapes of rows, and ways through a model that branches.
_TAPES = 8


class _Recording(NamedTuple):
    outline: object
    tape: Tape
    kinds: dict[str, tuple[type[Form], int]]
    """Each form's class, and how many of the tape's outputs are its fields."""


class RowGradients:
    def __init__(
        self,
        model: nn.Module,
        loss: Callable[[Any, Any], Any],
        dataset: Any,
        keys: Sequence[str],
        key: bytes,
        batch_size: int,
    ) -> None:
        self._model, self._score, self._dataset, self._key = model, loss, dataset, key
        self._trained = {name: model.get_parameter(name) for name in keys}
        self.device = self._trained[keys[0]].device
        refuse_mixing(model, loss)
        refuse_modes(self.device)
        self._layers = [layer for root in modules_of(model, loss) for layer in root.modules()]
        self._parameters = Parameters(self._layers)
        trained = set(self._trained.values())
        held = (p for layer in self._layers for p in layer.parameters(recurse=False))
        self._frozen_by_server = [p for p in held if p.requires_grad and p not in trained]
        self.chunk_rows = chunk_rows(self._built_values(), batch_size)
        self._tripwire = generators.Tripwire(derive(key, "tripwire"))
        self._tapes: deque[_Recording] = deque(maxlen=_TAPES)

    def forms(self, call: Call) -> dict[str, Form]:
        if call.shared:
            return self._played(self._given(call))
        if len(call.rows) > 1:
            return self._together(*self._given(call))
        if self.chunk_rows > 1:
            with suppress(Exception):
                return self._together(*self._given(call))
        return self._alone(self._read(call, together=False), call.tags[0])

    def overhead(self) -> float:
        """What a call costs, in rows. It is guessed from the layers, as the data are not public."""
        reads_sequences = any(isinstance(layer, _OF_SEQUENCES) for layer in self._layers)
        held = [
            p
            for layer in self._layers
            if not isinstance(layer, nn.Embedding)
            for p in layer.parameters(recurse=False)
        ]
        overhead = costs.overhead(len(self._layers), [p.shape for p in held], reads_sequences)
        return overhead if self.device.type == "cpu" else _ACCELERATION * overhead

    def _built_values(self) -> int:
        """How many values of a row's gradient must be built, because no layer keeps factors."""
        owners = Counter(id(p) for layer in self._layers for p in layer.parameters(recurse=False))
        factored = {
            id(getattr(layer, "weight", None))
            for layer in self._layers
            if type(layer) in (nn.Linear, nn.Embedding) or type(layer).__name__ == "Conv1D"
        }
        built = (p for p in self._trained.values() if id(p) not in factored or owners[id(p)] > 1)
        return sum(p.numel() for p in built)

    def _given(self, call: Call) -> list[Any]:
        """All that differs between calls. Collating lays out a batch by the strides of all rows."""
        batch = _each(lambda x: row_major(x.detach()), self._read(call, together=True))
        return [
            batch,
            torch.tensor(call.tags, device="cpu"),
            torch.tensor(call.originals, device="cpu"),
        ]

    def _played(self, given: list[Any]) -> dict[str, Form]:
        """The recorded rows are played too, since who is recorded depends on the others."""
        outline = _outline(given)
        for recording in self._tapes:
            if recording.outline == outline:
                with suppress(OtherBranchError):
                    return self._play(recording, given)
        copy = _each(torch.clone, given)
        with uncompiled(), Tape(self._inputs(copy)) as tape:
            forms = self._together(*copy)
        tape.end([x for form in forms.values() for x in vars(form).values()])
        kinds = {key: (type(form), len(vars(form))) for key, form in forms.items()}
        del forms
        self._tapes.appendleft(_Recording(outline, tape, kinds))
        return self._play(self._tapes[0], given)

    def _play(self, recording: _Recording, given: list[Any]) -> dict[str, Form]:
        # The model may change the rows in place, before they turn out to take another branch.
        fields = iter(recording.tape.play(self._inputs(_each(torch.clone, given))))
        return {key: kind(*islice(fields, count)) for key, (kind, count) in recording.kinds.items()}

    def _inputs(self, given: list[Any]) -> list[torch.Tensor]:
        """With the weights, since a row may write to what it has computed from its own copy."""
        return [*tensors(given), *self._trained.values()]

    def _read(self, call: Call, *, together: bool) -> Any:
        if type(self._dataset) is TensorDataset:
            tensors = self._dataset.tensors
            batch = [x.index_select(0, torch.tensor(call.rows, device=x.device)) for x in tensors]
        else:
            read = {i: self._item(int(call.rows[i]), call.tags[i]) for i in set(call.originals)}
            items = [read[i] for i in call.originals]
            # Collating would take the first row's keys, and promote all rows to the widest type.
            if together:
                outlines: dict[object, int] = {}
                side = {
                    i: outlines.setdefault(_outline(item), len(outlines))
                    for i, item in read.items()
                }
                if len(outlines) > 1:
                    raise RowsDisagreeError([side[i] for i in call.originals], _RAGGED)
            batch = default_collate(items)
        return _each(lambda x: x.to(self.device), batch)

    def _item(self, row: int, tag: int) -> Any:
        self._seed("data", tag)
        with forgetting((), {}):
            item = self._dataset[row]
        if not isinstance(item, tuple | list):
            raise TypeError("dataset[i] must be a tuple of the inputs and the target.")
        return item

    def _seed(self, *labels: str | int) -> None:
        key = derive(self._key, *labels)
        if self.device.type != "cpu":
            torch.manual_seed(int.from_bytes(key[:8]))
        generators.seed(key)

    def _with(self, weights: Mapping[str, torch.Tensor], others: Mapping[int, torch.Tensor]) -> Any:
        """The loss sees `weights` too, in case it holds a penalty on them."""
        trained = {id(self._trained[key]): x for key, x in weights.items()}
        return forgetting(self._layers, {**others, **trained})

    def _loss(self, row: Sequence[Any]) -> torch.Tensor:
        *inputs, target = row
        named = len(inputs) == 1 and isinstance(inputs[0], Mapping)
        outputs = self._model(**inputs[0]) if named else self._model(*inputs)
        loss = self._score(outputs, target)
        return loss.mean() if loss.ndim else loss

    def _leaves(self, count: int) -> dict[str, torch.Tensor]:
        """A single row could write to its weights. PyTorch refuses that for expanded ones."""
        return {
            key: (p.detach().clone() if count == 1 else p.detach()).requires_grad_()
            for key, p in self._trained.items()
        }

    def _alone(self, batch: list[Any], tag: int) -> dict[str, Form]:
        leaves, watch = self._leaves(1), OneRow(self._parameters)
        frozen = {id(p): p.detach() for p in self._frozen_by_server}
        self._seed("alone", tag)
        with self._with(leaves, frozen), watch.undoing(), _no_gradients(self._trained):
            with watch:
                loss = self._loss(batch)
            # `autograd.grad` would skip or refuse a reentrant checkpoint.
            loss.backward()
            return {
                key: _added(_gradients_in(leaf, self._trained[key]), leaf, 1)
                for key, leaf in leaves.items()
            }

    def _together(self, batch: Any, tags: torch.Tensor, originals: torch.Tensor) -> dict[str, Form]:
        count, leaves = len(tags), self._leaves(len(tags))
        copies = {key: leaf.expand(count, *leaf.shape) for key, leaf in leaves.items()}
        draws = RowDraws(derive(self._key, "draws"), tags, self.device)
        interceptor = Interceptor(leaves, originals, draws, self._parameters)

        def loss(weights: dict[str, torch.Tensor], row: list[Any]) -> torch.Tensor:
            # The processor's fused attention has no rule for `vmap`.
            attention = sdpa_kernel(SDPBackend.MATH) if self.device.type == "cpu" else nullcontext()
            with self._with(weights, {}), attention, interceptor.watching(weights, row):
                return self._loss(row)

        inputs = _each(lambda x: x[:, None], batch)
        mapped = torch.func.vmap(loss, randomness="error")
        with disable_saved_tensors_hooks(_SAVED):
            losses = self._tripwire.run(lambda: mapped(copies, inputs))
        edges = [*copies.values(), *interceptor.outputs]
        kept = [p for p in self._trained.values() if p.requires_grad]
        found = torch.autograd.grad(losses.sum(), edges + kept, allow_unused=True)
        if any(x is not None for x in found[len(edges) :]):
            raise NotTogetherError(
                "The model or the loss keeps a trained weight outside its module, as in a list "
                "made beforehand. Read it from the module in each call."
            )
        pieces = interceptor.forms(found[len(copies) : len(edges)])
        for key, values in zip(copies, found, strict=False):
            if values is not None:
                pieces[key].append(Dense(values))
        return {key: _added(pieces[key], leaf, count) for key, leaf in leaves.items()}


@contextmanager
def _no_gradients(parameters: Mapping[str, torch.Tensor]) -> Iterator[None]:
    """Start the block with no `grad`, and give the app its own back afterwards."""
    kept = {key: p.grad for key, p in parameters.items()}
    try:
        for p in parameters.values():
            p.grad = None
        yield
    finally:
        for key, p in parameters.items():
            p.grad = kept[key]


def _gradients_in(*weights: torch.Tensor) -> list[Form]:
    return [Dense(x.grad.to_dense()[None]) for x in weights if x.grad is not None]


def _outline(x: Any) -> object:
    """All of a row but its values."""
    if isinstance(x, torch.Tensor | np.ndarray | np.number | np.bool):
        return type(x), x.dtype, x.shape
    if isinstance(x, int | float):
        return type(x)
    if isinstance(x, Mapping):
        return type(x), *((name, _outline(value)) for name, value in x.items())
    if isinstance(x, tuple | list):
        return type(x), *map(_outline, x)
    raise NotTogetherError(f"Every row would see the other rows' {type(x).__name__}.")


def _home(form: Form) -> Form:
    """Apple's device has no float64."""
    return type(form)(**{name: x.cpu() if x.is_mps else x for name, x in vars(form).items()})


def _added(pieces: list[Form], weight: torch.Tensor, count: int) -> Form:
    """One form for all the uses of a weight."""
    pieces = list(map(_home, pieces or [Dense(weight.new_zeros(count, weight.numel()))]))
    if len(pieces) == 1:
        return pieces[0]
    if all(isinstance(piece, Outer) for piece in pieces):
        sides = zip(*(vars(piece).values() for piece in pieces), strict=True)
        return Outer(*(torch.cat(side, 1) for side in sides))
    return Dense(sum(wide(piece.dense()) for piece in pieces))


def _each(change: Callable[..., torch.Tensor], batch: Any) -> Any:
    """Change each tensor of a nested batch. A tokenizer's output becomes a plain dict."""
    if isinstance(batch, Mapping):
        return {name: _each(change, x) for name, x in batch.items()}
    if isinstance(batch, tuple | list):
        return [_each(change, x) for x in batch]
    return change(batch) if isinstance(batch, torch.Tensor) else batch
