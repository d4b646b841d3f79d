"""Compares an app in the shape of one of Flower's quickstarts, as its user would."""

import json
import shutil
import subprocess
import sys


def accuracies(app, tmp_path, nodes, *options):
    """Those of the untrained model, of the app's own training, and of DP-FTRL at ε = 8."""
    folder = shutil.copytree(app, tmp_path / "app")
    before = set(folder.iterdir())
    command = [sys.executable, "-c", "from fl_dpftrl.cli.app import main; main()", "compare"]
    command += ["--app", ".", "--population", str(nodes), "--strategy", "non-private,auto"]
    command += ["--epsilon", "8", "--json", *options]
    finished = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr[-3000:]
    assert set(folder.iterdir()) == before, "The ServerApp must not get to save its model."
    results = json.loads(finished.stdout)
    own, private = results["runs"]
    assert own["statement"].startswith("The app's own FedAvg")
    assert 7.9 < private["epsilon"] <= 8
    assert (private["usable_replies"], private["unusable_replies"]) == (own["usable_replies"], 0)
    untrained = results["baseline"]["metrics"][results["metric"]["name"]]
    return untrained, own["accuracy"], private["accuracy"]
