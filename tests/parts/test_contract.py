"""What holds for every kind of part."""

import json

import numpy as np
import pytest

from fl_dpftrl.parts.contract import Units
from fl_dpftrl.parts.metric import Metric
from fl_dpftrl.parts.vector import KINDS, Vector
from fl_dpftrl.parts.vote import Vote

PARTS = [Metric("loss", -2.0, 5.0, 0.1), Vote(0.3, 0.05, 0.5, 0.1)]
NORMS = [0.0, 1e-300, 1e-9, 0.5, 0.999, 1.0, 7.0, 1e300, np.inf]
METRICS = [{"loss": x, "norm_bit": 1} for x in (-1e308, 0, 10**400, np.nan, np.inf, "a", [1], 3)]
UNITS = Units.of_updates(NORMS, [*METRICS, {}])
each_part = pytest.mark.parametrize("part", PARTS, ids=lambda part: type(part).__name__)


def rows_of(part):
    each = zip(NORMS, UNITS.metrics, strict=True)
    return np.array([part.total(Units.of_updates([norm], [metrics])) for norm, metrics in each])


def test_every_kind_is_tried():
    assert {type(part) for part in PARTS} == set(KINDS.values())


@each_part
def test_a_units_row_is_short_and_its_own(part):
    rows = rows_of(part)
    assert rows.shape == (len(NORMS), part.size)
    assert (np.linalg.norm(rows, axis=1) <= 1).all()
    assert part.total(UNITS) == pytest.approx(rows.sum(axis=0))


@each_part
def test_nobody_sums_to_zero(part):
    assert Vector((part,)).sum_of(Units.of_updates([])).tolist() == [0] * part.size


@each_part
@pytest.mark.parametrize("mean", [-1e9, 0.0, 1e9])
def test_any_noise_leaves_a_usable_norm(part, mean):
    reading = Vector((part,)).read(np.full(part.size, mean), 1.0)
    assert 0 < reading.clipping_norm < np.inf
    assert np.isfinite(list(reading.metrics.values())).all()


def test_the_whole_vector_has_a_norm_of_at_most_one_and_travels():
    vector = Vector(tuple(PARTS))
    rows = np.hstack([rows_of(part) for part in PARTS]) * vector.scale
    assert (vector.update_share + np.square(rows).sum(axis=1) <= 1 + 1e-15).all()
    assert Vector.of_json(json.loads(json.dumps(vector.as_json()))) == vector
