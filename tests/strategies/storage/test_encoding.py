"""A commit writes what its round changed, and a look at the progress reads no arrays."""

import numpy as np
import pytest

from fl_dpftrl.aggregation.noise import changed_buffers
from fl_dpftrl.mechanisms import MECHANISMS
from fl_dpftrl.strategies.storage.public import read_status
from tests.strategies.federation import (
    Nodes,
    configure,
    learn,
    plan_of,
    record,
    strategy_of,
    train,
    values,
    zeros,
)
from tests.strategies.storage.folders import bytes_moved, sample, sample_strategy

SIZE = 50_000
COPY = 4 * SIZE


@pytest.mark.parametrize("mechanism", ["banded", "tree", "tree-plain"])
def test_an_average_round_writes_at_most_four_copies_of_the_model(mechanism, tmp_path):
    plan = plan_of(16, 8, mechanism)
    assert plan.factorization.stored >= 4
    model = record(w=np.zeros(SIZE - 100, np.float32), running_var=np.ones(100, np.float32))
    strategy = strategy_of(plan, server_momentum=0.9, state_dir=tmp_path)
    before = bytes_moved("wchar")
    train(strategy, Nodes(16), model)
    assert 2 < (bytes_moved("wchar") - before) / 16 / COPY < 3.3


def test_frozen_arrays_are_written_when_they_change_and_only_then(tmp_path):
    model = record(w=np.zeros(4), base=np.ones(SIZE, np.float32))
    options = {"frozen_keys": ["base"], "state_dir": tmp_path}
    train(strategy_of(**options), Nodes(4), model, num_rounds=1)
    strategy, before = strategy_of(**options), bytes_moved("wchar")
    train(strategy, Nodes(4), model, num_rounds=3)
    assert bytes_moved("wchar") - before < COPY
    changed = record(**values(strategy.arrays) | {"base": np.full(SIZE, 2, np.float32)})
    configure(strategy, Nodes(4), changed)
    strategy.aggregate_train(4, [])
    assert (values(strategy_of(**options).arrays)["base"] == 2).all()


@pytest.mark.parametrize("mechanism", MECHANISMS)
def test_every_buffer_that_a_real_round_changes_is_foreseen(mechanism):
    factorization = plan_of(20, 5, mechanism, participation="cyclic").factorization
    random, buffers = np.random.default_rng(1), np.zeros((factorization.stored, 8), np.float32)
    for t in range(20):
        before = buffers.copy()
        factorization.step(t, lambda *_: random.standard_normal(8, np.float32), buffers)
        assert (buffers != before).any(axis=1).tolist() == changed_buffers(factorization, t)


@pytest.mark.parametrize("mechanism", ["banded", "tree"])
def test_buffers_of_earlier_rounds_come_back_and_replaced_ones_go(mechanism, tmp_path):
    plan = plan_of(12, 4, mechanism)
    expected = train(strategy_of(plan, seed=1), Nodes(8, learn))
    for t in (1, 2, 7, 8, 11):
        train(strategy_of(plan, seed=1, state_dir=tmp_path), Nodes(8, learn), num_rounds=t)
        assert 0 < len(list(tmp_path.glob("noise*"))) <= plan.factorization.stored
    result = train(strategy_of(plan, seed=1, state_dir=tmp_path), Nodes(8, learn))
    assert dict(result.arrays) == dict(expected.arrays)


def test_progress_is_read_without_the_arrays(tmp_path):
    train(strategy_of(state_dir=tmp_path), Nodes(4), zeros(SIZE, np.float32), num_rounds=3)
    reader, before = strategy_of(state_dir=tmp_path), bytes_moved("rchar")
    assert (reader.next_round, reader.privacy_spent().num_releases) == (4, 3)
    assert read_status(tmp_path)["rounds_done"] == 3
    assert bytes_moved("rchar") - before < COPY / 2
    assert reader.arrays is not None
    assert bytes_moved("rchar") - before > COPY


def test_progress_of_format_1_is_read_without_the_arrays(tmp_path):
    folder = sample(1, tmp_path / "state")
    data = bytearray((folder / "commit.npz").read_bytes())
    data[data.index(b"noise_updates") + 170] ^= 1
    (folder / "commit.npz").write_bytes(data)
    assert sample_strategy(folder).next_round == 4
    with pytest.raises(ValueError, match="damaged"):
        _ = sample_strategy(folder).arrays
