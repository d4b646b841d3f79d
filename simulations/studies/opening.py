"""From the settings that were given to a study that can run to its end."""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from fl_dpftrl.simulations import extras
from fl_dpftrl.simulations.studies.settings import Study, is_folder, make_study

if TYPE_CHECKING:
    from fl_dpftrl.simulations.learners.folders.project import Project


def open_study(given: Mapping[str, Any], needs: Sequence[str]) -> "tuple[Study, Project | None]":
    """Check the settings and the packages, and let an app's folder decide what was left out.

    `needs` are the modules that the caller will want for the results.
    """
    folder = is_folder(given.get("app"))
    # What says how silos are sized cannot be checked before the folder has had its say.
    of_silos = ("unit", "silos", "colluders", "statistics", "holdout", "score")
    early = {k: v for k, v in given.items() if not (folder and k in of_silos)}
    study = make_study(early | ({"strategy": "auto"} if folder else {}))
    engine = ["ray"] if study.engine == "ray" else []
    extras.require([*(() if study.app else extras.BUILT_IN_MODELS), *needs, *engine])
    if not folder:
        return study, None

    from fl_dpftrl.simulations.learners.folders.learner import own_settings
    from fl_dpftrl.simulations.learners.folders.project import read_project

    project = read_project(os.fspath(given["app"]), study.run_config)
    silos = given.get("silos") and make_study({"unit": "record", "silos": given["silos"]}).silos
    own = own_settings(project, study.population, silos)
    if given.get("unit", own.get("unit", "node")) != own.get("unit", "node"):
        own = {"rounds": own["rounds"]} if "rounds" in own else {}  # Its sizes count other units.
    elif own.get("unit") != "record":
        online = round((study.population or own["population"]) * study.online_share)
        own["cohort"] = max(1, min(own["cohort"], online))
    return make_study(own | {k: v for k, v in given.items() if v is not None}), project
