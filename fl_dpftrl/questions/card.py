"""The model card: one HTML page of released numbers, with no script and no outside resource."""

from collections.abc import Iterable, Mapping, Sequence
from html import escape
from typing import Any

from fl_dpftrl.plans.statement import format_statement
from fl_dpftrl.privacy.accounting import format_up
from fl_dpftrl.questions.estimate import INTERVALS, Table, visible
from fl_dpftrl.questions.scores import Scores
from fl_dpftrl.questions.statistics import Statistics

_HEAD = """<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>Model card</title>
<style>
body { font: 16px/1.5 system-ui, sans-serif; color: #1c2430; background: #fff;
  max-width: 56rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
h2 { margin-top: 2.5rem; border-bottom: 1px solid #ccd3dc }
.table { overflow-x: auto; margin: 1rem 0 }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; overflow-wrap: normal }
th, td { text-align: left; padding: .2rem 1.5rem .2rem 0; border-bottom: 1px solid #e6eaef }
.note { border-left: 3px solid #c77700; padding-left: .75rem }
.plots { display: flex; flex-wrap: wrap; gap: 1rem 2rem }
figure { margin: 0; width: 22rem; max-width: 100% }
figcaption { font-size: .875rem; color: #4a5565 }
svg text { font-size: 12px; fill: #4a5565 }
pre { font-size: .8125rem; white-space: pre-wrap }
</style>
</head>
<body>
<h1>Model card</h1>"""
_LEFT, _TOP, _SIDE = 52, 10, 280
_INK = "#1f5fa8"


def model_card(
    report: Mapping[str, Any],
    statistics: Statistics | None,
    scores: Sequence[tuple[str, Scores]],
) -> str:
    """`report` is what `export` writes beside the model, and `scores` has a title for each."""
    parts = [_HEAD, *_summary(report)]
    for title, own in scores:
        parts += [_tag("h2", title), *_section(own.heading, own.tables(), own.notes)]
        if own.roc:
            parts += ['<div class="plots">', _roc(own), _calibration(own), "</div>"]
    if not scores:
        parts += [_tag("h2", "Scores"), _tag("p", "The run released no scores.")]
    if statistics is not None:
        parts.append(_tag("h2", "The data"))
        parts += _section(statistics.heading, statistics.tables(), statistics.notes)
    heading, *lines = format_statement(report["statement"]).split("\n")
    statement = "\n".join(escape(visible(line)) for line in lines)
    return "\n".join([*parts, _tag("h2", heading), f"<pre>{statement}</pre>", "</body></html>\n"])


def _summary(report: Mapping[str, Any]) -> list[str]:
    statement = report["statement"]
    guarantee = "The plan has no noise, so there is NO privacy guarantee."
    if statement["epsilon"] is not None:
        guarantee = (
            f"The model and every number on this page are covered by ε = "
            f"{format_up(statement['epsilon'])} at δ = {statement['delta']!r}, under the "
            "assumptions of the privacy statement below."
        )
    rounds = f"The model was trained for {report['rounds_done']:,} of {report['rounds']:,} rounds."
    parts = [_tag("p", f"{rounds} {guarantee}")]
    if "model_sha256" in report:
        parts.append(_tag("p", f"The SHA-256 of its file is {report['model_sha256']}."))
    return parts


def _section(heading: str, tables: Iterable[Table], notes: Iterable[str]) -> list[str]:
    parts = [_tag("p", f"{heading}. {INTERVALS}")]
    parts += [_tag("p", note, ' class="note"') for note in notes]
    for table in tables:
        rows = ["".join(_tag("th", cell) for cell in table.header)]
        rows += ["".join(_tag("td", cell) for cell in row) for row in table.rows]
        body = "\n".join(f"<tr>{row}</tr>" for row in rows)
        parts.append(f'<div class="table"><table>\n{body}\n</table></div>')
    return parts


def _tag(name: str, text: str, attributes: str = "") -> str:
    return f"<{name}{attributes}>{escape(visible(text))}</{name}>"


def _roc(scores: Scores) -> str:
    caption = "The ROC curve, from noisy counts. The dashed line is a model that guesses."
    return _plot([_line(scores.roc, _INK)], "False positive rate", "True positive rate", caption)


def _calibration(scores: Scores) -> str:
    marks = []
    for band in scores.calibration:
        ends = [(band.predicted, band.observed.low), (band.predicted, band.observed.high)]
        marks.append(_line(ends, _INK, ' stroke-opacity=".45"'))
        if band.observed.high - band.observed.low < 1:
            x, y = _at(band.predicted, band.observed.value)
            marks.append(f'<circle cx="{x}" cy="{y}" r="3.5" fill="{_INK}"/>')
    caption = "Calibration, with 95% intervals. On the dashed line, the risks are right."
    return _plot(marks, "Predicted risk", "Observed risk", caption)


def _plot(marks: Sequence[str], across: str, up: str, caption: str) -> str:
    """Both axes run from 0 to 1."""
    frame = []
    for tick in (0, 0.25, 0.5, 0.75, 1):
        x, y = _at(tick, tick)
        frame += [
            _line([(tick, 0), (tick, 1)], "#e6eaef"),
            _line([(0, tick), (1, tick)], "#e6eaef"),
            _tag("text", f"{tick:.0%}", f' x="{x}" y="{_TOP + _SIDE + 16}" text-anchor="middle"'),
            _tag("text", f"{tick:.0%}", f' x="{_LEFT - 6}" y="{y + 4}" text-anchor="end"'),
        ]
    x, y = _at(0.5, 0.5)
    frame += [
        _line([(0, 0), (1, 1)], "#8892a0", ' stroke-dasharray="4 4"'),
        _tag("text", across, f' x="{x}" y="{_TOP + _SIDE + 34}" text-anchor="middle"'),
        _tag("text", up, f' transform="translate(11 {y}) rotate(-90)" text-anchor="middle"'),
    ]
    opening = f'<figure><svg viewBox="0 0 352 330" role="img" aria-label="{caption}">'
    return "\n".join([opening, *frame, *marks, "</svg>", _tag("figcaption", caption), "</figure>"])


def _line(points: Iterable[tuple[float, float]], colour: str, more: str = "") -> str:
    path = " ".join("{},{}".format(*_at(*point)) for point in points)
    return f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="1.5"{more}/>'


def _at(x: float, y: float) -> tuple[float, float]:
    return round(_LEFT + _SIDE * x, 1), round(_TOP + _SIDE * (1 - y), 1)
