"""Where gradients come from: a framework's adapter, or the user's own function."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from fl_dpftrl.aggregation.randomness import derive
from fl_dpftrl.silos import generators
from fl_dpftrl.silos.computing import slots
from fl_dpftrl.silos.computing.forms import Dense, Form, Forms, Outer
from fl_dpftrl.silos.protocol import Request

Arrays: TypeAlias = Mapping[str, NDArray[Any]]

CHUNK_ROWS = 256
_CHUNK_VALUES = 2**23
# Beyond this many rows a chunk gains little, and is kept small enough for the processor's cache.
_ENOUGH_ROWS, _CACHED_VALUES = 32, 2**20
# A call of a plain function costs about as much as building this many values of gradients. How
# costly its rows are is unknown, so it is never taken to be worth more than a few of them.
_CALL_VALUES, CALL_ROWS = 2**18, 32
CONSTANT_LOSS = (
    "Each record is a batch of one here, and a loss that compares records, such as Cox's or a "
    "contrastive one, is then constant. Use a loss that goes record by record, such as a "
    "discrete-time hazard for survival."
)


class Review(NamedTuple):
    """Sentences for a rehearsal, which quote no record."""

    errors: Sequence[str] = ()
    warnings: Sequence[str] = ()


class WrongSetupError(ValueError):
    """Its text names keys and shapes, and so may be shown to the server."""


@dataclass(frozen=True)
class Source:
    """`forms(call)` has the gradients of each trained array, for at most `chunk_rows` rows.

    A call takes about as long as `overhead` rows more than it has. Both numbers set the shape of a
    shared call, and so must depend on no record.
    """

    forms: Callable[[slots.Call], Forms]
    chunk_rows: int
    overhead: float
    review: Callable[[slots.Call], Review] = lambda _: Review()
    """What only the framework can find out, from these rows."""

    def width(self, request: Request) -> int:
        return slots.width(request.expected_units, self.overhead, self.chunk_rows)


class Adapter(ABC):
    """A framework's model, loss and data set."""

    @abstractmethod
    def __len__(self) -> int:
        """The number of rows."""

    @abstractmethod
    def open(
        self, arrays: Arrays, keys: Sequence[str], key: bytes
    ) -> AbstractContextManager[Source]:
        """Load `arrays`. What this raises may depend on no record.

        A row's random draws must come from `key` and the row's tag, so that they are the same in
        any company and in every retry. That goes for the global generators too.
        """


Function: TypeAlias = Callable[[dict[str, NDArray[Any]], NDArray[np.int64]], Any]
Gradients: TypeAlias = Adapter | Function


def chunk_rows(values_in_a_row: int, most: int = CHUNK_ROWS) -> int:
    """How many rows' gradients to hold at once."""
    held, cached = (room // max(1, values_in_a_row) for room in (_CHUNK_VALUES, _CACHED_VALUES))
    return max(1, min(most, held, max(_ENOUGH_ROWS, cached)))


@contextmanager
def source_of(
    gradients: Gradients, arrays: Arrays, request: Request, rows: int, key: bytes
) -> Iterator[Source]:
    """What entering this raises depends on no record."""
    with (
        generators.restored(),
        _opened(gradients, arrays, request.keys, rows, derive(key, "adapter")) as source,
    ):
        yield source


def check_length(adapter: Sized, rows: int) -> None:
    if len(adapter) != rows:
        # Without the two counts, since Flower sends an error's text to the server.
        raise ValueError("ids and the data set differ in length. Give one id for each row.")


def guarded(name: str, function: object, arrays: Arrays, key: bytes) -> Callable[[slots.Call], Any]:
    """A call that changed the arrays would carry its rows into the results of later ones.

    A person's own call finds the global generators secretly seeded, for that call's rows.
    """
    if not callable(function):
        raise ValueError(
            f"{name} must be an adapter's {name}(...) from fl_dpftrl.frameworks, or a function "
            f"(arrays, rows), and is a {type(function).__name__}."
        )
    fixed = {name: np.broadcast_to(x, x.shape) for name, x in arrays.items()}
    tripwire = generators.Tripwire(key)

    def ask(call: slots.Call) -> Any:
        if call.shared:
            return tripwire.run(lambda: function(dict(fixed), call.rows.copy()))
        generators.seed(derive(key, "call", call.tags[0], len(call.tags)))
        return function(dict(fixed), call.rows.copy())

    return ask


def _opened(
    gradients: Gradients, arrays: Arrays, keys: Sequence[str], rows: int, key: bytes
) -> AbstractContextManager[Source]:
    if isinstance(gradients, Adapter):
        check_length(gradients, rows)
        return gradients.open(arrays, keys, key)
    ask, values = guarded("gradients", gradients, arrays, key), sum(x.size for x in arrays.values())

    def forms(call: slots.Call) -> Forms:
        found = ask(call)
        return {name: _checked(found, name, (len(call.rows), *arrays[name].shape)) for name in keys}

    overhead = min(CALL_ROWS, _CALL_VALUES / max(1, values))
    return nullcontext(Source(forms, chunk_rows(values), overhead))


def _checked(found: object, key: str, shape: tuple[int, ...]) -> Form:
    if not isinstance(found, Mapping) or key not in found:
        raise WrongSetupError(f"gradients must return a dict that has the key {key!r}")
    form = found[key] if isinstance(found[key], Outer) else Dense(np.asarray(found[key]))
    if isinstance(form, Outer):
        actual = (len(form.left), form.left.shape[2], form.right.shape[2])
    else:
        actual = form.values.shape
    if actual != shape:
        raise WrongSetupError(
            f"gradients must give {key!r} one axis for the rows, and then the shape {shape[1:]}"
        )
    return form
