"""Spells out ε and our other symbols for an output that lacks them, such as Windows' cp1252."""

import logging
import sys

_WORDS = str.maketrans(
    {"β": "beta", "δ": "delta", "ε": "epsilon", "λ": "lambda", "μ": "mu", "ρ": "rho"}
    | {"σ": "sigma", "τ": "tau", "∞": "infinity", "√": "sqrt", "≤": "<=", "≥": ">=", "−": "-"}
)


def printable(text: str) -> str:
    """The text as `print` can write it. Where the output is UTF-8, that is the text itself."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    words = text if encoding.lower().startswith("utf") else text.translate(_WORDS)
    return words.encode(encoding, "backslashreplace").decode(encoding)


def printable_record(record: logging.LogRecord) -> bool:
    """A filter for a logger. Flower's runtime logs to stdout, and loses a line it cannot encode."""
    if (line := printable(record.getMessage())) != record.getMessage():
        record.msg, record.args = line, ()
    return True
