"""Figures of the chosen metric and of ε."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatter, MaxNLocator

from fl_dpftrl.simulations.report.scale import Scale
from fl_dpftrl.simulations.report.style import BASELINE_LOOK, Looks, add_legend, drawable, panels
from fl_dpftrl.simulations.report.summary import RunRecord, Series, format_epsilon

_NEVER_NEGATIVE = ("rmse", "mae", "loss", "auc")


def score_by_epsilon(rows: Sequence[Series], looks: Looks) -> Figure | None:
    targets = _targets(rows)
    if not targets:
        return None
    figure, (axes,) = panels(1)
    private = list(dict.fromkeys(row.strategy for row in rows if row.target))
    for place, name in enumerate(private):
        series = [row for row in rows if row.strategy == name and row.target]
        means, margins = np.array([_mean_and_margin(row) for row in series]).T
        # Strategies stand side by side, or their intervals would hide each other.
        shift = (targets[-1] / targets[0]) ** (0.008 * (place - (len(private) - 1) / 2))
        x = [place] if len(targets) == 1 else [shift * (row.target or 0) for row in series]
        axes.errorbar(x, means, margins, capsize=2, elinewidth=1, **looks[name])
    for row in rows:
        if not row.target and row.finished:
            mean, margin = _mean_and_margin(row)
            axes.axhline(mean, **looks[row.strategy])
            if margin > 0:
                colour = looks[row.strategy]["color"]
                axes.axhspan(mean - margin, mean + margin, color=colour, alpha=0.12, linewidth=0)
    if len(targets) == 1:
        axes.set_xticks(range(len(private)), [drawable(n).replace("-", "-\n", 1) for n in private])
        axes.tick_params("x", labelsize=min(9.5, 64 / len(private)))
        axes.set_xlim(-0.5, len(private) - 0.5)
        axes.set_xlabel(f"ε = {format_epsilon(targets[0])}")
    else:
        axes.set_xscale("log")
        axes.set_xticks(targets, [format_epsilon(target) for target in targets])
        room = (targets[-1] / targets[0]) ** 0.06
        axes.set_xlim(targets[0] / room, targets[-1] * room)
        axes.set_xlabel("ε (smaller is more private)")
        axes.minorticks_off()
    scale = rows[0].scale
    axes.set_ylabel(drawable(scale.label))
    means = [row.score.mean for row in rows if row.score]
    # A baseline far from every row would squeeze them together. The legend gives its score.
    gaps = [abs(mean - scale.baseline[1]) for mean in means] if scale.baseline else []
    far = len(means) > 1 and min(gaps, default=0) > 2 * np.ptp(means) > 0
    _fit([axes], replace(scale, baseline=None) if far else scale, means)
    if scale.percent:
        low, high = axes.get_ylim() if any(row.finished for row in rows) else (0, 100)
        axes.set_ylim(max(low, 0), min(high + 1, 100.5))
    elif means and min(means) >= 0 and scale.name in _NEVER_NEGATIVE:
        axes.set_ylim(bottom=max(axes.get_ylim()[0], 0))  # The interval of few seeds may be wider.
    add_legend(figure, rows, looks, scale.baseline_label)
    return figure


def score_by_round(rows: Sequence[Series], looks: Looks) -> Figure:
    scale = rows[0].scale
    targets: Sequence[float | None] = _targets(rows) or [None]
    figure, all_axes = panels(len(targets))
    for axes, target in zip(all_axes, targets, strict=True):
        for row in rows:
            if row.target in (target, None):
                _learning_curve(axes, row, looks[row.strategy])
        _label(axes, target, drawable(scale.label))
    values = [y for row in rows for run in row.runs for _, y in _curve(run, scale)]
    _fit(all_axes, scale, values)
    if scale.percent:
        all_axes[0].set_ylim(0, 100.5)
    add_legend(figure, rows, looks, scale.baseline_label)
    return figure


def _fit(all_axes: Sequence[Axes], scale: Scale, values: list[float]) -> None:
    """Draw the baseline, and choose an axis on which one row that diverged leaves room for all."""
    if scale.baseline:
        values = [*values, scale.baseline[1]]
        for axes in all_axes:
            axes.axhline(scale.factor * scale.baseline[1], **BASELINE_LOOK)
    if scale.percent or not values:
        return
    axes = all_axes[0]
    if min(values) > 0 and max(values) > 20 * min(values) and scale.minimize:
        axes.set_yscale("log")
        axes.yaxis.set_minor_formatter(LogFormatter(minor_thresholds=(2, 0.4)))
    elif min(values) < -5 and max(values) <= 1:  # As R² is, for a model that diverged.
        axes.set_yscale("symlog", linthresh=1, linscale=3)
        axes.set_ylim(3 * min(values), 1.1)
    else:
        return
    axes.yaxis.set_major_formatter("{x:g}")  # The usual labels are TeX, which the style turns off.


def _curve(run: RunRecord, scale: Scale) -> list[list[float]]:
    return list(run["metrics_by_round"].get(scale.name, []))


def _learning_curve(axes: Axes, row: Series, look: dict[str, Any]) -> None:
    by_round = defaultdict(list)
    for run in row.finished:
        for number, score in _curve(run, row.scale):
            by_round[number].append(row.scale.factor * score)
    if rounds := sorted(by_round):
        low, mean, high = ([f(by_round[t]) for t in rounds] for f in (np.min, np.mean, np.max))
        axes.plot(rounds, mean, markevery=[-1], **look)
        if len(row.finished) > 1:
            axes.fill_between(rounds, low, high, color=look["color"], alpha=0.15, linewidth=0)
    for run in row.failed:
        if curve := _curve(run, row.scale):
            x, y = np.transpose(curve)
            axes.plot(
                x, row.scale.factor * y, "x:", markevery=[-1], markersize=8, color=look["color"]
            )


def epsilon_by_round(rows: Sequence[Series], looks: Looks) -> Figure | None:
    rows = [row for row in rows if row.target and row.worst["epsilon_by_round"]]
    targets = _targets(rows)
    if not targets:
        return None
    figure, all_axes = panels(len(targets), share=False)
    for axes, target in zip(all_axes, targets, strict=True):
        for row in rows:
            if row.target == target:
                x, y = np.array(row.worst["epsilon_by_round"], float).T
                axes.plot(x, y, drawstyle="steps-pre", markevery=[-1], **looks[row.strategy])
        _label(axes, target, "ε spent")
        axes.set_ylim(bottom=0)
    add_legend(figure, rows, looks)
    return figure


def _targets(rows: Sequence[Series]) -> list[float]:
    return sorted({row.target for row in rows if row.target})


def _mean_and_margin(row: Series) -> tuple[float, float]:
    """As they are drawn. Matplotlib leaves out what is NaN."""
    value, factor = row.score, row.scale.factor
    if value is None:
        return np.nan, np.nan
    return factor * value.mean, np.nan if value.margin is None else factor * value.margin


def _label(axes: Axes, target: float | None, quantity: str) -> None:
    axes.set(xlabel="Round", ylabel=quantity)
    axes.set_title(f"ε = {format_epsilon(target)}" if target else "Without privacy")
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
