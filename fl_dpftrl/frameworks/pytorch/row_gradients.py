"""Each row's gradient in PyTorch, from one forward and one backward pass over a chunk."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fl_dpftrl.frameworks import losses
from fl_dpftrl.frameworks.pytorch.class_weights import Weighing
from fl_dpftrl.frameworks.pytorch.isolation.interceptor import Interceptor
from fl_dpftrl.frameworks.pytorch.isolation.tape import NotTogetherError, tensors
from fl_dpftrl.frameworks.pytorch.reading import each
from fl_dpftrl.frameworks.pytorch.refusals import fitting
from fl_dpftrl.frameworks.pytorch.running import Runner
from fl_dpftrl.silos.choosing import Rows
from fl_dpftrl.silos.computing.forms import SHARE, Dense, Form, Forms, Outer, wide
from fl_dpftrl.silos.computing.slots import Call
from fl_dpftrl.silos.computing.sources import Review, Source, WrongSetupError, chunk_rows

_FACTORED = (nn.Linear, nn.Embedding, nn.EmbeddingBag)


class RowGradients:
    def __init__(
        self, runner: Runner, loss: Callable[[Any, Any], Any] | None, shares: Tensor | None
    ) -> None:
        self._runner, self._score, self._shares = runner, loss or _own_loss, shares

    def source(self, batch_size: int) -> Source:
        """What this raises depends on no record."""
        most, runner = chunk_rows(self._built_values(), batch_size), self._runner
        if made_up := runner.reader.made_up():
            pull, first = partial(self._pull, made_up), np.zeros(1, np.int64)
            with fitting():  # Every round pays for this, and one row usually settles it.
                if not (np.abs(pull(first, first)) > losses.ROUNDING).any():
                    losses.refuse_constant(pull, min(most, losses.TRIED_ROWS))
        review = partial(self._review, most)
        return Source(partial(runner.run, self, most), most, runner.overhead(), review)

    def together(self, batch: Any, interceptor: Interceptor) -> Forms:
        weighing, layers = Weighing(self._shares), interceptor.layers
        loss = partial(self._loss, weighing)
        values, *share = self._runner.mapped(loss, batch, interceptor, weighing.notice)
        edges = [*layers.copies.values(), *layers.outputs]
        kept = [p for p in self._runner.trained.values() if p.requires_grad]
        found = _gradients(values.sum(), edges + kept)
        if any(x is not None for x in found[len(edges) :]):
            raise NotTogetherError(
                "The model or the loss keeps a trained weight outside its module, as in a list "
                "made beforehand. Read it from the module in each call."
            )
        pieces = layers.forms(found[len(layers.copies) : len(edges)])
        for key, dense in zip(layers.copies, found, strict=False):
            if dense is not None:
                pieces[key].append(Dense(dense))
        forms: Forms = {key: _added(pieces[key], x) for key, x in layers.copies.items()}
        return forms | ({SHARE: _home(Dense(share[0]))} if share else {})

    def alone(self, batch: Any) -> Forms:
        weighing, trained = Weighing(self._shares), self._runner.trained
        leaves = self._runner.leaves(own=True)
        with self._runner.watched(leaves, weighing.notice) as watch, _no_gradients(trained):
            with watch:
                loss, *share = self._loss(weighing, batch)
            if loss.requires_grad:
                loss.backward()  # `autograd.grad` would skip or refuse a reentrant checkpoint.
            forms: Forms = {
                key: _added(_gradients_in(leaf, trained[key]), leaf[None])
                for key, leaf in leaves.items()
            }
        return forms | ({SHARE: _home(Dense(share[0][None]))} if share else {})

    def _loss(self, weighing: Weighing, row: Any) -> tuple[Tensor, ...]:
        """The row's loss, and its share of the clipping norm if classes have weights."""
        return weighing.applied(self._scored(self._runner.outputs(row), row[-1]), row[-1])

    def _scored(self, outputs: Any, target: Any) -> Tensor:
        try:
            loss = self._score(outputs, target)
        except (TypeError, AttributeError):
            if not hasattr(outputs, "logits"):
                raise
            loss = self._score(outputs.logits, target)
        return loss.mean() if loss.ndim else loss

    def _built_values(self) -> int:
        """How many values of a row's gradient must be built, because no layer keeps factors."""
        layers, trained = self._runner.layers, self._runner.trained.values()
        owners = Counter(id(p) for layer in layers for p in layer.parameters(recurse=False))
        factored = {
            id(getattr(layer, "weight", None))
            for layer in layers
            if type(layer) in _FACTORED or type(layer).__name__ == "Conv1D"
        }
        return sum(p.numel() for p in trained if id(p) not in factored or owners[id(p)] > 1)

    def _pull(self, batch: Any, inputs: Rows, targets: Rows) -> NDArray[Any]:
        """See `losses.Pull`. Only findings come of it, so here rows may meet."""
        rows = [*each(lambda x: x[inputs], batch[:-1]), each(lambda x: x[targets], batch[-1])]
        self._runner.reader.seed("pull")
        weighing = Weighing(self._shares)
        with self._runner.watched(self._runner.leaves(own=True), weighing.notice) as watch, watch:
            for layer in self._runner.layers:
                layer.training = False
            outputs = self._runner.outputs(rows)
            ends = [x for x in tensors(outputs) if x.requires_grad and x.shape[:1] == inputs.shape]
            loss = self._scored(outputs, rows[-1])
            if len(inputs) == 1:
                weighing.applied(loss, rows[-1])  # It refuses weights that cannot work.
            found = _gradients(loss, ends)
        lines = (torch.zeros_like(x) if g is None else g for x, g in zip(ends, found, strict=True))
        pulls: NDArray[Any] = np.hstack([x.cpu().double().view(len(x), -1) for x in lines])
        return pulls

    def _review(self, most: int, call: Call) -> Review:
        count, runner, found = min(most, losses.TRIED_ROWS, len(call.rows)), self._runner, Review()
        with suppress(Exception):
            batch = runner.reader.read(Call.alone(call.rows[:count], call.tags[:count]))
            found = losses.review(partial(self._pull, batch), count)
        with suppress(Exception):
            row, before = runner.reader.read(Call.alone(call.rows[:1], call.tags[:1])), self._held()
            with runner.watched(runner.leaves(own=True), lambda *_: None) as watch, watch:
                runner.outputs(row)
                after = self._held()
            if changed := [name for name, x in before.items() if not x.equal(after[name])]:
                return Review(found.errors, [*found.warnings, losses.dropped(changed[0])])
        return found

    def _held(self) -> dict[str, Tensor]:
        return dict(self._runner.model.named_buffers())


