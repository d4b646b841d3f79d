"""describe and score, with a trusted server and in a consortium."""

import json

import numpy as np
import pytest
from flwr.app import Error, Message

from fl_dpftrl import make_plan
from fl_dpftrl.silos import answer, statistics
from fl_dpftrl.strategies import DPFTRL, SiloDPFTRL, TooFewNodesError
from tests.consortium.members import Members, plan_of
from tests.strategies.federation import Nodes, reply, train, zeros

PEOPLE = 1000
COLUMNS = {"age": (0, 120), "sex": ["F", "M"]}
WIDTH = 4


def table_of(node):
    random = np.random.default_rng(node)
    age = random.normal(50, 10, PEOPLE)
    ill = random.random(PEOPLE) < 1 / (1 + np.exp((50 - age) / 5))
    return {"age": age, "sex": random.choice(["F", "M"], PEOPLE, p=[0.7, 0.3]), "ill": ill}


class Hospitals(Members):
    def __init__(self, path, trusted):
        super().__init__(path, people=PEOPLE, limit=20.0)
        self.trusted, self.state_dir = trusted, path / "state"
        self.used = {"train": set(), "evaluate": set()}

    def reply(self, message):
        node, kind = message.metadata.dst_node_id, message.metadata.message_type
        table, ids = table_of(node), [f"{node}-{n}" for n in range(PEOPLE)]
        x = None if kind == "query" else statistics(message).encode(table)

        def predictions(arrays, rows):
            self.used[kind].update(ids[row] for row in rows)
            return 1 / (1 + np.exp(-(x[rows] * arrays["w"]).sum(1))), table["ill"][rows]

        def gradients(arrays, rows):
            return {"w": x[rows] * np.subtract(*predictions(arrays, rows))[:, None]}

        handlers = {"query": {"table": table}, "train": {"gradients": gradients}}
        given = handlers.get(kind, {"predictions": predictions})
        try:
            return answer(
                message, ids=ids, folder=None if self.trusted else self.folders[node], **given
            )
        except ValueError as error:
            return Message(Error(2, str(error)), reply_to=message)

    def strategy(self, **options):
        plan = plan_of(people=PEOPLE, cohort=600, epsilon=4.0, statistics=0.2, holdout=0.3)
        options = {"clipping_norm": 1.0, "server_learning_rate": 3.0} | options
        if self.trusted:
            return SiloDPFTRL(plan, min_available_nodes=3, cohort_timeout=0, **options)
        return super().strategy(plan, **options)


@pytest.fixture(params=[True, False], ids=["trusted", "consortium"])
def hospitals(request, tmp_path):
    return Hospitals(tmp_path, request.param)


def project(hospitals, strategy):
    facts = strategy.describe(hospitals, COLUMNS, timeout=0)
    model = train(strategy, hospitals, zeros(facts.feature_count)).arrays
    return facts, model, strategy.score(hospitals, model, task="binary", timeout=0)


def test_a_project_describes_trains_and_scores_inside_one_epsilon(hospitals):
    strategy = hospitals.strategy()
    facts, _, scores = project(hospitals, strategy)
    assert facts.people.value == pytest.approx(3000, abs=100)
    assert facts["age"]["mean"].value == pytest.approx(50, abs=1.5)
    assert facts["sex"]["F"].value == pytest.approx(0.7, abs=0.05)
    assert scores.people.value == pytest.approx(900, abs=150)
    assert 0.75 < scores["auc"].value < 0.95
    assert not hospitals.used["train"] & hospitals.used["evaluate"]
    assert strategy.privacy_spent().epsilon == pytest.approx(4, abs=0.01)
    if not hospitals.trusted:
        assert [(run["state"], run["epsilon"]) for run in hospitals.reports()[0]["runs"]] == [
            ("closed", strategy.plan.epsilon)
        ]


def test_after_a_restart_the_same_calls_send_nothing(hospitals):
    first = project(hospitals, hospitals.strategy(state_dir=hospitals.state_dir))
    hospitals.sent.clear()
    again = project(hospitals, hospitals.strategy(state_dir=hospitals.state_dir))
    assert not hospitals.sent
    assert (again[0].as_json(), again[2].as_json()) == (first[0].as_json(), first[2].as_json())


