import sys
import tomllib
from pathlib import Path

import pytest

from fl_dpftrl.simulations import extras, run_study
from tests.simulations.user_apps import NUMPY_APP, app_of


@pytest.mark.parametrize(
    ("missing", "options", "remedy"),
    [
        (["matplotlib", "jinja2"], ["--app", NUMPY_APP], "its small `study` extra."),
        (["ray"], ["--app", NUMPY_APP, "--engine", "ray"], "Install flwr[simulation]."),
        (["matplotlib", "tensorflow"], [], "Install fl-dpftrl with its `simulation` extra."),
    ],
)
def test_a_command_names_all_that_is_missing_before_it_trains(cli, missing, options, remedy):
    with pytest.MonkeyPatch.context() as patch:
        for name in missing:
            patch.setitem(sys.modules, name, None)
        finished = cli("compare", *options)
    (line,) = finished.stderr.splitlines()
    assert (finished.status, line.endswith(remedy)) == (2, True)
    assert all(name in line for name in missing)


def test_python_is_told_too_before_it_trains(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    app = app_of(lambda *_: pytest.fail("A node trained."))
    with pytest.raises(ModuleNotFoundError, match="small `study` extra"):
        run_study(app=app, cohort=20, out=tmp_path)


def test_the_small_extra_brings_what_it_is_named_for():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    names = [each.partition(">")[0] for each in project["optional-dependencies"]["study"]]
    assert {name.replace("-", "_") for name in names} == {*extras.REPORTS, "pandas"}
