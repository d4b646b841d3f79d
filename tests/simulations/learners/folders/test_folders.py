"""Studies of an app's folder. The app is apps/numpy_app, mostly with another ServerApp."""

import shlex
import shutil
import sys
import textwrap

import pytest

from fl_dpftrl.simulations import run_study
from fl_dpftrl.simulations.learners.folders import stand_in
from fl_dpftrl.simulations.studies import opening, settings, study
from tests.simulations.user_apps import NUMPY_APP

ROWS = ["non-private", "independent"]
# Of ten nodes, those whose points have height 1 hold 30 of the 55 points.
HEIGHT = 30 / 55
IMPORTS = """
import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.client import NumPyClient
from flwr.clientapp import ClientApp
from flwr.common import ndarrays_to_parameters
from flwr.server import ServerAppComponents, ServerConfig, strategy as older
from flwr.serverapp import ServerApp, strategy as flower
from fl_dpftrl import make_plan, silos, strategies as ours
FIRST, HALF = ArrayRecord([np.zeros(2)]), ConfigRecord({"step": 0.5})
"""
OLDER_CLIENT = """
    class Client(NumPyClient):
        def __init__(self, node):
            self.point, self.count = np.array([1.0, node % 2]), node + 1
        def get_parameters(self, config):
            return [np.zeros(2)]
        def fit(self, arrays, config):
            return [arrays[0] + config["step"] * (self.point - arrays[0])], self.count, {}
        def evaluate(self, arrays, config):
            return float(1 - arrays[0][0]), self.count, {"height": float(arrays[0][1])}
    app = ClientApp(lambda context: Client(context.node_config["partition-id"]).to_client())
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """A copy of the app, as the working directory, with the given code in place of its own."""
    app = shutil.copytree(NUMPY_APP, tmp_path / "my app", ignore=shutil.ignore_patterns("*.pyc"))
    monkeypatch.chdir(app)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def changed(main=None, server=None, client=None):
        if main:
            body = textwrap.indent(textwrap.dedent(main), "    ")
            server = f"app = ServerApp()\n@app.main()\ndef main(grid, context):\n{body}"
        for name, code in (("server_app", server), ("client_app", client)):
            if code:
                (app / f"means/{name}.py").write_text(IMPORTS + textwrap.dedent(code))
        return app

    return changed


def heights(runs):
    return [metrics["height"] for metrics in runs.metrics]


def unclipped(**settings):
    """The app's own row, and a private one that is nearly plain averaging with equal weights."""
    step = {"clipping_norm": 1, "server_learning_rate": 1, "server_momentum": 0, "epsilon": 1000}
    return run_study(app=".", strategy=["non-private", "independent"], **step, **settings)


def test_the_command_alone_compares_the_app_as_it_is_configured(folder, cli):
    app = folder()
    before = set(app.rglob("*"))
    results = cli("compare", "--app", ".", "--json").json
    assert set(app.rglob("*")) == before, "The ServerApp must not get to save its model."
    assert [results["settings"][key] for key in ("rounds", "population", "cohort")] == [4, 10, 10]
    assert results["metric"] == {"name": "eval_loss", "minimize": True}
    assert results["baseline"]["metrics"] == pytest.approx({"eval_loss": 1 + HEIGHT, "height": 0})
    own, *private = results["runs"]
    assert (own["strategy"], own["epsilon"]) == ("non-private", None)
    assert own["metrics"]["height"] == pytest.approx((1 - 0.5**4) * HEIGHT)
    assert {(run["failure"], run["usable_replies"]) for run in private} == {(None, 40)}


def test_options_and_run_config_change_the_app_and_come_back_from_the_command(folder, cli):
    changes = [
        "--run-config",
        "step=0.25 num-server-rounds=2",
        "--run-config",
        "fraction-train=0.5",
    ]
    results = cli("simulate", "--app", folder(), *changes, "--population", 8, "--json").json
    assert [results["settings"][key] for key in ("rounds", "population", "cohort")] == [2, 8, 4]
    assert cli(*shlex.split(results["command"])[1:], "--json").json == results

    runs = run_study(app=folder(), strategy="non-private", rounds=100, run_config={"step": 0.01})
    assert heights(runs) == pytest.approx([(1 - 0.99**100) * HEIGHT])
    assert "--rounds 100" in runs.attrs["command"]


