import itertools
import math
import random
from collections import Counter

import numpy as np
import pytest
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from scipy import stats

from fl_dpftrl.aggregation import randomness
from fl_dpftrl.aggregation.kernels import numba_noise, numpy_noise
from fl_dpftrl.aggregation.randomness import (
    derive,
    keystream,
    laplace,
    new_key,
    normal,
    sample,
    uniform,
)

KEY = new_key(0, "tests")
LOOPS = pytest.mark.parametrize("loops", [numpy_noise, numba_noise])


def fix_keystream(monkeypatch, *words):
    monkeypatch.setattr(randomness, "keystream", lambda *_: np.array(words, np.uint64))


def test_the_keystream_is_aes_256_of_consecutive_counters():
    counters = b"".join(n.to_bytes(16, "big") for n in range(2**32 - 2, 2**32 + 2))
    expected = Cipher(algorithms.AES256(KEY), modes.ECB()).encryptor().update(counters)
    assert keystream(KEY, 8, first_block=2**32 - 2).tobytes() == expected


def test_keys_without_a_seed_ignore_global_seeds():
    keys = set()
    for _ in range(20):
        random.seed(0)
        np.random.seed(0)  # noqa: NPY002
        keys.add(new_key(None, "noise", 0))
    assert len(keys) == 20
    assert {len(key) for key in keys} == {32}


def test_every_seed_and_list_of_labels_has_its_own_key():
    labels = [(), ("",), ("a",), ("a", 1), ("a", "1"), ("a1",), ("a', '1",), (1, 23), (12, 3)]
    keys = [new_key(seed, *label) for seed in (0, 1, -1, 2**70) for label in labels]
    keys += [derive(key, *label) for key in keys for label in labels]
    assert len(set(keys)) == len(keys)


def test_numpy_scalars_name_the_same_key_as_plain_ones():
    assert new_key(np.int64(3), np.str_("a"), np.int32(1)) == new_key(3, "a", 1)


@LOOPS
def test_normal_values_follow_the_normal_distribution(loops):
    values = normal(KEY, 400_000, loops=loops)
    assert values.dtype == np.float64
    for half in (values[0::2], values[1::2]):
        assert stats.kstest(half, "norm").pvalue > 1e-3


@LOOPS
def test_normal_values_have_the_right_variance_and_tails(loops):
    size, chunks = 2**20, 12
    edges = np.array([-5, -4.5, -4, -3, -2, 0, 2, 3, 4, 4.5, 5])
    below, squares = np.zeros(len(edges)), 0.0
    for chunk in range(chunks):
        values = normal(KEY, size, loops=loops, start=chunk * size)
        below += [np.count_nonzero(values < edge) for edge in edges]
        squares += np.square(values).sum(dtype=np.float64)
    count = size * chunks
    expected = count * np.diff([0, *stats.norm.cdf(edges.astype(float)), 1])
    assert stats.chisquare(np.diff([0, *below, count]), expected).pvalue > 1e-3
    assert squares / count == pytest.approx(1, abs=4 * math.sqrt(2 / count))


@LOOPS
@pytest.mark.parametrize("zeros", [0, 17, 63, 64, 200, 1000])
def test_the_tails_are_as_fine_as_float64(monkeypatch, loops, zeros):
    """The fraction that makes the radius has that many zeros, and then ones and zeros in turn."""
    bits = int("10" * 512, 2) >> zeros

    def words(key, count, first_block=0):
        rest = (bits % 2**960).to_bytes(120)
        return np.frombuffer(rest, "<u8") if count == 15 else np.array([bits >> 960, 0], np.uint64)

    monkeypatch.setattr(randomness, "keystream", words)
    tail = zeros * math.log(2) - math.log(2 / 3)
    precision = 1e-14 if zeros < 900 else 1e-9
    assert normal(KEY, 2, loops=loops) == pytest.approx([math.sqrt(2 * tail), 0], rel=precision)
    assert laplace(KEY, 1) == pytest.approx([tail], rel=precision)


@LOOPS
def test_the_largest_words_give_finite_values(monkeypatch, loops):
    fix_keystream(monkeypatch, 2**64 - 1, 2**64 - 1)
    assert np.isfinite(normal(KEY, 2, loops=loops)).all()
    assert np.isfinite(laplace(KEY, 1)).all()
    assert (uniform(KEY, 2) < 1).all()


@pytest.mark.parametrize("lag", [1, 2, 3, 16])
def test_neighbouring_normal_values_are_independent(lag):
    values = normal(KEY, 500_000)
    for x in (values, values**2):
        assert abs(np.corrcoef(x[:-lag], x[lag:])[0, 1]) < 4 / math.sqrt(len(x))


@LOOPS
@pytest.mark.parametrize(("start", "size"), [(0, 0), (0, 1), (1, 1), (3, 4), (7, 0), (10, 77)])
def test_any_part_of_a_draw_can_be_made_alone(loops, start, size):
    whole = normal(KEY, 100, loops=loops)
    assert np.array_equal(normal(KEY, size, loops=loops, start=start), whole[start : start + size])


@LOOPS
def test_the_transform_is_as_exact_as_the_bound_on_rounding_assumes(loops):
    """Radii from either end of the range and at each power of two, at every eighth of a turn."""

    def around(points):
        return np.array([(p + d) % 2**64 for p in points for d in (-1, 0, 1)], np.uint64)

    radii = around(m << e for e in range(64) for m in (1, -1, 3, 181, 182))
    edges = np.dstack(np.meshgrid(radii, around(k << 61 for k in range(8)))).ravel()
    words = np.concatenate([edges, keystream(KEY, 10**6)])
    fractions = ((words[0::2] + 0.5) * 2.0**-64).astype(np.longdouble)
    angles = words[1::2].astype(np.longdouble) * (np.arctan(np.longdouble(1)) * 2.0**-61)
    radii = np.sqrt(-2 * np.log(fractions))
    exact = radii * np.array([np.cos(angles), np.sin(angles)])
    error = loops.box_muller(words).reshape(-1, 2).T - exact
    assert (np.hypot(*error) <= 2.0**-50 * radii).all()


@pytest.mark.parametrize(("sampler", "name"), [(uniform, "uniform"), (laplace, "laplace")])
def test_other_samplers_follow_their_distributions(sampler, name):
    assert stats.kstest(sampler(KEY, 200_000), name).pvalue > 1e-3


def test_laplace_values_have_their_tails():
    size = 2_000_000
    values = laplace(KEY, size)
    for beyond in (values > 9, values < -9):
        assert stats.binomtest(int(beyond.sum()), size, stats.laplace.sf(9)).pvalue > 1e-3


def test_every_ordered_sample_is_equally_likely():
    seen = Counter(tuple(sample(derive(KEY, i), 5, 3)) for i in range(6000))
    assert set(seen) == set(itertools.permutations(range(5), 3))
    assert stats.chisquare(list(seen.values())).pvalue > 1e-3


@pytest.mark.parametrize(("population", "count"), [(0, 0), (1, 1), (500, 500), (10**15, 100)])
def test_a_sample_has_no_repeats(population, count):
    chosen = sample(KEY, population, count)
    assert chosen.dtype == np.int64
    assert len(set(chosen)) == count
    assert ((chosen >= 0) & (chosen < population)).all()


def test_a_sample_larger_than_the_population_is_refused():
    with pytest.raises(ValueError, match="count must be a whole number from 0 to 3"):
        sample(KEY, 3, 4)