def test_a_call_past_the_end_is_refused_before_anything_is_sent(hospitals):
    strategy = hospitals.strategy()
    strategy.describe(hospitals, COLUMNS, share=0.6, timeout=0)
    hospitals.sent.clear()
    with pytest.raises(ValueError, match=r"earlier calls have left 0\.4"):
        strategy.describe(hospitals, COLUMNS, share=0.5)
    assert not hospitals.sent
    assert 0 < strategy.privacy_spent().epsilon < 2
    strategy.describe(hospitals, {"sex": ["F"]}, share=0.4, timeout=0)


def test_a_missing_column_is_named_and_spends_nothing(hospitals):
    strategy = hospitals.strategy()
    with pytest.raises(RuntimeError, match="no column 'height'") as raised:
        strategy.describe(hospitals, {"height": (0, 3)}, timeout=0)
    assert "[not covered by ε]" in str(raised.value) or not hospitals.trusted
    assert strategy.privacy_spent().epsilon == 0
    assert hospitals.spent() == [0, 0, 0]
    strategy.describe(hospitals, COLUMNS, timeout=0)


def test_a_call_that_broke_off_goes_on_from_its_stored_answers(hospitals):
    def answer(message):
        reply = hospitals.reply(message)
        if len(hospitals.sent) > (3 if hospitals.trusted else 6):
            raise KeyboardInterrupt
        return reply

    hospitals.answer = answer
    with pytest.raises(KeyboardInterrupt):
        hospitals.strategy(state_dir=hospitals.state_dir).describe(hospitals, COLUMNS, timeout=0)
    hospitals.answer, hospitals.sent = hospitals.reply, []
    resumed = hospitals.strategy(state_dir=hospitals.state_dir)
    assert resumed.describe(hospitals, COLUMNS, timeout=0)["age"]["mean"].value > 45
    assert len(hospitals.sent) == (6 if hospitals.trusted else 12)  # Two questions of three.


def test_a_call_that_broke_off_can_go_on_after_another(tmp_path):
    def answer(message):
        hospitals.reply(message)
        if len(hospitals.sent) > 3:
            raise KeyboardInterrupt
        return hospitals.reply(message)

    hospitals = Hospitals(tmp_path, trusted=False)
    hospitals.answer, strategy = answer, hospitals.strategy()
    with pytest.raises(KeyboardInterrupt):
        strategy.describe(hospitals, {"sex": ["F"]}, share=0.3, timeout=0)
    hospitals.answer = hospitals.reply
    strategy.describe(hospitals, {"sex": ["M"]}, share=0.3, timeout=0)
    facts = strategy.describe(hospitals, {"sex": ["F"]}, share=0.3, timeout=0)
    assert facts["sex"]["F"].value == pytest.approx(0.7, abs=0.05)


def test_export_writes_what_predicts_and_a_card(tmp_path, cli):
    hospitals = Hospitals(tmp_path, trusted=True)
    strategy = hospitals.strategy(state_dir=hospitals.state_dir)
    facts = strategy.describe(hospitals, COLUMNS, timeout=0)
    assert "no model yet" in cli("export", hospitals.state_dir, "--out", tmp_path / "m.npz").stderr
    model = train(strategy, hospitals, zeros(WIDTH)).arrays
    models = {"trained": model, "<b>flat": zeros(WIDTH)}
    scores = strategy.score(hospitals, models, task="binary", timeout=0)
    assert scores["trained"]["auc"].low > scores["<b>flat"]["auc"].value
    assert cli("export", hospitals.state_dir, "--out", tmp_path / "m.npz").status == 0
    assert json.loads((tmp_path / "m.statistics.json").read_text()) == facts.as_json()
    exported = json.loads((tmp_path / "m.scores.json").read_text())
    assert [own["of_this_model"] for own in exported] == [True, False]
    card = (tmp_path / "m.card.html").read_text(encoding="utf-8")
    assert "&lt;b&gt;flat" in card
    assert "<b>" not in card


