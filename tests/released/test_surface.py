"""What the user docs of a release showed keeps working, and everything else may change.

At a release, add to documented.toml what its docs show. Take out only what CHANGELOG.md breaks.
"""

import pkgutil

import numpy as np
import pytest
import typer.main
from flwr.common import ndarrays_to_parameters

from fl_dpftrl import make_plan, strategies
from fl_dpftrl.cli.app import app
from fl_dpftrl.online import ObjectivePerturbation
from fl_dpftrl.simulations import run_study
from tests.released.documented import DOCUMENTED, bind_every_shown_call, shown_parameters
from tests.strategies.federation import Nodes, configure, learn, plan_of, strategy_of, zeros


def slow_if(names, *words):
    slow = pytest.mark.slow
    return [pytest.param(n, marks=[slow] * any(word in n for word in words)) for n in names]


# tests/pytorch checks the names that need PyTorch.
@pytest.mark.parametrize(
    "path", slow_if((path for path in DOCUMENTED["calls"] if "pytorch" not in path), "keras")
)
def test_every_call_still_binds(path):
    bind_every_shown_call(path)


@pytest.mark.parametrize("name", ["DPFTRL", "SiloDPFTRL", "LegacyDPFTRL", "SecAggDPFTRL"])
def test_a_strategy_takes_all_its_arguments(name):
    """A catch-all binds any name, and may then refuse it."""
    records = {"unit": "record", "population": 20, "cohort": 10} if name == "SiloDPFTRL" else {}
    needed = {
        "plan": make_plan(rounds=2, epsilon=1, delta=1e-5, mechanism="independent", **records),
        "clipping_norm": 1.0,
        "num_sampled_clients": 5,
        "min_available_nodes": 5,
        "initial_parameters": ndarrays_to_parameters([np.zeros(2)]),
        "num_shares": 3,
        "reconstruction_threshold": 2,
    }
    shown = shown_parameters(f"fl_dpftrl.strategies.{name}")
    strategy = getattr(strategies, name)(**{p.name: needed.get(p.name, p.default) for p in shown})
    assert strategy.plan is needed["plan"]


@pytest.mark.parametrize(("path", "names"), DOCUMENTED["attributes"].items())
def test_every_attribute_stays(path, names):
    kind = pkgutil.resolve_name(path)
    assert set(names.split()) <= {*dir(kind), *getattr(kind, "__dataclass_fields__", ())}


def test_the_attributes_that_only_a_value_has_stay():
    strategy = strategy_of()
    assert strategy.rehearse(Nodes(4, learn), zeros(), timeout=0).ok
    assert (strategy.privacy_spent().epsilon, strategy.privacy_spent().delta) == (0, 1e-5)
    assert list(ObjectivePerturbation(epsilon=1, delta=1e-5).classes_) == [0, 1]


@pytest.mark.parametrize(("name", "flags"), DOCUMENTED["flags"].items())
def test_every_command_keeps_its_flags(name, flags):
    options = typer.main.get_command(app).commands[name].params
    assert set(flags.split()) <= {flag for o in options for flag in (*o.opts, *o.secondary_opts)}


def test_run_study_takes_the_options_of_compare():
    others = {"--out", "--json", "--maximize", "--mechanism", "--text-column", "--ignore-column"}
    for flag in set(DOCUMENTED["flags"]["compare"].split()) - others:
        name = flag.removeprefix("--").replace("-", "_")
        with pytest.raises(ValueError, match=f"^{name} must be"):
            run_study(**{name: object()})


@pytest.mark.parametrize("command", slow_if(DOCUMENTED["json_keys"], "audit", "theory", "compare"))
def test_every_json_key_stays(command, cli, tmp_path):
    rows, state = tmp_path / "rows.npz", tmp_path / "state"
    np.savez(rows, features=np.random.default_rng(0).normal(size=(100, 2)), label=[0, 1] * 50)
    running = strategy_of(plan_of(mechanism="independent"), state_dir=state)
    configure(running, Nodes(4))
    sampled = "--rounds 2 --population 20 --cohort 10 --participation sampled --bands 1"
    study = "--strategy independent --population 8 --cohort 4 --rounds 2"
    options = {
        "plan": sampled.split(),
        "total": [state],
        "status": [state],
        "export": [state, "--out", tmp_path / "model.npz"],
        "audit": ["--rounds", 1, "--epsilon", 8, "--seed", 0],
        "theory": ["noise", "--quick", "--out", tmp_path],
        "compare": [*study.split(), "--data", rows],
    }
    printed = cli(command, *options[command], "--json").json
    assert set(DOCUMENTED["json_keys"][command].split()) <= set(keys_in(printed))


def keys_in(value):
    if isinstance(value, list):
        for item in value:
            yield from keys_in(item)
    elif isinstance(value, dict):
        for key, item in value.items():
            yield key
            yield from (f"{key}.{inner}" for inner in keys_in(item))


@pytest.mark.parametrize("key", DOCUMENTED["run_config_keys"].split())
def test_every_run_config_key_is_still_read(key):
    with pytest.raises(ValueError, match=f"'dpftrl.{key}' must be"):
        strategies.DPFTRL.from_run_config({f"dpftrl.{key}": b"of no type that a key has"})
