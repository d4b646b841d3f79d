"""Secret random numbers: AES-256 in counter mode, untouched by any global seed.

A key stands for one draw. The same key gives the same values again, so use each key for one
purpose only, and `derive` another for the next.
"""

import hashlib
import hmac
import secrets
from types import ModuleType

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from numpy.typing import NDArray

from fl_dpftrl import checks
from fl_dpftrl.aggregation.kernels import numpy_noise
from fl_dpftrl.mechanisms.contract import Doubles

KEY_BYTES = 32
_BLOCK_BYTES = 16
# A word below this has too few digits for a float64.
_SMALL_WORD = np.uint64(1 << 48)
_ZEROS = memoryview(bytes(1 << 19))  # Saves a tile of noise from making its own.


def new_key(seed: int | None, *labels: str | int) -> bytes:
    """Return a key from the operating system, or with a seed, a hash of the seed and the labels."""
    if seed is None:
        return secrets.token_bytes(KEY_BYTES)
    return derive(b"fl-dpftrl seed", seed, *labels)


def derive(key: bytes, *labels: str | int) -> bytes:
    """Return a key that is independent of `key`, and of those with other labels."""
    # The quotes and commas of a list keep ("a", 1), ("a", "1") and ("a1",) apart.
    message = ascii([str(label) if isinstance(label, str) else int(label) for label in labels])
    return hmac.digest(key, message.encode(), hashlib.sha256)


def keystream(key: bytes, count: int, first_block: int = 0) -> NDArray[np.uint64]:
    """Return `count` uniform 64-bit words. Each block of the cipher makes two."""
    counter = modes.CTR(first_block.to_bytes(_BLOCK_BYTES, "big"))
    zeros = _ZEROS[: 8 * count] if 8 * count <= len(_ZEROS) else bytes(8 * count)
    return np.frombuffer(Cipher(algorithms.AES256(key), counter).encryptor().update(zeros), "<u8")


def uniform(key: bytes, size: int) -> NDArray[np.float64]:
    """Return uniform values in [0, 1)."""
    return (keystream(key, size) >> 11) * 2.0**-53


def normal(key: bytes, size: int, *, start: int = 0, loops: ModuleType = numpy_noise) -> Doubles:
    """Return values `start` to `start + size` of the key's endless standard normal sequence.

    Block i of the keystream makes values 2i and 2i + 1. Other `loops` change only the last digit.
    """
    first_block, skipped = divmod(start, 2)
    words = keystream(key, 2 * ((skipped + size + 1) // 2), first_block)
    values: Doubles = loops.box_muller(words)
    for pair in np.flatnonzero(words[0::2] < _SMALL_WORD).tolist():
        fine = np.array([_fraction(key, first_block + pair, int(words[2 * pair]))])
        values[2 * pair :][:2] = numpy_noise.polar(fine, words[2 * pair + 1 :][:1])
    return values[skipped : skipped + size]


def laplace(key: bytes, size: int) -> Doubles:
    """Return Laplace values of scale 1."""
    words = keystream(key, 2 * size)
    fractions = (words[0::2] + 0.5) * 2.0**-64
    for block in np.flatnonzero(words[0::2] < _SMALL_WORD).tolist():
        fractions[block] = _fraction(key, block, int(words[2 * block]))
    return np.where(words[1::2] & 1, 1.0, -1.0) * np.log(fractions)


def dither(key: bytes, span: slice) -> NDArray[np.int32]:
    """Return that span of the key's endless sequence of uniform 32-bit numbers."""
    first_block, skipped = divmod(span.start, 4)
    count = skipped + span.stop - span.start
    return keystream(key, (count + 1) // 2, first_block).view("<i4")[skipped:count]


def sample(key: bytes, population: int, count: int) -> NDArray[np.int64]:
    """Return `count` different indices below `population`, uniform in choice and in order."""
    checks.whole("count", count, at_least=0, at_most=population)
    # A Fisher-Yates shuffle that stops after `count` swaps and stores only what it moved.
    stream = keystream(key, 2 * count).tobytes()
    moved: dict[int, int] = {}
    chosen = []
    for i in range(count):
        # With 128 bits, the remainder's bias is below 2⁻⁶⁴.
        block = int.from_bytes(stream[_BLOCK_BYTES * i : _BLOCK_BYTES * (i + 1)], "little")
        j = i + block % (int(population) - i)
        chosen.append(moved.get(j, j))
        moved[j] = moved.get(i, i)
    return np.array(chosen, np.int64)


def _fraction(key: bytes, block: int, word: int) -> float:
    """Return a uniform number in (0, 1), whose first 64 bits are `word`, to 1,024 bits.

    Small fractions make the tails. With 64 bits those would thin out, and end at 9.5 standard
    deviations of a normal value. These are as fine as float64 out to 37.
    """
    more = int.from_bytes(keystream(derive(key, "tail", block), 15).tobytes())
    return (word << 960 | more | 1) / (1 << 1024)
