"""The table of results for people and for LaTeX, and every run as CSV."""

import csv
import io
import statistics
from collections.abc import Sequence

from fl_dpftrl.simulations.report.scale import Scale
from fl_dpftrl.simulations.report.summary import (
    BASELINES,
    Estimate,
    RunRecord,
    Series,
    format_epsilon,
)

_CSV_COLUMNS = (
    "strategy",
    "target_epsilon",
    "seed",
    "epsilon",
    "delta",
    "accuracy",
    "noise_multiplier",
    "rounds_lost",
)
_LATER_CSV_COLUMNS = ("usable_replies", "unusable_replies", "useless")
CHOSEN = "* The run chose this for itself. It is that of the last round, for one of the seeds."
_SETTINGS = {
    "learning_rate": "Node rate",
    "clipping_norm": "Clipping norm",
    "server_learning_rate": "Server rate",
    "server_momentum": "Momentum",
}
_LATEX = str.maketrans(
    {
        **{character: f"\\{character}" for character in "#$%&_{}"},
        # Brackets and stars would be read as arguments of the line break before them.
        **{character: f"{{{character}}}" for character in "[]*"},
        **dict.fromkeys(map(chr, range(32)), " "),
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "ε": r"$\varepsilon$",
        "δ": r"$\delta$",
        "±": r"$\pm$",
        "∞": r"$\infty$",
        "²": "$^2$",
        "−": "$-$",
        "–": "--",
    }
)


def summary_table(rows: Sequence[Series]) -> list[list[str]]:
    """A header, and then one line of text cells for each row and for the baseline."""
    baselines = [name for name in BASELINES if any(row.gain_over(name, rows) for row in rows)]
    gains = [f"Over {name}" for name in baselines]
    scale = rows[0].scale
    unusable = ["Unusable replies"] if any(row.unusable[0] for row in rows) else []
    table = [
        ["Strategy", "ε", "δ", scale.label, *gains, "Noise", "Rounds lost", *unusable, "Finished"]
    ]
    for row in rows:
        run = row.worst
        lost = [each["rounds_lost"] for each in row.finished]
        table.append(
            [
                row.strategy,
                format_epsilon(run["epsilon"] if row.finished else row.target),
                repr(run["delta"]) if run["delta"] and row.target else "–",
                _text(row.score, scale) if row.finished else "failed",
                *(_text(row.gain_over(name, rows), scale, "+") for name in baselines),
                f"{run['noise_multiplier']:.4g}" if run["noise_multiplier"] else "–",
                f"{round(statistics.fmean(lost), 1):g}" if lost else "–",
                *("{:,} of {:,}".format(*row.unusable) for _ in unusable),
                f"{len(row.finished)} of {len(row.runs)}",
            ]
        )
    if scale.baseline:
        name, score = scale.baseline
        table.append([name, "–", "–", scale.text(score), *["–"] * (len(table[0]) - 4)])
    return table


def settings_table(rows: Sequence[Series]) -> list[list[str]]:
    """The step sizes and the clipping norm that each row ran with, for one of its seeds."""
    used = [row.worst["hyperparameters"].items() for row in rows]
    settings = [{name: value for name, value in own if value is not None} for own in used]
    names = [name for name in _SETTINGS if any(name in each for each in settings)]
    table = [["Strategy", "ε", *(_SETTINGS[name] for name in names)]]
    for row, own in zip(rows, settings, strict=True):
        chosen = row.worst["chosen_by_round"] or {}
        cells = (f"{own[n]:g}{'*' * (n in chosen)}" if n in own else "–" for n in names)
        table.append([row.strategy, format_epsilon(row.target), *cells])
    return table


def _text(value: Estimate | None, scale: Scale, sign: str = "") -> str:
    if value is None:
        return "–"
    margin = "" if value.margin is None else f" ± {scale.text(value.margin, digits=2)}"
    return scale.text(value.mean, sign=sign) + margin


def latex_table(rows: Sequence[Series]) -> str:
    """A tabular environment that needs no package."""
    table = summary_table(rows)
    header, *lines = (" & ".join(cell.translate(_LATEX) for cell in line) for line in table)
    return "\n".join(
        [
            "% Means over the seeds that finished, with 95% Student t intervals if several did.",
            rf"\begin{{tabular}}{{l{'r' * (len(table[0]) - 1)}}}",
            r"\hline",
            rf"{header} \\ \hline",
            *(rf"{line} \\" for line in lines),
            r"\hline",
            "\\end{tabular}\n",
        ]
    )


def runs_csv(runs: Sequence[RunRecord]) -> str:
    tuned = list(dict.fromkeys(name for run in runs for name in run["hyperparameters"]))
    metrics = list(dict.fromkeys(name for run in runs for name in run["metrics"]))
    lines = [[*_CSV_COLUMNS, *tuned, "failed_round", "error", *(f"metrics.{m}" for m in metrics)]]
    lines[0] += _LATER_CSV_COLUMNS
    for run in runs:
        failure = run["failure"] or {}
        lines.append(
            [
                *(run[name] for name in _CSV_COLUMNS),
                *(run["hyperparameters"].get(name) for name in tuned),
                *(failure.get(name) for name in ("round", "error")),
                *(run["metrics"].get(name) for name in metrics),
                *(run[name] for name in _LATER_CSV_COLUMNS),
            ]
        )
    text = io.StringIO()
    csv.writer(text).writerows(map(_never_a_formula, line) for line in lines)
    return text.getvalue()


def _never_a_formula(cell: object) -> object:
    if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{cell}"
    return cell
