"""What commands print: results on stdout, progress on stderr.

Symbols are spelled out before Rich measures the text, so that lines wrap and columns line up.
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from rich.table import Table

from fl_dpftrl.spelling import printable


def print_json(document: Mapping[str, Any]) -> None:
    """Print strict JSON. An infinite ε must already be None."""
    print(json.dumps(document, indent=2, allow_nan=False))


def print_lines(*lines: str) -> None:
    """Print text that has its line breaks already."""
    print(printable("\n".join(lines)))


def print_text(text: str) -> None:
    """Print a paragraph, wrapped to the terminal."""
    _console().print(printable(text))


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(box=box.SIMPLE_HEAD)
    for title in header:
        table.add_column(printable(title), overflow="fold")
    for row in rows:
        table.add_row(*map(printable, row))
    _console().print(table)


def progress_bars() -> Progress:
    return Progress(
        *Progress.get_default_columns(),
        MofNCompleteColumn(),
        console=_console(stderr=True),
        redirect_stdout=False,
    )


def _console(stderr: bool = False) -> Console:
    # Users' text stays text: nothing in it is read as Rich's markup.
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)
