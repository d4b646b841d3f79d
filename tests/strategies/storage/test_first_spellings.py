"""A silos' run that version 0.1 left after round 2. Its JSON has the rounds in which that version
then took each id."""

import ast
import json

import numpy as np

from fl_dpftrl import make_plan
from fl_dpftrl.silos import answer
from fl_dpftrl.strategies import SiloDPFTRL
from tests.strategies.federation import Nodes, record, round_of, train
from tests.strategies.storage.folders import SAMPLES, sample

ROUNDS = json.loads((SAMPLES / "state-v2-silos.json").read_text())
IDS = [*map(ast.literal_eval, ROUNDS)]


def rounds_of_each_id(folder, *stops):
    """And the statement. The server starts anew after each stop."""
    rounds = [set() for _ in IDS]

    def silo(message):
        def gradients(arrays, rows):
            for row in rows:
                rounds[row].add(round_of(message))
            return {"w": np.ones((len(rows), 1))}

        return answer(message, ids=IDS, gradients=gradients)

    sizes = {"rounds": 8, "population": 64, "cohort": 16, "epsilon": 2, "delta": 1e-5}
    plan = make_plan(unit="record", participation="cyclic", mechanism="independent", **sizes)
    for stop in stops:
        strategy = SiloDPFTRL(plan, clipping_norm=1.0, min_available_nodes=1, state_dir=folder)
        train(strategy, Nodes(1, silo), record(w=np.zeros(1)), num_rounds=stop)
    return dict(zip(ROUNDS, map(sorted, rounds), strict=True)), str(strategy.statement())


def test_a_run_of_version_0_1_keeps_every_id_in_its_group_and_says_what_that_means(tmp_path):
    rounds, statement = rounds_of_each_id(sample("2-silos", tmp_path / "state"), 3, 8)
    assert rounds == ROUNDS
    assert rounds["'p1'"] != rounds["'p1 '"]
    assert statement.count("ε holds for each spelling") == 1


def test_a_new_run_has_one_group_for_all_the_spellings_of_an_id(tmp_path):
    rounds, statement = rounds_of_each_id(tmp_path / "state", 3, 8)
    for n in range(1, 7):
        assert rounds[f"'p{n}'"] == rounds[f"'p{n} '"] == rounds[f"b'p{n}  '"] != []
        assert rounds[f"{n}"] == rounds[f"'{n}.0'"] == rounds[f"'00{n}'"] != []
    assert "each spelling" not in statement
