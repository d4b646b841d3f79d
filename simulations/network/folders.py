"""Simulated silos' folders. They are real ones, which last for one run."""

import functools
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

from fl_dpftrl.files import durable
from fl_dpftrl.plans.plan import Plan
from fl_dpftrl.rules.turns import Holdout
from fl_dpftrl.silos import answering, choosing
from fl_dpftrl.silos.folder.book import Book
from fl_dpftrl.silos.folder.membership import Consortium

FOLDER_KEY = "dpftrl-folder"
"""In an app's node config."""


@dataclass(frozen=True)
class Folders:
    file: Path
    silos: tuple[Path, ...]


@contextmanager
def founded(silos: int, colluders: int, plan: Plan) -> Iterator[Folders]:
    """A new consortium, whose budgets are just those of one run of the plan."""
    # Waiting for the disk would take most of the time, and nothing here need survive a crash.
    with (
        tempfile.TemporaryDirectory(prefix="fl-dpftrl-") as place,
        mock.patch.object(durable, "_sync", lambda _: None),  # noqa: PT008
    ):
        paths = tuple(Path(place, f"silo-{number}") for number in range(silos))
        books = [Book.create(path, path.name, plan.epsilon, plan.delta) for path in paths]
        file = Path(place, "consortium.toml")
        lines = [f"colluders = {colluders}", "[silos]", *(book.line for book in books)]
        file.write_text("\n".join(lines), encoding="utf-8")
        consortium = Consortium.load(file)
        for book in books:
            book.join(consortium)
        yield Folders(file, paths)


@contextmanager
def lent(folder: Path | None) -> Iterator[Path]:
    """Lets one app run in every row of a study, whether or not it gives `answer` a folder.

    In a consortium, `folder` becomes the default. Otherwise the app gets a spare one that keeps no
    budget, since a real one refuses a run with a seed. Every run holds out the same people.
    """
    own, charge = folder or _spare()[1], answering._charge

    def charge_others(book: Book, *arguments: Any) -> None:
        if book.path != own:
            charge(book, *arguments)

    with (
        mock.patch.dict(answering.answer.__kwdefaults__, folder=folder),
        mock.patch.object(answering, "_charge", charge_others),
        mock.patch.object(choosing, "Holdout", lambda share, _: Holdout(share, bytes(32))),
    ):
        yield own


@functools.cache
def _spare() -> tuple[object, Path]:
    """The first deletes the folder when the process ends."""
    place = tempfile.TemporaryDirectory(prefix="fl-dpftrl-")
    return place, Book.create(Path(place.name, "silo"), "silo", 1.0, 1e-5).path