def test_the_first_row_is_the_apps_own_strategy_and_is_never_tuned(folder):
    folder("""
        def evaluate(server_round, arrays):
            return MetricRecord({"height": float(arrays["0"].numpy()[1])})
        flower.FedMedian().start(grid, FIRST, 1, train_config=HALF, evaluate_fn=evaluate)
    """)
    runs = run_study(app=".", strategy=ROWS, population=5, tune=2, server_learning_rate=3)
    assert runs.metrics[0] == {"height": 0}  # Three of five nodes stay there.
    assert "The app's own FedMedian, with 5 nodes a round" in runs.statement[0]


def test_every_row_sends_the_apps_own_records_and_each_rounds_config(folder):
    folder(
        """
        class Slowing(flower.FedAvg):
            def start(self, *arguments, factor):
                self.factor = factor
                return super().start(*arguments)
            def configure_train(self, server_round, arrays, config, grid):
                config["step"] *= self.factor
                return super().configure_train(server_round, arrays, config, grid)
        strategy = Slowing(arrayrecord_key="model", configrecord_key="how", weighted_by_key="n")
        strategy.start(grid, FIRST, 2, 60, ConfigRecord({"step": 1.0}), factor=0.5)
        """,
        client="""
        app = ClientApp()
        @app.train()
        def train(message, context):
            step = message.content["how"]["step"]
            model = ArrayRecord([message.content["model"]["0"].numpy() + step])
            return Message(RecordDict({"m": model, "n": MetricRecord({"n": 1})}), reply_to=message)
        @app.evaluate()
        def evaluate(message, context):
            scores = MetricRecord({"height": message.content["model"]["0"].numpy()[1], "n": 3})
            return Message(RecordDict({"scores": scores}), reply_to=message)
        """,
    )
    runs = unclipped()
    assert heights(runs) == pytest.approx([0.5 + 0.25] * 2, abs=0.02)
    assert runs.metrics[0].keys() == {"height"}


@pytest.mark.parametrize("central", [False, True])
def test_an_app_of_the_older_api(folder, central):
    server = f"""
        def evaluate(server_round, arrays, config):
            return 7.0, {{"height": arrays[0][1]}}
        def make(context):
            strategy = older.FedAvg(
                on_fit_config_fn=lambda server_round: {{"step": 0.5**server_round}},
                evaluate_fn={"evaluate" if central else None},
            )
            return ServerAppComponents(strategy=strategy, config=ServerConfig(num_rounds=2))
        app = ServerApp(server_fn=make)
    """
    folder(server=server, client=OLDER_CLIENT)
    runs, moved = unclipped(), 1 - 0.5 * 0.75
    assert heights(runs) == pytest.approx([moved * HEIGHT, moved / 2], abs=0.015)
    assert runs.metrics[0]["loss"] == pytest.approx(7 if central else 1 - moved)


PLAN = "make_plan(rounds=3, population=12, cohort=12, epsilon=3, delta=1e-4)"
PRIVATE = f"strategy = ours.DPFTRL({PLAN}, clipping_norm=1, state_dir='state')\n"
WRAPPER = """
class Wrapper(flower.FedAvg):
    def configure_train(self, *arguments):
        return strategy.configure_train(*arguments)
wrapper = Wrapper()
"""
LEGACY = f"""
strategy = ours.LegacyDPFTRL(
    {PLAN}, clipping_norm=1, state_dir="state", on_fit_config_fn=lambda _: dict(HALF),
    initial_parameters=ndarrays_to_parameters([np.zeros(2)]),
)
app = ServerApp(server_fn=lambda context: ServerAppComponents(strategy=strategy))
"""


@pytest.mark.parametrize(
    "code",
    [
        {"main": PRIVATE + "strategy.start(grid, FIRST, train_config=HALF)"},
        {"main": PRIVATE + "strategy.configure_train(1, FIRST, HALF, grid)"},
        {
            "main": PRIVATE
            + "assert strategy.rehearse(grid, FIRST).ok\nstrategy.start(grid, FIRST, 3, 9, HALF)"
        },
        {
            "main": PRIVATE
            + WRAPPER
            + "wrapper.inner = strategy\nwrapper.start(grid, FIRST, 3, 9, HALF)"
        },
        {"server": LEGACY, "client": OLDER_CLIENT},
    ],
    ids=["start", "loop", "rehearsal", "wrapped", "older"],
)
def test_an_app_that_is_private_already_gives_its_plan_and_spends_nothing(folder, code):
    app = folder(**code)
    runs = run_study(app=".", strategy=ROWS)
    assert not (app / "state").exists()
    assert heights(runs)[0] == pytest.approx((1 - 0.5**3) * 42 / 78)
    assert (runs.target_epsilon[1], runs.delta[1], runs.usable_replies[1]) == (3, 1e-4, 36)


