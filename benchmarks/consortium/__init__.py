"""Silos that do not trust the server."""

from collections.abc import Sequence
from pathlib import Path

from fl_dpftrl.silos.folder.book import Book
from fl_dpftrl.silos.folder.membership import Consortium


def found(path: Path, names: Sequence[str]) -> Path:
    """Make a folder in `path` for each silo, with no limit to speak of. Returns their file."""
    books = [Book.create(path / name, name, 1e12, 0.5) for name in names]
    (file := path / "consortium.toml").write_text("\n".join(["[silos]", *(b.line for b in books)]))
    for book in books:
        book.join(Consortium.load(file))
    return file
