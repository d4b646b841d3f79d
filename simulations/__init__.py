"""Simulated federations: data, models, engines, studies and reports."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fl_dpftrl.simulations.learners.apps.app import App

if TYPE_CHECKING:
    import pandas

__all__ = ["App", "run_study"]


def run_study(
    file: str | os.PathLike[str] | None = None,
    /,
    *,
    out: str | os.PathLike[str] | None = None,
    app: App | str | os.PathLike[str] | None = None,
    **settings: Any,
) -> "pandas.DataFrame":
    """Run a study, and return a table with one row for each run.

    Parameters
    ----------
    file
        A TOML file of settings, as `fl-dpftrl study` takes.
    out
        A folder for the report. Runs are saved there as they end, and are not repeated.
    app
        Your own Flower app, to train in place of the built-in data and models: its folder, an
        `App`, or the `package.module:function` that returns one.
    **settings
        The options of `fl-dpftrl compare`, with underscores. They override the file's.

    Examples
    --------
    >>> runs = run_study(strategy=["independent", "blt"], epsilon=4, rounds=2)
    >>> list(runs.strategy), list(runs.metrics[0])
    (['independent', 'blt'], ['accuracy', 'balanced_accuracy', 'auc', 'loss'])
    """
    from fl_dpftrl.simulations import extras
    from fl_dpftrl.simulations.studies.opening import open_study
    from fl_dpftrl.simulations.studies.settings import read_settings

    own = app if isinstance(app, App) else None
    if app is not None:
        if not isinstance(app, App | str | os.PathLike):
            raise ValueError(f"app must be an App or a folder, and is a {type(app).__name__}.")
        # The recorded command can only show where the App's function would be named.
        settings["app"] = "MODULE:FUNCTION" if own else app
    given = ({} if file is None else read_settings(Path(file))) | settings
    checked, project = open_study(given, ["pandas", *(() if out is None else extras.REPORTS)])

    import pandas

    from fl_dpftrl.simulations.studies import study

    results = study.run(checked, None if out is None else Path(out), app=own or project)
    if out is not None:
        from fl_dpftrl.simulations.report import write_report

        write_report(results, Path(out))
    runs = [run | run["hyperparameters"] for run in results["runs"]]
    table = pandas.DataFrame(runs).drop(columns="hyperparameters")
    table.attrs = {key: value for key, value in results.items() if key != "runs"}
    return table