def test_a_private_run_that_a_study_cannot_replace_is_refused_unspent(folder):
    app = folder(PRIVATE + WRAPPER + "wrapper.start(grid, FIRST, 3, 9, HALF)")
    with pytest.raises(ValueError, match="must not spend that run's budget"):
        run_study(app=".")
    assert not (app / "state").exists()


QUESTIONS = {
    "main": """
    plan = make_plan(rounds=6, population=1500, cohort=400, epsilon=8, delta=1e-4, unit="record",
                     statistics=0.2, holdout=0.2)
    strategy = ours.SiloDPFTRL(plan, min_available_nodes=3, state_dir="state")
    facts = strategy.describe(grid, {"age": (18, 100)})
    result = strategy.start(grid, ArrayRecord([np.zeros(facts.feature_count)]))
    print(strategy.score(grid, result.arrays, task="binary"))
    """,
    "client": """
    app = ClientApp()
    @app.query()
    @app.train()
    @app.evaluate()
    def handle(message, context):
        ids = 500 * context.node_config["partition-id"] + np.arange(500)
        table, old = {"age": 20.0 + ids % 60}, ids % 60 >= 30
        own = {"ids": ids, "folder": context.node_config["dpftrl-folder"]}
        own["seed"] = context.node_config["study-seed"]
        if message.metadata.message_type == "query":
            return silos.answer(message, table=table, **own)
        x = silos.statistics(message).encode(table)
        risk = lambda arrays, rows: 1 / (1 + np.exp(-x[rows] @ arrays["0"]))
        gradients = lambda arrays, rows: {"0": x[rows] * (risk(arrays, rows) - old[rows])[:, None]}
        predictions = lambda arrays, rows: (risk(arrays, rows), old[rows])
        return silos.answer(message, gradients=gradients, predictions=predictions, **own)
    """,
}


def test_an_app_that_describes_and_scores_is_studied_and_spends_nothing(folder):
    app = folder(**QUESTIONS)
    with pytest.raises(ValueError, match="--score binary"):
        run_study(app=".")
    runs = run_study(app=".", score="binary", strategy=["non-private", "consortium", "auto"])
    assert not (app / "state").exists()
    assert all(metrics["accuracy"] > 0.9 for metrics in runs.metrics)
    assert runs.attrs["baseline"]["metrics"]["accuracy"] < 0.6
    assert {"statistics": 0.2, "holdout": 0.2}.items() <= runs.plan[1].items()
    assert "--score binary" in runs.attrs["command"]


def test_flowers_own_dp_is_taken_off_the_first_row(folder):
    folder("""
        noisy = flower.DifferentialPrivacyServerSideFixedClipping(flower.FedAvg(), 9.0, 0.1, 10)
        noisy.start(grid, FIRST, 1, train_config=HALF)
    """)
    assert heights(run_study(app=".", strategy="non-private")) == pytest.approx([HEIGHT / 2])


def test_an_app_with_a_loop_of_its_own_is_averaged_with_what_it_sends(folder):
    folder("""
        nodes, content = grid.get_node_ids(), RecordDict({"arrays": FIRST, "config": HALF})
        (reply,) = grid.send_and_receive([Message(content, nodes[0], "evaluate")])
        assert reply.content["metrics"]["eval_loss"] == 1
        grid.send_and_receive([Message(content, node, "train") for node in nodes])
    """)
    runs = run_study(app=".", strategy="non-private")
    assert heights(runs) == pytest.approx([(1 - 0.5**4) * HEIGHT])
    assert any("non-private is plain FedAvg" in note for note in runs.attrs["notes"])


