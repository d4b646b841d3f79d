"""How figures look. A strategy has the same colour and marker in all of them."""

import math
from collections.abc import Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from fl_dpftrl.simulations.report.summary import Series

SETTINGS: dict[Any, Any] = {
    "text.parse_math": False,  # A dollar sign in a name is a dollar sign.
    "font.size": 9.5,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.color": "#e6e6e6",
    "lines.linewidth": 1.5,
    "lines.markersize": 5,
    "legend.frameon": False,
    "savefig.dpi": 160,
    "pdf.fonttype": 42,  # Publishers refuse Type 3 fonts.
    "svg.hashsalt": "fl-dpftrl",
}

# Markers keep the strategies apart in print, and for colour-blind readers.
_LOOKS = {
    "non-private": ("#555555", ""),
    "flower-dp": ("#D55E00", "s"),
    "independent": ("#E69F00", "^"),
    "tree": ("#009E73", "D"),
    "blt": ("#0072B2", "o"),
    "banded": ("#332288", "P"),
    "independent-sampled": ("#CC79A7", "v"),
    "banded-sampled": ("#56B4E9", "*"),
    "auto": ("#882255", "p"),
    "silo-dp-sgd": ("#D55E00", "s"),
    "consortium": ("#117733", "X"),
}
BASELINE_LOOK: dict[str, Any] = {"color": "#999999", "linestyle": ":", "linewidth": 1.2}
_LEGEND_NAMES = {"auto": "auto (DP-FTRL)"}
_OTHER_COLOURS = ("#999933", "#000000", "#44AA99", "#AA4499")
_OTHER_MARKERS = "<>h"

Looks = dict[str, dict[str, Any]]


def looks_of(rows: Sequence[Series]) -> Looks:
    """Line properties by strategy."""
    names = list(dict.fromkeys(row.strategy for row in rows))
    others = {
        name: (_OTHER_COLOURS[i % len(_OTHER_COLOURS)], _OTHER_MARKERS[i % len(_OTHER_MARKERS)])
        for i, name in enumerate(name for name in names if name not in _LOOKS)
    }
    known = _LOOKS | others
    return {
        name: {
            "color": known[name][0],
            "marker": known[name][1],
            "linestyle": "--" if name == "non-private" else "-",
        }
        for name in names
    }


def panels(count: int, columns: int = 2, share: bool = True) -> tuple[Figure, list[Axes]]:
    """A figure as wide as a page's text, with `count` panels."""
    columns = min(columns, count)
    lines = math.ceil(count / columns)
    height = 4.2 if count == 1 else 0.6 + 2.6 * lines
    figure = Figure(figsize=(7.2, height), layout="constrained")
    axes = [figure.add_subplot(lines, columns, 1)]
    for index in range(2, count + 1):
        axes.append(figure.add_subplot(lines, columns, index, sharey=axes[0] if share else None))
    return figure, axes


def add_legend(
    figure: Figure, rows: Sequence[Series], looks: Looks, baseline: str | None = None
) -> None:
    """Name each strategy under the figure, and say how many of its runs failed."""
    handles, labels = [], []
    for name in dict.fromkeys(row.strategy for row in rows):
        runs = [run for row in rows if row.strategy == name for run in row.runs]
        failed = sum(bool(run["failure"]) for run in runs)
        handles.append(Line2D([], [], **looks[name]))
        label = drawable(_LEGEND_NAMES.get(name, name))
        labels.append(label + (f" ({failed} of {len(runs)} failed)" if failed else ""))
    if baseline:
        handles.append(Line2D([], [], **BASELINE_LOOK))
        labels.append(drawable(baseline))
    columns = max(1, min(5, 84 // (max(map(len, labels)) + 5)))
    figure.legend(handles, labels, loc="outside lower center", ncols=columns)


def drawable(text: str) -> str:
    """Control characters are not allowed in an SVG file."""
    return "".join(character if character.isprintable() else " " for character in text)
