"""Runs a function of one row for a call's rows: together where that is safe, and else alone.

Together, it runs under `torch.func.vmap`, where the model sees a batch of one. A call either gives
each row what it would in that place beside any other rows, or raises. A single row for which it
raises is run as PyTorch usually would.
"""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from itertools import islice
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.autograd.graph import disable_saved_tensors_hooks
from torch.nn.attention import SDPBackend, sdpa_kernel

from fl_dpftrl.aggregation.randomness import derive
from fl_dpftrl.frameworks import costs
from fl_dpftrl.frameworks.pytorch.isolation.draws import RowDraws
from fl_dpftrl.frameworks.pytorch.isolation.interceptor import Interceptor
from fl_dpftrl.frameworks.pytorch.isolation.layers import SharedLayers, row_major
from fl_dpftrl.frameworks.pytorch.isolation.state import Notice, OneRow, Parameters, forgetting
from fl_dpftrl.frameworks.pytorch.isolation.tape import (
    NotTogetherError,
    OtherBranchError,
    Tape,
    tensors,
    uncompiled,
)
from fl_dpftrl.frameworks.pytorch.reading import Reader, each, outline
from fl_dpftrl.frameworks.pytorch.refusals import modules_of, refuse_mixing, refuse_modes
from fl_dpftrl.silos import generators
from fl_dpftrl.silos.computing.forms import Form, Forms
from fl_dpftrl.silos.computing.slots import ApartError, Call

_SAVED = "A hook on saved tensors, which checkpointing uses too, would see all rows at once."
_RECURRENT = (nn.RNNBase, nn.RNNCellBase)
_OF_SEQUENCES = (nn.Embedding, nn.MultiheadAttention, *_RECURRENT)
# About how many times as quickly an accelerator gets through a row. Python is no quicker there.
_ACCELERATION = 32
# A recurrent layer starts about as many kernels as so many others.
_STEPS = 40
# For the latest shapes of rows, and ways through a model that branches.
_TAPES = 8


class Work(Protocol):
    def together(self, batch: Any, interceptor: Interceptor) -> Forms:
        """It calls `Runner.mapped`."""

    def alone(self, batch: Any) -> Forms:
        """It calls `Runner.watched`."""


class _Recording(NamedTuple):
    outline: object
    tape: Tape
    kinds: dict[str | None, tuple[type[Form], int]]
    """Each form's class, and how many of the tape's outputs are its fields."""


