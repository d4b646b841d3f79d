"""A model's keys, as users name them and as messages list them."""

from collections.abc import Collection
from fnmatch import fnmatchcase

_KEYS_SHOWN, _KEY_LENGTH = 4, 100


def matching(argument: str, patterns: Collection[str], keys: Collection[str]) -> set[str]:
    """The keys that `patterns` name. One that is a key, such as "w[0]", stands for that alone."""
    found = {p: [p] if p in keys else [k for k in keys if fnmatchcase(k, p)] for p in patterns}
    if unknown := [pattern for pattern, matches in found.items() if not matches]:
        raise ValueError(
            f"{argument} holds [{a_few(unknown)}], which no key of the model matches. Its keys are "
            f"{a_few(keys)}."
        )
    return {key for matches in found.values() for key in matches}


def a_few(keys: Collection[str]) -> str:
    """The first few, escaped, since a key may be a client's own text."""
    shown = ", ".join(ascii(key[:_KEY_LENGTH]) for key in list(keys)[:_KEYS_SHOWN])
    return shown + (f" and {len(keys) - _KEYS_SHOWN:,} more" if len(keys) > _KEYS_SHOWN else "")