def test_a_plan_without_the_budget_names_the_argument():
    strategy = SiloDPFTRL(plan_of(), clipping_norm=1.0, min_available_nodes=3)
    with pytest.raises(ValueError, match=r"statistics=0\.2"):
        strategy.describe(Nodes(3), COLUMNS)
    with pytest.raises(ValueError, match=r"holdout=0\.2"):
        strategy.score(Nodes(3), zeros(), task="binary")


@pytest.mark.parametrize("participation", ["separated", "sampled"])
def test_only_held_out_nodes_are_scored_and_none_of_them_trains(participation):
    asked = {"train": set(), "evaluate": set()}

    def answer(message):
        asked[message.metadata.message_type].add(message.metadata.dst_node_id)
        return reply(message, 0.1, eval_acc=0.8 if message.metadata.dst_node_id != 10 else 1e9)

    sizes = {"rounds": 8, "population": 1000, "cohort": 200, "participation": participation}
    plan = make_plan(**sizes, epsilon=2, delta=1e-5, holdout=0.3, mechanism="independent")
    strategy, grid = DPFTRL(plan, clipping_norm=1.0, cohort_timeout=0), Nodes(1000, answer)
    model = train(strategy, grid).arrays
    scores = strategy.score(grid, model, metrics={"eval_acc": (0, 1)}, timeout=0)
    assert scores["eval_acc"].value == pytest.approx(0.8, abs=0.04)
    assert 230 < len(asked["evaluate"]) < 370
    assert len(asked["train"]) > 500
    assert not asked["train"] & asked["evaluate"]


@pytest.fixture(params=["separated", "sampled"])
def of_nodes(request):
    sizes = {"rounds": 2, "population": 100, "cohort": 30, "participation": request.param}
    plan = make_plan(**sizes, epsilon=2, delta=1e-5, holdout=0.3, mechanism="independent")
    defaults = {"clipping_norm": 1.0, "cohort_timeout": 0, "seed": 0}
    return lambda **options: DPFTRL(plan, **defaults | options)


def score(strategy, grid):
    return strategy.score(grid, zeros(), metrics={"num-examples": (0, 2)}, share=0.5, timeout=0)


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize("steps", [(train, score), (score, train)], ids=["scored", "trained"])
def test_nodes_under_new_ids_are_not_both_trained_and_scored(of_nodes, steps, restart, tmp_path):
    """As in a second simulation, where the hash would hold others out."""
    strategy, grid = of_nodes(state_dir=tmp_path if restart else None), Nodes(100)
    steps[0](strategy, grid)
    strategy, strangers = of_nodes(state_dir=tmp_path) if restart else strategy, Nodes(100)
    strangers.node_ids = list(range(1000, 1100))
    with pytest.raises(RuntimeError, match="new ids"):
        steps[1](strategy, strangers)
    assert not strangers.sent
    steps[1](strategy, grid)


def test_a_score_waits_for_the_nodes_as_a_round_does(of_nodes, tmp_path):
    class Arriving(Nodes):
        def get_node_ids(self):
            self.node_ids = list(range(10, 10 + min(100, 40 + len(self.node_ids))))
            return self.node_ids

    with pytest.raises(TooFewNodesError, match="20 are connected"):
        score(of_nodes(), Nodes(20))
    train(of_nodes(state_dir=tmp_path), Nodes(100))
    score(of_nodes(state_dir=tmp_path, cohort_timeout=60), grid := Arriving(20))
    assert len(grid.node_ids) == 100


def test_statistics_that_another_process_asks_after_the_last_round_count_as_spent(tmp_path):
    def strategy():
        plan = plan_of(epsilon=4.0, statistics=0.5)
        options = {"clipping_norm": 1.0, "safeguards": False, "state_dir": tmp_path}
        return SiloDPFTRL(plan, min_available_nodes=1, **options)

    given = {"ids": ["p"], "table": {"sex": ["F"]}, "gradients": lambda a, rows: {"w": [a["w"]]}}
    first, grid = strategy(), Nodes(1, lambda message: answer(message, **given))
    train(first, grid)
    strategy().describe(grid, {"sex": ["F"]}, timeout=0)
    assert first.privacy_spent().epsilon == first.plan.epsilon
