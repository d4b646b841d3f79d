"""What a silo's folder tells its officer. This takes no lock, and shows no secret."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fl_dpftrl.silos.folder.book import Book
from fl_dpftrl.silos.folder.open_runs import OpenRun


def report_of(folder: Path) -> dict[str, Any]:
    book = Book(folder)
    joined, report = book.consortium, {name: book.entries[name] for name in ("name", "key")}
    for figure, limit in book.entries["limit"].items():
        amounts = {"limit": limit, "spent": book.spent(figure), "left": book.left(figure)}
        report |= {f"{figure}_{word}": float(amount) for word, amount in amounts.items()}
    return report | {
        "consortium": joined and joined.as_json() | {"digest": joined.digest},
        "approved": book.entries["approved"],
        "runs": [{"run": run, **x, "state": _state(book, run, x)} for run, x in book.runs.items()],
        "acts": book.entries["acts"],
    }


def _state(book: Book, run: str, charge: Mapping[str, Any]) -> str:
    if charge["closed"]:
        return "closed"
    if charge["server_is_trusted"]:
        return "the server is trusted"
    try:
        opened = OpenRun.find(book, run)
    except (ValueError, OSError):
        opened = None
    if opened is None:
        return "lost, and so refused"
    if opened.state.get("ended"):
        return "trained, and open for questions"
    return f"open, after round {opened.state['round']:,}"
