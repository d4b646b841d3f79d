"""Groups that take turns, and a coin for each unit. This needs no roster and no history.

It is all that a silo knows of a plan: `dataclasses.asdict` gives two numbers for a message.
"""

import zlib
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from numpy.typing import NDArray

from fl_dpftrl import checks
from fl_dpftrl.aggregation.randomness import derive, keystream

Name: TypeAlias = bytes | int
"""A node's public key or number, or what `ids.name_of` made of a person's id."""


@dataclass(frozen=True)
class Turns:
    """Round t, counted from 1, takes each unit of group (t − 1) mod `groups` with `probability`."""

    groups: int
    probability: float

    def __post_init__(self) -> None:
        checks.whole("groups", self.groups, at_most=2**62)
        checks.real("probability", self.probability, above=0, at_most=1)

    def members(self, server_round: int, ids: Iterable[Name], group_key: bytes) -> NDArray[np.intp]:
        """The places of the ids whose group has this round. An id may occur many times.

        A group depends on the id and the key alone: it is AES of the id's CRC-32, which is several
        times quicker than an HMAC for each id. Ids with one CRC share a group. That costs no
        privacy, since ε holds for any fixed groups, even ones that an attacker chose.
        """
        words = _hashes(ids, derive(group_key, "groups"))
        return np.flatnonzero(words % int(self.groups) == int((server_round - 1) % self.groups))

    def draw(self, key: bytes, units: int) -> NDArray[np.intp]:
        """The places, among so many different units, of those whose own coin came up.

        `key` must be secret, and new in each attempt. The chance is rounded down, to 53 bits.
        """
        return np.flatnonzero(keystream(key, units) >> 11 < int(self.probability * 2**53))


@dataclass(frozen=True)
class Holdout:
    """About `share` of the units never train, and no others are ever scored."""

    share: float
    key: bytes

    def holds(self, ids: Collection[Name]) -> NDArray[np.bool_]:
        if not self.share:
            return np.zeros(len(ids), bool)
        return _hashes(ids, derive(self.key, "holdout")) >> 11 < int(self.share * 2**53)


def _hashes(ids: Iterable[Name], key: bytes) -> NDArray[np.uint64]:
    names = [x if isinstance(x, bytes) else str(x).encode() for x in ids]
    checksums = np.fromiter(map(zlib.crc32, names), "<u8")
    blocks = np.column_stack([checksums, np.zeros_like(checksums)])
    stream = Cipher(algorithms.AES256(key), modes.ECB()).encryptor().update(blocks.tobytes())
    return np.frombuffer(stream, "<u8")[::2]
