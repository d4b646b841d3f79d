import os
import socket
import time
from datetime import datetime

from tests.strategies.federation import Nodes, configure, noiseless, plan_of, strategy_of, train


def test_status_follows_a_run_while_it_holds_the_folder(cli, tmp_path):
    plan, seen, began = plan_of(), [], time.time()
    strategy = strategy_of(plan, state_dir=tmp_path)
    train(strategy, Nodes(4), evaluate_fn=lambda *_: seen.append(cli("status", tmp_path, "--json")))
    times = [datetime.fromisoformat(finished.json["last_commit"]) for finished in seen]
    assert began - 1 <= times[0].timestamp() <= times[-1].timestamp() <= time.time()
    us = {"pid": os.getpid(), "host": socket.gethostname()}
    assert [finished.json for finished in seen] == [
        {
            "rounds_done": t,
            "rounds": 6,
            "finished": t == 6,
            "epsilon_spent": plan.epsilon_after(t),
            "delta": 1e-5,
            "statement": strategy.statement(),
            "last_commit": times[t].isoformat(),
            "held": t < 6,
            "holder": us if t < 6 else None,
            "waiting": None,
        }
        for t in range(7)
    ]


def test_status_prints_the_statement_for_people(cli, tmp_path):
    train(strategy_of(noiseless(3), state_dir=tmp_path, seed=1), Nodes(2), num_rounds=2)
    printed = " ".join(cli("status", tmp_path).stdout.split())
    assert "Rounds done: 2 of 3 Spent so far: ε = ∞" in printed
    assert "knows the seed" in printed
    assert cli("status", tmp_path, "--json").json["epsilon_spent"] is None


def test_a_folder_without_a_run_is_bad_input(cli, tmp_path):
    finished = cli("status", tmp_path / "nowhere")
    assert (finished.status, finished.stdout) == (2, "")
    assert "nowhere holds no run" in finished.stderr
    assert not (tmp_path / "nowhere").exists()


def test_status_tells_people_who_holds_the_folder_and_what_it_waits_for(cli, tmp_path):
    strategy = strategy_of(state_dir=tmp_path)
    configure(strategy, Nodes(4))
    strategy._run.store.waiting("3 more nodes")
    printed = cli("status", tmp_path).stdout
    assert f"Held by: process {os.getpid()} on {socket.gethostname()}\nWaiting: 3 more" in printed
    assert "Last commit: " in printed
    train(strategy, Nodes(4), num_rounds=1)
    assert (
        "Held by: no process. Start the run again to go on.\n\n" in cli("status", tmp_path).stdout
    )


def test_status_warns_of_noise_that_a_kill_left_in_a_finished_folder(cli, tmp_path, caplog):
    folder, plan = tmp_path / "state", plan_of()
    train(strategy_of(plan, state_dir=folder), Nodes(4), num_rounds=plan.rounds - 1)
    older = {file: file.read_bytes() for file in folder.glob("*.arrays")}
    train(strategy_of(plan, state_dir=folder), Nodes(4))
    cli("status", folder)
    assert "secret noise" not in caplog.text

    for file, data in older.items():
        file.write_bytes(data)
    cli("status", folder)
    assert "secret noise" in caplog.text
    train(strategy_of(plan, state_dir=folder), Nodes(4))
    caplog.clear()
    cli("status", folder)
    assert "secret noise" not in caplog.text