def _own_loss(outputs: Any, _: Any) -> Any:
    loss = outputs.get("loss") if isinstance(outputs, Mapping) else getattr(outputs, "loss", None)
    if loss is None:
        raise WrongSetupError("with loss=None, the model's outputs must have a `loss`")
    return loss


def _gradients(loss: Tensor, edges: list[Any]) -> Any:
    if not loss.requires_grad:
        return [None] * len(edges)
    return torch.autograd.grad(loss, edges, allow_unused=True)


@contextmanager
def _no_gradients(parameters: Mapping[str, Tensor]) -> Iterator[None]:
    """Start the block with no `grad`, and give the app its own back afterwards."""
    kept = {key: p.grad for key, p in parameters.items()}
    try:
        for p in parameters.values():
            p.grad = None
        yield
    finally:
        for key, p in parameters.items():
            p.grad = kept[key]


def _gradients_in(*weights: Tensor) -> list[Form]:
    return [Dense(x.grad.to_dense()[None]) for x in weights if x.grad is not None]


def _home(form: Form) -> Form:
    """Apple's device has no float64."""
    return type(form)(**{name: x.cpu() if x.is_mps else x for name, x in vars(form).items()})


def _added(pieces: list[Form], copies: Tensor) -> Form:
    """One form for all the uses of a weight, of which each row has one of `copies`."""
    pieces = list(map(_home, pieces or [Dense(copies.new_zeros(copies.shape))]))
    if len(pieces) == 1:
        return pieces[0]
    if all(isinstance(piece, Outer) for piece in pieces):
        sides = zip(*(vars(piece).values() for piece in pieces), strict=True)
        return Outer(*(torch.cat(side, 1) for side in sides))
    return Dense(sum(wide(piece.dense()) for piece in pieces))
