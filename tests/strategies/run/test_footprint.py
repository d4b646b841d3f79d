"""The memory and disk that are foretold are those that a run then takes."""

import errno
import shutil
import tracemalloc

import numpy as np
import pytest

from fl_dpftrl.strategies.run.footprint import footprint
from tests.strategies.federation import Nodes, plan_of, strategy_of, train, zeros
from tests.strategies.storage.folders import every_step_copied


def foretell(strategy, model):
    state = strategy._run.order.attach(model)
    return footprint(state, strategy._run.collector)


@pytest.mark.parametrize("mechanism", ["banded", "blt"])
def test_the_disk_is_foretold(mechanism, tmp_path):
    strategy = strategy_of(plan_of(6, 4, mechanism), server_momentum=0.9, state_dir=tmp_path / "s")
    model = zeros(25_000, np.float32)
    foretold = foretell(strategy, model).disk
    with every_step_copied(tmp_path / "s") as copies:
        train(strategy, Nodes(8), model)
    peak = max(sum(file.stat().st_size for file in copy.iterdir()) for copy in copies)
    assert peak == pytest.approx(foretold, rel=0.03)


def test_the_memory_is_foretold_and_logged_before_the_first_round(caplog):
    strategy = strategy_of(plan_of(9, 8, "banded"), server_momentum=0.9)
    model = zeros(1_000_000, np.float32)
    tracemalloc.start()
    train(strategy, Nodes(16), model)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    # The model, its weights, the momentum, seven bands and a round's four copies.
    assert foretell(strategy, model).memory == pytest.approx(14 * 4e6, rel=1e-3)
    assert peak == pytest.approx(14 * 4e6, rel=0.2)
    assert caplog.text.count("about 56.0 MB of memory") == 1
    assert caplog.text.index("of memory") < caplog.text.index("Round 1/9")


def test_a_round_that_would_not_fit_on_the_disk_is_not_sent(tmp_path, monkeypatch, caplog):
    usage, model, grid = shutil.disk_usage(tmp_path), zeros(50_000), Nodes(16)
    strategy = strategy_of(plan_of(9, 8, "banded"), state_dir=tmp_path)

    def fill(t, _):
        free = 2_500_000 if t < 2 else 1_500_000
        monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=free))

    with pytest.raises(OSError, match=r"Round 3 was not sent.* 1\.5 MB free") as refusal:
        train(strategy, grid, model, evaluate_fn=fill)
    assert refusal.value.errno == errno.ENOSPC
    assert ({t for t, _ in grid.sent}, strategy.next_round) == ({1, 2}, 3)
    assert caplog.text.index("its disk has 2.5 MB free") < caplog.text.index("Round 1/9")
