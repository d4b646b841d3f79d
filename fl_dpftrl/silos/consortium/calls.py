"""A consortium's messages. Both sides read this file, and a silo believes nothing in them."""

import hashlib
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, RecordDict
from numpy.typing import NDArray

from fl_dpftrl import checks
from fl_dpftrl.silos import protocol
from fl_dpftrl.silos.protocol import MARK, VERSION, UnusableSumError

KINDS = ("round", "statistics", "scores", "end", "close")
"""What a call is about. The last two say that training, or the whole run, is over."""


@dataclass(frozen=True)
class Call:
    """With a `plan`, it is a greeting: would the silo answer such a call? That costs nothing."""

    kind: str
    run: str
    server_round: int
    terms: str
    """The digests of the consortium's file and of the plan's."""
    clipping_norm: float = 1.0
    keys: tuple[str, ...] = ()
    vector: str = "[]"
    task: str = ""
    number: int = 0
    """Of a question. They are counted apart from rounds."""
    share: float = 0.0
    roster: tuple[str, ...] = ()
    nonces: tuple[str, ...] = ()
    plan: bytes = b""
    asker: str = ""
    challenge: bytes = b""
    rehearsal: bool = False

    def __post_init__(self) -> None:
        checks.choice("kind", self.kind, KINDS)
        protocol.check_run(self.run)
        if not len(self.nonces) == len(self.roster) == len(set(self.roster)):
            raise ValueError("A roster must name each silo once, with its nonce.")

    def entries(self) -> dict[str, Any]:
        return protocol.entries_of(self) | {protocol.CONSORTIUM: True}

    @classmethod
    def of(cls, message: Message) -> Self:
        return protocol.read_entries(cls, message)


def digest_of_request(content: RecordDict) -> bytes:
    """Of all that the silo's app was given, be it ours or the user's."""
    digest = hashlib.sha256()

    def add(*pieces: bytes) -> None:
        for piece in pieces:
            digest.update(len(piece).to_bytes(8))
            digest.update(piece)

    for name in sorted(content):
        record: Any = content[name]
        add(ascii((name, type(record).__name__, len(record))).encode())
        # An app may read a model's arrays by their order.
        for key in record if isinstance(record, ArrayRecord) else sorted(record):
            value = record[key]
            add(
                ascii(key).encode(),
                value.data if isinstance(value, Array) else ascii(value).encode(),
            )
    return digest.digest()


def write_word(message: Message, kind: str, **entries: Any) -> Message:
    record = ConfigRecord({"version": VERSION, "kind": kind, **entries})
    return Message(RecordDict({MARK: record}), reply_to=message)


def write_share(message: Message, name: str, share: NDArray[Any], seeded: bool) -> Message:
    reply = write_word(message, "share", name=name, seeded=seeded)
    # Not NumPy's format, so that a strategy which averages arrays fails on it.
    masked = Array("uint8", (share.nbytes,), "masked", share.tobytes())
    reply.content["arrays"] = ArrayRecord({"share": masked})
    return reply


def read_share(reply: RecordDict, like: NDArray[Any]) -> tuple[str, NDArray[Any]]:
    """The name that the silo gives, and its masked values."""
    name, data = protocol.marked(reply, "share").get("name"), protocol.payload(reply, "share")
    if len(data) != like.nbytes:
        raise UnusableSumError(f"the share has {len(data):,} bytes, and needs {like.nbytes:,}")
    return str(name), np.frombuffer(data, like.dtype)
