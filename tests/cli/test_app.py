"""The commands on an output that cannot encode ε, as when it is redirected on Windows."""

import io
import sys

import pytest
import typer

from fl_dpftrl.cli.app import app, main
from tests.strategies.federation import Nodes, noiseless, strategy_of, train

COMMANDS = list(typer.main.get_command(app).commands)


@pytest.fixture
def narrow(monkeypatch):
    """Runs a command, and returns its exit status and all that it printed."""

    def run(*arguments):
        stream = io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True)
        with monkeypatch.context() as patch:
            patch.setattr(sys, "stdout", stream)
            patch.setattr(sys, "stderr", stream)
            with pytest.raises(SystemExit) as stop:
                main([str(argument) for argument in arguments])
        return stop.value.code, stream.buffer.getvalue().decode("cp1252")

    return run


@pytest.mark.parametrize("command", ["", *COMMANDS])
def test_every_help_prints(narrow, command):
    status, printed = narrow(*command.split(), "--help")
    assert status == 0
    assert f"Usage: fl-dpftrl {command}" in printed
    assert "\\u" not in printed


def test_a_plan_is_spelled_out(narrow):
    status, printed = narrow("plan", "--rounds", 4, "--population", 20, "--cohort", 10)
    assert status == 0
    assert "epsilon = 2 at delta = 1e-05" in printed


def test_the_status_is_spelled_out(narrow, tmp_path):
    train(strategy_of(noiseless(1), state_dir=tmp_path), Nodes(2))
    status, printed = narrow("status", tmp_path)
    assert status == 0
    assert "epsilon = infinity" in printed


def test_a_users_own_text_is_escaped(narrow, tmp_path):
    status, printed = narrow("status", tmp_path / "病院")
    assert status == 2
    assert r"\u75c5\u9662" in printed
