"""A picture of each strategy's noising matrix."""

from collections.abc import Mapping
from typing import Any

from matplotlib.colors import SymLogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from fl_dpftrl.simulations.report.style import drawable, panels
from fl_dpftrl.simulations.studies.formats import matrix_in


def noising_matrices(pictures: Mapping[str, Any]) -> Figure | None:
    if not pictures:
        return None
    figure, all_axes = panels(len(pictures), columns=3, share=False)
    norm = SymLogNorm(0.001, vmin=-1, vmax=1)
    for axes, (name, picture) in zip(all_axes, pictures.items(), strict=True):
        rounds, draws = picture["shape"]
        image = axes.imshow(
            matrix_in(picture),
            cmap="RdBu_r",
            norm=norm,
            aspect=draws / rounds,
            interpolation="none",
            extent=(0.5, draws + 0.5, rounds + 0.5, 0.5),
        )
        of = f" (of {picture['rounds']:,})" if rounds < picture["rounds"] else ""
        axes.set(title=drawable(name), xlabel="Noise draw", ylabel=f"Round{of}")
        axes.grid(False)
        axes.spines[:].set_visible(True)
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(MaxNLocator(4, integer=True, steps=[1, 2, 5, 10]))
    figure.colorbar(
        image,
        ax=all_axes,
        location="bottom",
        shrink=0.6,
        aspect=35,
        ticks=[-1, -0.1, -0.01, 0, 0.01, 0.1, 1],
        format="%g",
        label="Weight, relative to the largest",
    )
    return figure
