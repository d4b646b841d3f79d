"""The consortium's file: who its silos are, and how many of them may side with the server."""

import json
import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey

from fl_dpftrl import checks
from fl_dpftrl.files.checked import digest_of

MOST_MEMBERS = 1000
_MOST_BYTES = 1 << 20
_PRIME = 2**255 - 19
# The lines travel by e-mail, which bends quotes and puts in spaces that do not break.
_PLAIN = str.maketrans("\u00a0\u201c\u201d\u201e", ' """')


@dataclass(frozen=True)
class Consortium:
    colluders: int
    keys: Mapping[str, bytes]
    """Each silo's public key, in the order of their names."""

    @classmethod
    def load(cls, path: Path) -> Self:
        if path.stat().st_size > _MOST_BYTES:
            raise ValueError(
                f"{path} is too large: a consortium has at most {MOST_MEMBERS:,} silos."
            )
        try:
            return cls.of_json(
                tomllib.loads(path.read_text(encoding="utf-8-sig").translate(_PLAIN))
            )
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{path} is no consortium's file in TOML and UTF-8: {error}") from None

    @classmethod
    def of_json(cls, document: Mapping[str, Any]) -> Self:
        if unknown := document.keys() - {"colluders", "silos"}:
            raise ValueError(f"it may hold only colluders and [silos], and has {min(unknown)!r}.")
        if not isinstance(silos := document.get("silos"), dict) or not silos:
            raise ValueError('it needs a table [silos], with a line name = "key" for each.')
        if len(silos) > MOST_MEMBERS:
            raise ValueError(f"it has {len(silos):,} silos, and the limit is {MOST_MEMBERS:,}.")
        keys = {checked_name(name): _key(name, silos[name]) for name in sorted(silos)}
        # X25519 reads a key without its top bit, and modulo a prime.
        points = {int.from_bytes(key, "little") % 2**255 % _PRIME for key in keys.values()}
        if len(points) < len(keys) or len({name.casefold() for name in keys}) < len(keys):
            raise ValueError("two silos have the same key or the same name.")
        most = max(1, len(keys) - 1)
        return cls(
            checks.whole("colluders", document.get("colluders", 1), at_least=0, at_most=most), keys
        )

    def as_json(self) -> dict[str, Any]:
        return {"colluders": self.colluders, "silos": {n: k.hex() for n, k in self.keys.items()}}

    @property
    def digest(self) -> str:
        """Of what the file says, and not of how it was saved."""
        return digest_of(json.dumps(self.as_json()).encode())


def checked_name(name: str) -> str:
    if not re.fullmatch(r"\w([\w .'&-]{0,62}[\w.])?", name):
        raise ValueError(
            "a silo's name has up to 64 letters, digits, spaces, dots and dashes, unlike "
            f"{name!r:.80}."
        )
    return name


def _key(name: str, text: object) -> bytes:
    if name == "colluders" and isinstance(text, int):
        raise ValueError("the line for colluders must stand above [silos].")
    try:
        key = bytes.fromhex(text if isinstance(text, str) else "")
        # This refuses the few keys that give everyone the same secret.
        X25519PrivateKey.generate().exchange(X25519PublicKey.from_public_bytes(key))
    except ValueError:
        raise ValueError(
            f"the key of {name!r} is not one that `fl-dpftrl silo init` prints: 64 hexadecimal "
            "digits, in quotes. A name with a dot or a space needs quotes too."
        ) from None
    return key
