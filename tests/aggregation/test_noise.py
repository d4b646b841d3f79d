import dataclasses
import math
import random
import sys
import tracemalloc

import numpy as np
import pytest
from scipy import stats

from fl_dpftrl import make_plan
from fl_dpftrl.aggregation import noise, randomness
from fl_dpftrl.aggregation.kernels import parallel
from fl_dpftrl.aggregation.noise import NoiseStream
from fl_dpftrl.aggregation.precision import precision_of
from fl_dpftrl.privacy.sensitivity import Sensitivity


@dataclasses.dataclass(frozen=True)
class Echo:
    """Uses all of the contract: two draws a round, a buffer, and an earlier round's draw."""

    rounds: int = 6
    stored: int = 1
    lookback: int = 2
    delay: int = 2
    fresh_noise: float = 1.0

    def row_errors(self):
        return np.square(self.noising_matrix().cumsum(axis=0)).sum(axis=1)

    def sensitivity(self, rule, released):
        return Sensitivity(1.0)

    def noising_matrix(self):
        matrix = np.zeros((self.rounds, self.rounds, 2))
        for t in range(self.rounds):
            matrix[t, : t + 1, 0] = 0.5 ** np.arange(t, -1, -1)
            if t >= self.delay:
                matrix[t, t - self.delay, 1] = -1
            matrix[t, t, 1] = 1
        return matrix.reshape(self.rounds, -1)

    def step(self, t, draw, buffers):
        buffers[0] = 0.5 * buffers[0] + draw(t, 0)
        return buffers[0] + draw(t, 1) - (draw(t - self.delay, 1) if t >= self.delay else 0)


def learned(name):
    plan = make_plan(rounds=6, min_separation=3, epsilon=1, delta=1e-5, mechanism=name)
    return plan.factorization


@pytest.fixture(params=["echo", "independent", "tree", "blt", "banded"], scope="module")
def mechanism(request):
    return Echo() if request.param == "echo" else learned(request.param)


def rows(stream, count, scale=1.0):
    zeros = np.zeros(stream.state.buffers.shape[1])
    return np.array([stream.added_to(zeros, scale) for _ in range(count)])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_noise_has_the_covariance_of_the_noising_matrix(mechanism, dtype):
    size = 150_001
    sample = rows(NoiseStream(mechanism, size, dtype, seed=1), 6, scale=3.0) / 3
    expected = mechanism.noising_matrix() @ mechanism.noising_matrix().T
    tolerance = 5 * expected.max() * math.sqrt(2 / size)
    assert sample @ sample.T / size == pytest.approx(expected, abs=tolerance)


