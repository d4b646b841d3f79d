"""What the server asks of a silo, and what the silo sends back. Both sides read this file.

A sum has no noise yet, and the SuperLink keeps replies on its disk. So each is sealed to a key that
only the running ServerApp holds. Flower also tells a node that uploads an object whether it had an
equal one already. No two sealed replies share an object, so no silo can test a guess at another's.
"""

import json
import math
import re
from dataclasses import astuple, dataclass
from typing import Any, Self, TypeVar, get_args

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, RecordDict
from numpy.typing import NDArray

from fl_dpftrl import checks
from fl_dpftrl.silos.sealing import Opener, seal

T = TypeVar("T")

MARK = "dpftrl-silo"
VERSION = 2
CONSORTIUM, STATISTICS = f"{MARK}.consortium", f"{MARK}.statistics"
KINDS = ("round", "statistics", "scores")
# In this range, no square of a clipped value or of a sum leaves float64.
LEAST_NORM, LARGEST_NORM = 1e-100, 1e100


class UnusableSumError(ValueError):
    """The silo counts as zero. The text may quote it."""


def check_run(run: str) -> None:
    if not re.fullmatch("[0-9a-f]{32}", run):
        raise ValueError("A run's id must be 32 hexadecimal digits.")


def most_units(cohort: int) -> int:
    """A public bound on one silo's draw. It holds even if the population is 16 times the plan's."""
    return 16 * cohort + 1000


@dataclass(frozen=True)
class Request:
    """What a round or a question asks. Every silo gets the same, so it holds nothing secret.

    `groups` and `probability` are the plan's `Turns`. `keys` name the trained arrays, in the order
    of the flat sum. `expected_units` is the plan's cohort over the number of silos, and `reply_key`
    is the public key to seal the reply to. A rehearsal asks for `Findings` in place of the sum.
    `vector` holds the parts as JSON. `run`, `asker` and `seeded` are for a silo's own budget.
    `first_spellings` marks a run that version 0.1 began, whose ids stay in the groups they had.
    """

    server_round: int
    clipping_norm: float
    groups: int
    probability: float
    group_key: bytes
    epsilon: float
    delta: float
    most_units: int
    keys: tuple[str, ...]
    expected_units: int
    reply_key: bytes
    rehearsal: bool = False
    kind: str = "round"
    vector: str = "[]"
    task: str = ""
    holdout: float = 0.0
    holdout_key: bytes = b""
    run: str = ""
    asker: str = ""
    seeded: bool = False
    first_spellings: bool = False

    def __post_init__(self) -> None:
        checks.whole("server_round", self.server_round)
        checks.real("clipping_norm", self.clipping_norm, at_least=LEAST_NORM, at_most=LARGEST_NORM)
        checks.whole("most_units", self.most_units)
        checks.whole("expected_units", self.expected_units)
        checks.real("holdout", self.holdout, at_least=0, below=1)
        is_round = checks.choice("kind", self.kind, KINDS) == "round"
        if bool(self.keys) != is_round or len(set(self.keys)) != len(self.keys):
            raise ValueError("A request must name each trained array once.")

    @property
    def grouped(self) -> bool:
        return self.groups > 1 or self.holdout > 0

    def entries(self) -> dict[str, Any]:
        return entries_of(self)

    @classmethod
    def of(cls, message: Message) -> Self:
        return read_entries(cls, message)


def entries_of(request: object) -> dict[str, Any]:
    """What goes into the message's `config`, after the user's own entries."""
    values = {name: list(x) if isinstance(x, tuple) else x for name, x in vars(request).items()}
    return {MARK: VERSION} | {_entry(name): value for name, value in values.items()}


def config_of(message: Message) -> ConfigRecord:
    config = message.content.get("config")
    if not isinstance(config, ConfigRecord) or MARK not in config:
        raise ValueError(
            "This message does not come from SiloDPFTRL, so the silo does not answer it: "
            "the sum has no noise yet, and another strategy would release it as it is."
        )
    if config[MARK] != VERSION:
        raise ValueError(_other_version("server", config[MARK]))
    return config


def read_entries(kind: type[T], message: Message) -> T:
    config, values = config_of(message), dict[str, Any]()
    for name, wanted in kind.__annotations__.items():
        value = config.get(_entry(name))
        if get_args(wanted) and isinstance(value, list):
            values[name], fits = tuple(value), all(type(x) is get_args(wanted)[0] for x in value)
        else:
            values[name], fits = (
                value,
                type(value) is wanted or (type(value), wanted) == (int, float),
            )
        if not fits:
            raise ValueError(f"The request's {_entry(name)} is missing, or of another type.")
    return kind(**values)


