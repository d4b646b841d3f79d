import numpy as np
import pytest
from flwr.app import ArrayRecord, Context, RecordDict
from scipy.special import expit

from fl_dpftrl import make_plan
from fl_dpftrl.strategies import DPFTRL, SiloDPFTRL
from tests.examples.recipes import load_by_the_table, recipes
from tests.strategies.federation import Nodes, flat, reply, round_of, zeros

TRUTH = np.array([2.0, -1.0, 0.5])


def people(count, seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(count, len(TRUTH)))
    return {"x": x, "y": (rng.random(count) < expit(x @ TRUTH + 1)).astype(int)}


def test_a_subclass_sends_its_schedule_and_saves_released_models(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rates = {}

    def answer(message):
        rates[round_of(message)] = message.content["config"]["lr"]
        return reply(message, 0.1)

    table = {"rounds": 20, "population": 100, "cohort": 20, "epsilon": 8.0, "delta": 1e-5}
    config = {f"dpftrl.{key}": value for key, value in table.items()}
    strategy = recipes()["MyStrategy"].from_run_config(config, seed=0)
    result = strategy.start(Nodes(100, answer), zeros())

    assert rates == pytest.approx({t: 0.1 * 0.99**t for t in range(1, 21)})
    assert sorted(file.name for file in tmp_path.iterdir()) == ["round-10.npz", "round-20.npz"]
    assert np.array_equal(np.load("round-20.npz")["arr_0"], flat(result.arrays))
    assert flat(result.arrays).min() > 0


@pytest.mark.parametrize(
    ("app", "nodes", "rows"), [("node_app", 200, 4), ("silo_app", 3, 1000)], ids=["nodes", "silos"]
)
def test_scikit_learn_trains_and_predicts_from_an_export(app, nodes, rows, tmp_path, cli):
    names, budget = recipes(), {"rounds": 20, "epsilon": 4, "delta": 1e-5}
    for node in range(10, 10 + nodes):
        np.savez(tmp_path / str(node), id=node * rows + np.arange(rows), **people(rows, node))

    def answer(message):
        node = message.metadata.dst_node_id
        own = {"table": str(tmp_path / f"{node}.npz")}
        return names[app](message, Context(1, node, own, RecordDict(), {}))

    arguments = {"state_dir": tmp_path / "state", "seed": 0}
    if app == "node_app":
        strategy = DPFTRL(make_plan(population=200, cohort=25, **budget), **arguments)
    else:
        plan = make_plan(unit="record", population=3000, cohort=600, **budget)
        strategy = SiloDPFTRL(plan, min_available_nodes=3, **arguments)
    strategy.start(Nodes(nodes, answer), ArrayRecord([np.zeros((1, 3)), np.zeros(1)]))
    assert cli("export", tmp_path / "state", "--out", tmp_path / "model.npz").status == 0

    model, test = names["regression"](names["exported"](tmp_path / "model.npz")), people(5000, 0)
    best = np.mean((test["x"] @ TRUTH + 1 > 0) == test["y"])
    assert model.score(test["x"], test["y"]) > best - 0.02


@pytest.mark.parametrize(("outputs", "task"), [(1, "binary"), (3, "classes")])
def test_scikit_learn_in_a_silo_is_scored_with_any_number_of_classes(outputs, task, tmp_path):
    names, x = recipes(), people(3000, 0)["x"]
    y = x[:, : max(2, outputs)].argmax(axis=1)
    np.savez(tmp_path / "table", id=np.arange(3000), x=x, y=y)
    context = Context(1, 10, {"table": str(tmp_path / "table.npz")}, RecordDict(), {})
    grid = Nodes(1, lambda message: names["silo_app"](message, context))
    sizes = {"rounds": 20, "population": 3000, "cohort": 600, "holdout": 0.2}
    plan = make_plan(unit="record", epsilon=4, delta=1e-5, mechanism="independent", **sizes)
    strategy = SiloDPFTRL(plan, min_available_nodes=1, seed=0)
    result = strategy.start(grid, ArrayRecord([np.zeros((outputs, 3)), np.zeros(outputs)]))
    assert names["regression"](result.arrays).score(x, y) > 0.95
    assert strategy.score(grid, result.arrays, task=task)["accuracy"].value > 0.92


@pytest.mark.slow
@pytest.mark.parametrize("sent", ["keras.arrays(model)", "ArrayRecord(model.get_weights())"])
def test_an_export_loads_into_keras(sent, tmp_path):
    import keras

    from fl_dpftrl.frameworks import keras as adapter

    saved, fresh = (keras.Sequential([keras.Input((3,)), keras.layers.Dense(2)]) for _ in "12")
    load_by_the_table(sent, saved, fresh, tmp_path, keras=adapter)
    assert all(map(np.array_equal, saved.get_weights(), fresh.get_weights()))