def test_no_round_or_array_is_correlated_with_another_at_any_shift():
    size = 2**18
    sample = rows(NoiseStream(learned("independent"), size, seed=2), 3)
    spectra = np.fft.rfft(sample)
    for i, j in zip(*np.triu_indices(3), strict=True):
        correlations = np.fft.irfft(spectra[i] * spectra[j].conj()) / size
        # Shifting by nothing or by half the length pairs a round's values with themselves or twice.
        distinct = correlations if i != j else correlations[1 : size // 2]
        assert np.abs(distinct).max() < 6 / math.sqrt(size)


@pytest.mark.parametrize("seed", [None, 3])
def test_no_keystream_block_repeats_across_rounds_draws_or_tiles(monkeypatch, seed):
    blocks = []
    keystream = randomness.keystream

    def recording(*arguments):
        words = keystream(*arguments)
        if len(words) % 2 == 0:  # The others refine a value in the tail.
            blocks.extend(map(tuple, words.reshape(-1, 2).tolist()))
        return words

    monkeypatch.setattr(randomness, "keystream", recording)
    monkeypatch.setattr(noise, "_TILE", 64)
    rows(NoiseStream(Echo(delay=6), 1000, np.float64, seed=seed), 6)
    assert len(set(blocks)) == len(blocks) == 6 * 2 * 500


def test_global_seeds_do_not_repeat_the_noise():
    def first_round():
        random.seed(0)
        np.random.seed(0)  # noqa: NPY002
        return rows(NoiseStream(Echo(), 8), 1)

    assert (first_round() != first_round()).mean() > 0.5


def test_a_seed_fixes_the_noise():
    one, again, other = (rows(NoiseStream(Echo(), 8, seed=seed), 6) for seed in (0, 0, 1))
    assert np.array_equal(one, again)
    assert (one != other).mean() > 0.9


def test_noise_does_not_depend_on_the_tiling(monkeypatch, mechanism):
    whole = rows(NoiseStream(mechanism, 1001, seed=4), 6)
    monkeypatch.setattr(noise, "_TILE", 77)
    assert rows(NoiseStream(mechanism, 1001, seed=4), 6) == pytest.approx(whole, abs=1e-5)


def test_noise_does_not_depend_on_the_number_of_threads(monkeypatch, mechanism):
    monkeypatch.setattr(noise, "_TILE", 512)
    results = set()
    for cores in (1, 2, 3):
        monkeypatch.setattr(parallel, "usable_cores", lambda cores=cores: cores)
        results.add(rows(NoiseStream(mechanism, 10_001, seed=5), 6).tobytes())
    assert len(results) == 1


def restored(stream, mechanism, seed):
    state = dataclasses.replace(stream.state, buffers=stream.state.buffers.copy())
    return NoiseStream(mechanism, state.buffers.shape[1], seed=seed, state=state)


@pytest.mark.parametrize("done", [0, 1, 4])
def test_a_seeded_stream_resumes_bit_for_bit(mechanism, done):
    stream = NoiseStream(mechanism, 50, seed=6)
    rows(stream, done)
    resumed = restored(stream, mechanism, seed=6)
    assert np.array_equal(rows(resumed, 6 - done), rows(stream, 6 - done))


def test_a_restored_stream_keeps_its_past_and_draws_a_new_future():
    size = 100_000
    stream = NoiseStream(Echo(), size)
    rows(stream, 2)
    one, other = (rows(restored(stream, Echo(), seed=None), 1)[0] for _ in range(2))
    # Round 2 shares two halved draws and an echo with its twin, and has two fresh draws.
    assert one @ other / size == pytest.approx(1 / 4 + 1 / 16 + 1, abs=0.1)
    assert np.var(one - other) == pytest.approx(4, abs=0.2)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("scale", [1e-30, 0.3, 7.0, 1e20])
def test_the_values_that_can_be_released_do_not_depend_on_the_total(mechanism, dtype, scale):
    """Both worlds fill the same multiples of a power of two, near 1/256 of the fresh noise."""
    fresh = scale * mechanism.fresh_noise
    grid = 2.0 ** round(math.log2(fresh / 256))
    total = np.random.default_rng(0).uniform(0, scale / 100, 30_000).astype(dtype)
    for sums in (total, 0 * total):
        stream = NoiseStream(mechanism, len(total), dtype, seed=7)
        for _ in range(3):
            steps = stream.added_to(sums, scale) / grid
            assert np.array_equal(steps, np.rint(steps))
            assert set(range(-100, 100)) <= set(steps)


def test_rounding_to_the_grid_has_no_bias():
    total = np.full(400_000, 1e6 + 2.0**-10)  # A quarter of a step.
    noisy, alone = (
        NoiseStream(Echo(), len(total), seed=7).added_to(x, 1) for x in (total, 0 * total)
    )
    assert np.mean(noisy - alone) - 1e6 == pytest.approx(2.0**-10, rel=0.02)


@pytest.mark.parametrize("compiled", [False, True])
def test_the_error_of_a_float32_buffer_is_independent_of_its_value(monkeypatch, compiled):
    """Plain rounding would make the error a function of the value, and so of the data."""
    monkeypatch.setattr(noise, "_COMPILE_FROM", 0 if compiled else math.inf)
    seen = []

    class Keeps(Echo):
        def step(self, t, draw, buffers):
            seen.append(buffers[0].copy())
            buffers[0] = value
            return draw(t, 0)

    step = precision_of(Keeps()).stored_step
    for value in (1.0, 1 + step / 4, 1 + step / 2):
        rows(NoiseStream(Keeps(), 20_000, seed=1), 2)
        assert stats.kstest((seen[-1] - value) / step, "uniform", (-0.5, 1)).pvalue > 1e-3


def test_the_compiled_loops_give_the_same_noise(monkeypatch, mechanism):
    plain = rows(NoiseStream(mechanism, 1000, seed=9), 6)
    monkeypatch.setattr(noise, "_COMPILE_FROM", 0)
    assert np.array_equal(rows(NoiseStream(mechanism, 1000, seed=9), 6), plain)
    monkeypatch.setitem(sys.modules, "numba", None)
    assert np.array_equal(rows(NoiseStream(mechanism, 1000, seed=9), 6), plain)


def test_a_scale_too_small_for_float32_does_not_erase_the_noise():
    assert rows(NoiseStream(Echo(), 100, seed=8), 1, scale=1e-60).std() > 1e-60


def test_only_the_keys_that_are_still_needed_are_kept():
    for lookback, kept in [(0, 0), (2, 2), (9, 5)]:
        stream = NoiseStream(Echo(lookback=lookback, delay=6), 4)
        rows(stream, 5)
        assert (stream.state.round, len(stream.state.keys)) == (5, kept)


def test_a_repr_shows_no_secret():
    stream = NoiseStream(Echo(), 3, seed=123456789)
    rows(stream, 2)
    assert repr(stream.state) == "NoiseState(round=2)"
    assert repr(stream) == object.__repr__(stream)


def test_the_stream_ends_with_the_last_round():
    stream = NoiseStream(Echo(), 3)
    rows(stream, 6)
    with pytest.raises(ValueError, match="all 6 rounds"):
        rows(stream, 1)


def test_a_draw_beyond_the_lookback_stops_the_stream_for_good():
    stream = NoiseStream(Echo(lookback=1), 3)
    rows(stream, 2)
    with pytest.raises(LookupError, match="round 0"):
        stream.added_to(np.zeros(3), 1.0)
    with pytest.raises(RuntimeError, match="interrupted"):
        stream.added_to(np.zeros(3), 1.0)


def test_a_total_of_another_size_is_refused_and_costs_no_round():
    stream = NoiseStream(Echo(), 3)
    with pytest.raises(ValueError, match="shape"):
        stream.added_to(np.zeros(4), 1.0)
    assert stream.state.round == 0


@pytest.mark.parametrize(
    "change",
    [{"round": 7}, {"keys": ()}, {"buffers": np.zeros((1, 3))}, {"buffers": np.zeros((2, 3), "f")}],
)
def test_a_state_that_does_not_fit_is_refused(change):
    stream = NoiseStream(Echo(), 3)
    rows(stream, 2)
    with pytest.raises(ValueError, match="another mechanism or another model"):
        NoiseStream(Echo(), 3, state=dataclasses.replace(stream.state, **change))


def test_a_round_makes_no_model_sized_array(monkeypatch):
    monkeypatch.setattr(parallel, "usable_cores", lambda: 1)
    total = np.zeros(4_000_000, np.float32)
    stream = NoiseStream(Echo(), len(total))
    tracemalloc.start()
    stream.add_by_tile(total, 1.0, total.__setitem__)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < total.nbytes / 4