@dataclass(frozen=True)
class Findings:
    """What a silo met with a few of its records. It holds no value of a record or a gradient.

    `errors` mean that the silo must not train as it is. `warnings` mean that some records would
    count as zero, or be slow. `unchanged` are the trained keys whose gradients were all zero.
    """

    errors: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    unchanged: tuple[str, ...] = ()


def write_sum(message: Message, total: NDArray[np.float64], *, seeded: bool = False) -> Message:
    data = np.ascontiguousarray(total, "<f8").data.cast("B")
    header, sealed = seal(Request.of(message).reply_key, data)
    # Not NumPy's format, so that a strategy which averages arrays fails on it.
    arrays = ArrayRecord({"sum": Array("uint8", (len(sealed),), "sealed-float64", sealed)})
    record = ConfigRecord({"version": VERSION, "kind": "sum", "header": header, "seeded": seeded})
    return Message(RecordDict({"arrays": arrays, MARK: record}), reply_to=message)


def read_sum(reply: RecordDict, opener: Opener, size: int) -> NDArray[np.float64]:
    """The silo's values, which cannot be changed. Raises an UnusableSumError for anything else."""
    record, sealed = marked(reply, "sum"), payload(reply, "sum")
    if len(sealed) != 8 * size:
        raise UnusableSumError(f"the sum has {len(sealed):,} bytes, and needs {8 * size:,}")
    return np.frombuffer(_opened(opener, record, sealed), "<f8")


def within(values: NDArray[np.float64], radius: float) -> NDArray[np.float64]:
    """A projection onto a ball moves two sums no further apart, so it costs no privacy."""
    with np.errstate(all="ignore"):
        norm = math.sqrt(np.einsum("i,i", values, values))
    if not math.isfinite(norm):
        raise UnusableSumError("the sum's norm is not finite")
    return values if norm <= radius else values * (radius / norm)


def payload(reply: RecordDict, name: str) -> bytes:
    arrays = reply.get("arrays")
    if len(reply) != 2 or not isinstance(arrays, ArrayRecord) or set(arrays) != {name}:
        raise UnusableSumError("the reply holds more or less than answer() put there")
    return arrays[name].data


def is_seeded(reply: RecordDict) -> bool:
    """Whether the silo's coins came from a seed, for a reply that `read_sum` has accepted."""
    return bool(marked(reply, "sum").get("seeded"))


def write_rehearsal(message: Message, found: Findings) -> Message:
    header, sealed = seal(Request.of(message).reply_key, json.dumps(astuple(found)).encode())
    record = ConfigRecord({"version": VERSION, "kind": "rehearsal", "header": header})
    record["findings"] = sealed
    return Message(RecordDict({MARK: record}), reply_to=message)


def read_rehearsal(reply: RecordDict, opener: Opener) -> Findings:
    """Raises an UnusableSumError if the silo did not use `answer`."""
    record = marked(reply, "rehearsal")
    data = _opened(opener, record, record.get("findings"))
    try:
        return Findings(*(tuple(map(str, lines)) for lines in json.loads(data)))
    except (ValueError, TypeError):
        raise UnusableSumError("the reply is not a whole rehearsal") from None


def marked(reply: RecordDict, kind: str) -> ConfigRecord:
    # Not `content.config_records`, whose cycle keeps a reply until the garbage collector runs.
    record = reply.get(MARK)
    if not isinstance(record, ConfigRecord):
        raise UnusableSumError(
            "the reply was not made by fl_dpftrl.silos.answer. End the handler with `return "
            "answer(message, ids=...)`, and give gradients= in train, predictions= in evaluate, or "
            "table= in query"
        )
    if record.get("version") != VERSION:
        raise UnusableSumError(_other_version("silo", record.get("version")))
    if record.get("kind") != kind:
        raise UnusableSumError(f"the reply is not a {kind}")
    return record


def _opened(opener: Opener, record: Any, sealed: Any) -> bytes:
    try:
        return opener.open(record.get("header"), sealed)
    except (ValueError, TypeError):
        raise UnusableSumError("the reply is not sealed to this round's key") from None


def _entry(field: str) -> str:
    name = field.replace("_", "-")
    return name if name == "server-round" else f"{MARK}.{name}"


def _other_version(side: str, version: object) -> str:
    return (
        f"The {side} speaks version {version!r} of the silos' protocol, and this is version "
        f"{VERSION}. Install the same release of fl-dpftrl on both."
    )
