"""Bytes that only the holder of a key can read, whoever stores them on the way.

The sender makes a key pair for one message, agrees on a secret with the reader's public key, and
encrypts with AES-GCM. Every sealed message is so different from every other.
"""

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

_PUBLIC_BYTES = 32
_NONCE = bytes(12)  # A cipher's key serves one message.


class Opener:
    """A private key that lives in this process's memory alone."""

    def __init__(self) -> None:
        self._key = X25519PrivateKey.generate()
        self.public_key = self._key.public_key().public_bytes_raw()

    def open(self, header: bytes, sealed: bytes) -> bytes:
        """Raises a ValueError for what was sealed to another key, or changed since."""
        sender, tag = header[:_PUBLIC_BYTES], header[_PUBLIC_BYTES:]
        cipher = _cipher(self._key, sender, sender + self.public_key)
        decryptor = Cipher(cipher, modes.GCM(_NONCE, tag)).decryptor()
        data = decryptor.update(sealed)
        try:
            decryptor.finalize()
        except InvalidTag:
            raise ValueError("It was sealed to another key, or changed on the way.") from None
        return data


def seal(reader: bytes, data: bytes | memoryview) -> tuple[bytes, bytes]:
    """A short header, and as many bytes as `data`. `reader` is an `Opener`'s public key."""
    key = X25519PrivateKey.generate()
    sender = key.public_key().public_bytes_raw()
    encryptor = Cipher(_cipher(key, reader, sender + reader), modes.GCM(_NONCE)).encryptor()
    sealed = encryptor.update(data)
    encryptor.finalize()
    return sender + encryptor.tag, sealed


def _cipher(own: X25519PrivateKey, other: bytes, both: bytes) -> algorithms.AES256:
    secret = own.exchange(X25519PublicKey.from_public_bytes(other))
    return algorithms.AES256(HKDF(SHA256(), 32, None, b"fl-dpftrl seal" + both).derive(secret))
