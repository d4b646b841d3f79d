"""Pairwise masks, which cancel only in the sum over a roster that agrees on the whole request."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from numpy.typing import NDArray

from fl_dpftrl.aggregation.randomness import keystream

_TILE_BYTES = 1 << 18


def add_masks(
    values: NDArray[Any], own: X25519PrivateKey, others: Iterable[bytes], binding: bytes
) -> None:
    """Of each pair, the silo with the lower key adds the mask, and the other takes it away.

    `values` are unsigned, and wrap. They fill whole blocks of 16 bytes.
    """
    public, step = own.public_key().public_bytes_raw(), _TILE_BYTES // values.itemsize
    for other in others:
        # Both keys go in, since two different keys can give one secret.
        key = _agreed(own, other, b"mask" + min(public, other) + max(public, other) + binding)
        apply = np.add if public < other else np.subtract
        for start in range(0, len(values), step):
            tile = values[start : start + step]
            stream = keystream(key, tile.nbytes // 8, start * values.itemsize // 16)
            apply(tile, stream.view(values.dtype), out=tile)


def proof(own: X25519PrivateKey, other: bytes, silo: bytes, nonce: bytes) -> bytes:
    """What only the holder of the key `silo`, and whoever challenges it, can work out."""
    return _agreed(own, other, b"name" + silo + nonce)


def _agreed(own: X25519PrivateKey, other: bytes, purpose: bytes) -> bytes:
    secret = own.exchange(X25519PublicKey.from_public_bytes(other))
    return HKDF(SHA256(), 32, None, b"fl-dpftrl " + purpose).derive(secret)