class Runner:
    def __init__(
        self, model: nn.Module, loss: object, reader: Reader, trained: Sequence[str], key: bytes
    ) -> None:
        refuse_mixing(model, loss)
        refuse_modes(reader.device)
        self.model, self.reader, self._key = model, reader, key
        self.trained = {name: model.get_parameter(name) for name in trained}
        self.layers = [layer for root in modules_of(model, loss) for layer in root.modules()]
        self._parameters, chosen = Parameters(self.layers), set(self.trained.values())
        held = (p for layer in self.layers for p in layer.parameters(recurse=False))
        self._frozen_by_server = [p for p in held if p.requires_grad and p not in chosen]
        self._tripwire = generators.Tripwire(derive(key, "tripwire"))
        self._tapes: deque[_Recording] = deque(maxlen=_TAPES)
        self._apart: dict[object, str] = {}

    def run(self, work: Work, most: int, call: Call) -> Forms:
        """`most` is the most rows that a call ever has."""
        batch = self.reader.read(call)
        if call.shared or len(call.rows) > 1:
            return self._at_once(work, batch, call)
        if most > 1:
            with suppress(Exception):
                return self._at_once(work, batch, call)
        self.reader.seed("alone", call.tags[0])
        return work.alone(batch)

    def overhead(self) -> float:
        """What a call costs, in rows. It is guessed from the layers, as the data are not public."""
        reads_sequences = any(isinstance(layer, _OF_SEQUENCES) for layer in self.layers)
        held = [
            p
            for layer in self.layers
            if not isinstance(layer, nn.Embedding | nn.EmbeddingBag)
            for p in layer.parameters(recurse=False)
        ]
        layers = sum(_STEPS if isinstance(layer, _RECURRENT) else 1 for layer in self.layers)
        overhead = costs.overhead(layers, [p.shape for p in held], reads_sequences)
        return overhead if self.reader.device.type == "cpu" else _ACCELERATION * overhead

    def outputs(self, row: Sequence[Any]) -> Any:
        named = len(row) == 2 and isinstance(row[0], Mapping)
        return self.model(**row[0]) if named else self.model(*row[:-1])

    def leaves(self, *, own: bool) -> dict[str, Tensor]:
        """A row that is on its `own` may write to its weights, and so gets a copy."""
        return {
            key: (p.detach().clone() if own else p.detach()).requires_grad_()
            for key, p in self.trained.items()
        }

    def mapped(
        self, function: Callable[[Any], Any], batch: Any, interceptor: Interceptor, notice: Notice
    ) -> Any:
        """`function` of each row, which sees weights of its own in the model and in the loss."""

        def of_row(weights: dict[str, Tensor], row: list[Any]) -> Any:
            # The processor's fused attention has no rule for `vmap`.
            on_host = self.reader.device.type == "cpu"
            attention = sdpa_kernel(SDPBackend.MATH) if on_host else nullcontext()
            with self._with(weights, {}), attention, interceptor.watching(weights, row, notice):
                return function(row)

        inputs = each(lambda x: x[:, None], batch)
        mapped = torch.func.vmap(of_row, randomness="error")
        with disable_saved_tensors_hooks(_SAVED):
            return self._tripwire.run(lambda: mapped(interceptor.layers.copies, inputs))

    @contextmanager
    def watched(self, leaves: Mapping[str, Tensor], notice: Notice) -> Iterator[OneRow]:
        """Whatever the block does to the model is undone. Call the model inside what this gives."""
        watch = OneRow(self._parameters, notice)
        frozen = {id(p): p.detach() for p in self._frozen_by_server}
        with uncompiled(), self._with(leaves, frozen), watch.undoing():
            yield watch

    def _with(self, weights: Mapping[str, Tensor], others: Mapping[int, Tensor]) -> Any:
        trained = {id(self.trained[key]): x for key, x in weights.items()}
        return forgetting(self.layers, {**others, **trained})

    def _at_once(self, work: Work, batch: Any, call: Call) -> Forms:
        if reason := self._apart.get(kind := (call.shared, outline(batch))):
            raise ApartError(reason)
        # All that differs between calls. Collating lays out a batch by the strides of all rows.
        given = [
            each(lambda x: row_major(x.detach()), batch),
            torch.tensor(call.tags, device="cpu"),
            torch.tensor(call.originals, device="cpu"),
        ]
        together = partial(self._together, work, kind)
        return self._played(together, given) if call.shared else together(*each(torch.clone, given))

    def _together(
        self, work: Work, kind: object, batch: Any, tags: Tensor, originals: Tensor
    ) -> Forms:
        layers = SharedLayers(self.leaves(own=len(tags) == 1), len(tags))
        draws = RowDraws(derive(self._key, "draws"), tags, self.reader.device)
        interceptor = Interceptor(layers, originals, draws, self._parameters)
        try:
            return work.together(batch, interceptor)
        except Exception as error:
            if not _whatever_the_values(error):
                raise
            # These rows have all come the same way, so each would fail here by itself. If no value
            # has chosen that way, so would any rows of this kind, here or earlier. To remember that
            # spares them the attempt, and changes nobody's result.
            if not interceptor.has_branched:
                self._apart[kind] = str(error)
            raise ApartError(str(error)) from error

    def _played(self, together: Callable[..., Forms], given: list[Any]) -> Forms:
        """The recorded rows are played too, since who is recorded depends on the others."""
        kind = outline(given)
        for recording in self._tapes:
            if recording.outline == kind:
                with suppress(OtherBranchError):
                    return self._play(recording, given)
        copy = each(torch.clone, given)
        with uncompiled(), Tape(self._inputs(copy)) as tape:
            forms = together(*copy)
        tape.end([x for form in forms.values() for x in vars(form).values()])
        kinds = {key: (type(form), len(vars(form))) for key, form in forms.items()}
        del forms
        self._tapes.appendleft(_Recording(kind, tape, kinds))
        return self._play(self._tapes[0], given)

    def _play(self, recording: _Recording, given: list[Any]) -> Forms:
        # The model may change the rows in place, before they turn out to take another branch.
        fields = iter(recording.tape.play(self._inputs(each(torch.clone, given))))
        return {key: kind(*islice(fields, count)) for key, (kind, count) in recording.kinds.items()}

    def _inputs(self, given: list[Any]) -> list[Tensor]:
        """With the weights, since a row may write to what it has computed from its own copy."""
        return [*tensors(given), *self.trained.values()]


def _whatever_the_values(error: Exception) -> bool:
    if isinstance(error, NotTogetherError | generators.DrawsError):
        return True
    return type(error) is RuntimeError and str(error).startswith(("vmap: ", _SAVED))
