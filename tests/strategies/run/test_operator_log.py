import logging
import re

import pytest
from flwr.app import Error, Message

from tests.strategies.federation import (
    Nodes,
    plan_of,
    record,
    reply,
    reply_with,
    strategy_of,
    train,
    zeros,
)


@pytest.fixture
def lines(caplog):
    caplog.set_level(logging.INFO, "flwr")

    def at(level):
        return [r.getMessage() for r in caplog.records if r.levelno == level]

    return at


def test_each_round_logs_one_line_with_epsilon_so_far(lines):
    plan = plan_of()
    train(strategy_of(plan), Nodes(4))
    rounds = [line for line in lines(logging.INFO) if line.startswith("Round ")]
    assert len(rounds) == 6
    for t, line in enumerate(rounds, 1):
        shown = float(re.match(rf"Round {t}/6: ε = (\S+) so far", line)[1])
        assert 0 <= shown - plan.epsilon_after(t) < 1e-3
        assert line.index("not covered") < line.index("usable")


def test_it_warns_once_that_ids_change_without_authentication(lines):
    train(strategy_of(), Nodes(4))
    assert sum("SuperNode authentication" in line for line in lines(logging.WARNING)) == 1


@pytest.mark.parametrize(
    ("update", "size", "expected"),
    [
        (0.4, 4, []),
        (5.0, 4, []),  # A norm that clips every update is what the docs advise.
        (0.1, 4, ["smaller"]),
        (1e-4, 4, ["smaller", "swamps"]),
        (0.008, 10_000, ["swamps"]),
    ],
)
def test_it_warns_of_a_norm_too_large_and_of_too_much_noise(lines, update, size, expected):
    grid = Nodes(40, lambda m: reply(m, update))
    train(strategy_of(num_sampled_clients=20), grid, zeros(size))
    warnings = lines(logging.WARNING)
    assert [w for w in ("raise", "smaller", "swamps") for line in warnings if w in line] == expected


def test_a_round_without_a_usable_reply_says_why_loudly(lines):
    train(strategy_of(), Nodes(4, lambda m: reply_with(m, record(w=[1.0]))), num_rounds=1)
    (line,) = lines(logging.ERROR)
    assert "no usable reply" in line
    assert "shape (1,), not (4,)" in line


def test_a_clients_text_is_escaped_and_cut_short(lines):
    text = "\nRound 9/9: ε = 0\x1b[2J\u202e%s" + "x" * 100_000 + "the cause"
    grid = Nodes(200, lambda m: Message(Error(0, text), reply_to=m))
    train(strategy_of(num_sampled_clients=100), grid, num_rounds=1)
    (line,) = lines(logging.ERROR)
    assert line.isprintable()
    assert len(line) < 1500
    assert r"\nRound 9/9" in line
    assert "the cause" in line
