"""The bound on one node's vector, after Flower's own quantiser has done its worst."""

import numpy as np
import pytest
from flwr.common.secure_aggregation.quantization import dequantize, quantize

from fl_dpftrl.parts.metric import Metric
from fl_dpftrl.parts.norms import Clipped, Contributors, Lengths
from fl_dpftrl.parts.vector import Vector
from fl_dpftrl.strategies import AdaptiveClipping
from fl_dpftrl.strategies.collectors.secagg.encoding import MODULUS, Encoding, levels_for
from fl_dpftrl.strategies.model.layout import Layout
from tests.strategies.federation import record, zeros

VECTOR = Vector((Metric("loss", 0.0, 5.0, 0.1), AdaptiveClipping(target_quantile=0.3).vote(1)))


def encoding_for(cohort, norm=1.0):
    return Encoding(norm, levels_for(cohort), [], VECTOR, False)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("cohort", [2, 100, 1024, 2**20])
def test_rounding_away_from_zero_leaves_the_vector_in_the_unit_ball(cohort, dtype, monkeypatch):
    rng = np.random.default_rng(0)
    for size in [1, 2, 100, 9_999, 10_000, *rng.integers(1, 50_000, 5)]:
        encoding, sent = encoding_for(cohort, 10 ** rng.uniform(-6, 1)), zeros(size, dtype)
        # Equal coordinates are the worst case: all of the rounding then adds to the norm.
        trained = record(w=(100 * rng.choice([-1, 1], size)).astype(dtype))
        vector = encoding.encode(Layout(sent), sent, trained, {"loss": rng.choice([-9.0, 9.0])})

        outward = np.where(vector > 0, np.nextafter(1, 0), 0)
        monkeypatch.setattr(np.random, "rand", lambda *_, draws=outward: draws)
        levels = quantize([vector], 1.0, encoding.levels)
        mean = dequantize(levels, 1.0, encoding.levels)
        (updates, parts, *_), _ = encoding.decode(Layout(sent), mean, 1)

        norm = np.linalg.norm(updates) / encoding.clipping_norm
        assert 1 - 4 * size**0.5 / encoding.levels - 1e-6 < norm <= 1
        assert np.abs(parts).tolist() == [1, pytest.approx(3 / 7, abs=2 / encoding.levels)]


@pytest.mark.parametrize("length", [1e-12, 0.3, 1e15])
def test_the_whole_vector_of_a_measuring_round_stays_in_the_unit_ball(length, monkeypatch):
    parts = Vector((Contributors(0.005, True), Lengths(0.9948, 1e9), Clipped(1e-4)))
    encoding, sent = Encoding(1e9, levels_for(2**20), [], parts, False), zeros()
    vector = encoding.encode(Layout(sent), sent, record(w=np.full(4, length)), {})
    monkeypatch.setattr(np.random, "rand", lambda *_: np.where(vector > 0, np.nextafter(1, 0), 0))
    mean = dequantize(quantize([vector], 1.0, encoding.levels), 1.0, encoding.levels)
    (update, rest, *_), _ = encoding.decode(Layout(sent), mean, 1)
    whole = np.append(update / 1e9 * parts.update_share**0.5, rest * parts.scale)
    assert 0.99 < np.linalg.norm(whole) <= 1


@pytest.mark.parametrize("cohort", [2, 3, 4, 1023, 1024, 1025, 10**6])
def test_a_full_cohort_cannot_overflow_the_modulus(cohort):
    (top,) = quantize([np.ones(1)], 1.0, levels_for(cohort))
    assert MODULUS / 2 <= cohort * int(top[0]) < MODULUS


def test_the_terms_reach_the_client_unchanged():
    encoding = encoding_for(100, 0.1 + 0.2)
    assert Encoding.loads(encoding.dumps()) == encoding