def test_an_app_of_silos_brings_its_unit_and_sizes(folder):
    folder(
        """
        plan = make_plan(rounds=5, population=300, cohort=100, epsilon=8, delta=1e-4, unit="record")
        strategy = ours.SiloDPFTRL(plan, clipping_norm=1, min_available_nodes=3)
        strategy.start(grid, FIRST, evaluate_fn=lambda t, a: {"loss": 1 - a["0"].numpy()[0]})
        """,
        client="""
        app = ClientApp()
        @app.train()
        def train(message, context):
            ids = 100 * context.node_config["partition-id"] + np.arange(100)
            gradients = lambda arrays, rows: {"0": np.tile(arrays["0"] - 1, (len(rows), 1))}
            return silos.answer(message, ids=ids, gradients=gradients)
        """,
    )
    runs = run_study(app=".", clipping_norm=1)
    assert list(runs.strategy) == ["non-private", "silo-dp-sgd", "consortium", "auto"]
    assert (runs.plan[2]["population"], runs.plan[2]["cohort"]) == (300, 100)
    assert (list(runs.usable_replies), runs.useless.any()) == ([15] * 4, False)
    assert list(run_study(app=".", silos=2, strategy="auto").usable_replies) == [10]


def test_nodes_that_cannot_score_are_left_out_of_every_row_and_named(folder):
    client = folder() / "means/client_app.py"
    refusal = "def evaluate(message, context):\n    assert points(context)[0][1], 'no test data'"
    client.write_text(client.read_text().replace("def evaluate(message, context):", refusal))
    runs = run_study(app=".", strategy="non-private")
    assert runs.attrs["baseline"]["metrics"]["eval_loss"] == 2
    said = "The other 5 gave no scores. The first: AssertionError: no test data"
    assert any(note.endswith(said) for note in runs.attrs["notes"])


def test_saved_runs_are_used_until_the_code_or_the_run_config_changes(folder, tmp_path):
    (tmp_path / "study.toml").write_text('app = "my app"\nstrategy = "non-private"\n')
    project, client = folder() / "pyproject.toml", folder() / "means/client_app.py"

    def height():
        checked, app = opening.open_study(settings.read_settings(tmp_path / "study.toml"), [])
        (run,) = study.run(checked, tmp_path / "out", app=app)["runs"]
        return run["metrics"]["height"], len(list((tmp_path / "out/runs").iterdir()))

    assert height() == height() == (pytest.approx((1 - 0.5**4) * HEIGHT), 1)
    project.write_text(project.read_text().replace("step = 0.5", "step = 1.0"))
    assert height() == (pytest.approx(HEIGHT), 2)
    client.write_text(client.read_text().replace("node % 2", "3"))
    assert height() == (pytest.approx(3), 3)


def test_an_earlier_kind_of_project_says_how_many_nodes_it_has(folder):
    with (folder() / "pyproject.toml").open("a") as file:
        file.write('[tool.flwr.federations]\ndefault = "here"\nhere.options.num-supernodes = 6\n')
    assert run_study(app=".", strategy="non-private").usable_replies[0] == 4 * 6


@pytest.mark.parametrize(
    ("code", "options", "status", "cause"),
    [
        ({}, ["--app", "means"], 2, "There is no "),
        ({}, ["--run-config", "stp=1"], 2, "no key 'stp'. Its keys: num-server-rounds"),
        ({}, ["--run-config", "step"], 2, "run_config must read like"),
        ({}, ["--unit", "record"], 2, "unit record needs population"),
        ({"server": "app = ClientApp()"}, [], 2, "must be a ServerApp, and is a ClientApp"),
        ({"server": "import absent"}, [], 2, "No module named 'absent'"),
        ({"main": "context.run_config['lr']"}, [], 2, "The ServerApp raised KeyError: 'lr'"),
        ({"main": "pass"}, [], 2, "started no strategy"),
        ({"main": "raise SystemExit(0)"}, [], 1, "The ServerApp raised SystemExit: 0"),
        ({"main": "flower.FedAvg(0.0).start(grid, FIRST)"}, [], 2, "no node a training message"),
        ({"main": "flower.FedAvg(min_train_nodes=11).start(grid, FIRST)"}, [], 2, "than the 10"),
        ({"client": "app = ClientApp()"}, [], 1, "no evaluate_fn that gives a score, and every"),
    ],
)
def test_a_folder_that_cannot_be_studied_gets_one_line(
    folder, cli, monkeypatch, code, options, status, cause
):
    folder(**code)
    monkeypatch.setattr("flwr.serverapp.strategy.strategy_utils.sleep", lambda _: None)
    monkeypatch.setattr(stand_in, "_MOST_SECONDS", 0)
    finished = cli("compare", "--app", ".", *options)
    (line,) = finished.stderr.splitlines()
    assert (finished.status, finished.stdout) == (status, "")
    assert cause in line
