"""The report as one HTML page that needs no other file and no network."""

import base64
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from fl_dpftrl.simulations.report.summary import Series, format_epsilon, unusable_spells
from fl_dpftrl.simulations.report.tables import CHOSEN, settings_table, summary_table
from fl_dpftrl.simulations.studies.formats import SHOWN_ROUNDS


def render_page(
    results: Mapping[str, Any], rows: Sequence[Series], svgs: Mapping[str, bytes]
) -> str:
    templates = Environment(
        loader=FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {
        "epsilon": format_epsilon,
        "spells": unusable_spells,
    }
    header, *lines = summary_table(rows)
    return templates.get_template("page.html.j2").render(
        results=results,
        settings=dict(_flattened(results["settings"])),
        rows=rows,
        scale=rows[0].scale,
        header=header,
        lines=lines,
        used=settings_table(rows),
        chosen=CHOSEN if any(row.worst["chosen_by_round"] for row in rows) else None,
        figures={name: base64.b64encode(svg).decode() for name, svg in svgs.items()},
        shown_rounds=SHOWN_ROUNDS,
    )


def _flattened(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    """Dotted names and their values as text, leaving out what is not set."""
    for name, value in values.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{name}.")
        elif value not in (None, [], ()):
            items = value if isinstance(value, list | tuple) else [value]
            yield f"{prefix}{name}", ", ".join(map(str, items))
