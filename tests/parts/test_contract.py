"""What holds for every kind of part."""

import json
from dataclasses import asdict, replace
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest

from fl_dpftrl.parts.contract import Units
from fl_dpftrl.parts.counts import Categories, Histogram
from fl_dpftrl.parts.metric import Metric
from fl_dpftrl.parts.moments import Moments
from fl_dpftrl.parts.norms import Balance, Clipped, Contributors, Lengths
from fl_dpftrl.parts.source import Source
from fl_dpftrl.parts.vector import KINDS, Vector
from fl_dpftrl.parts.vote import Vote

PARTS = [Metric("loss", -2.0, 5.0, 0.1), Vote(0.3, 0.05, 0.5, 0.1), Clipped(0.05)]
PARTS += [Contributors(0.1, True), Contributors(0.1, False), Lengths(0.2, 1.0), Lengths(0.2, 1e300)]
PARTS += [Balance(0.1, "b", 3)]
NORMS = [0.0, 1e-300, 1e-9, 0.5, 0.999, 1.0, 7.0, 1e300, np.inf]
METRICS = [{"loss": x, "norm_bit": 1} for x in (-1e308, 0, 10**400, np.nan, np.inf, "a", [1], 3)]
UNITS = replace(Units.of_updates(NORMS, [*METRICS, {}]), balances=np.array([np.nan, *NORMS[1:]]))
each_part = pytest.mark.parametrize("part", PARTS, ids=lambda part: type(part).__name__)


class Hostile:
    def __hash__(self, *_):
        raise RuntimeError

    __eq__ = __float__ = __str__ = __bool__ = __hash__


SIGNALLING_NAN = np.array([0x7FF00000000007A2]).view(np.float64)[0]
CELLS = [
    *(0, 1, 1.0, "1", True, -3, 2.5, 7, 1e-320, 1e308, -1e308, 10**400, "F", b"F", " M "),
    *(None, np.nan, SIGNALLING_NAN, np.inf, pd.NA, pd.NaT, "", b"\xff", "\ud800", 1j),
    *(Decimal("sNaN"), Decimal("2.5"), [1], {"a": []}, np.ones(3), np.timedelta64(1), Hostile()),
]
ROWS = len(CELLS)
ODD = [0.0, 1.0, 0.5, 0.3, 1e-320, 0.9, np.nan, np.inf, -1e308, 1e308, 2.0]
PREDICTED = [np.resize(ODD, (ROWS, 1)), np.resize(ODD, (ROWS, 3))]
OBSERVED = np.resize([0, 1, 1, 2, 0, -1, 0.5, np.nan, 1e308, 1], ROWS)
SOURCES = [
    Source("column", "x"),
    Source("metric", "x"),
    *(Source("binary", name) for name in ("observed", "risk", "log_odds", "brier", "correct")),
    *(Source(task, "log_loss", model) for task in ("binary", "classes") for model in (0, 1, 2)),
    *(Source("classes", name, 1) for name in ("classes", "correct")),
    *(Source("regression", name) for name in ("observed", "error", "absolute_error")),
]
QUESTIONS = [
    Categories("x", ("F", "M", 1, 2.5)),
    Histogram(SOURCES[0], ()),
    Histogram(SOURCES[0], tuple(range(-100, 200))),
    Moments(SOURCES[0], (-1e100, 0.0, 5e-324, 1e100)),
    *(Histogram(source, (0.0, 0.5, 2.0), 1 if source in SOURCES[:2] else 2) for source in SOURCES),
    *(Moments(source, (-1.0, 0.1, 0.7, 5.0)) for source in SOURCES),
]
each_question = pytest.mark.parametrize("part", QUESTIONS, ids=lambda part: type(part).__name__)


def table(rows, weights):
    return Units(
        np.asarray(weights, float),
        metrics=[{"x": CELLS[row]} for row in rows],
        columns={"x": np.fromiter(CELLS, object)[rows]},
        predicted=[own[rows] for own in PREDICTED],
        observed=OBSERVED[rows],
    )


def rows_of(part):
    each = zip(NORMS, UNITS.metrics, UNITS.balances[:, None], strict=True)
    alone = (replace(Units.of_updates([x], [own]), balances=balance) for x, own, balance in each)
    return np.array([*map(part.total, alone)])


def test_every_kind_is_tried():
    assert {type(part) for part in PARTS + QUESTIONS} == set(KINDS.values())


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


@each_question
@pytest.mark.filterwarnings("error")
def test_a_questions_row_is_short_and_its_own_to_the_last_bit(part):
    everyone = np.arange(ROWS)
    with np.errstate(all="raise"):
        alone = np.array([part.total(table([row], [1])) for row in everyone])
        among_others = [part.total(table(everyone, weights)) for weights in np.eye(ROWS)]
    assert alone.shape == (ROWS, part.size)
    assert (np.linalg.norm(alone, axis=1) <= 1).all()
    assert np.array_equal(alone, among_others)
    weights = 1 / (1 + everyone)
    assert part.total(table(everyone, weights)) == pytest.approx(weights @ alone)


@each_question
def test_a_question_travels_and_nobody_answers_zero(part):
    vector = Vector((part,))
    assert Vector.of_json(json.loads(json.dumps(vector.as_json()))) == vector
    assert vector.sum_of(Units(np.zeros(0))).tolist() == [0] * part.size
    reads_a_column = isinstance(part, Categories) or part.source.kind == "column"
    assert part.columns == ("x",) * reads_a_column


@pytest.mark.parametrize(
    ("part", "fields"),
    [
        *(
            (Moments(SOURCES[0], (0, 1)), {"knots": knots})
            for knots in ([0], [1, 1], [2, 1], [0, np.nan], [-1e308, 1e308], "01", [*range(3000)])
        ),
        *((QUESTIONS[1], {"edges": edges}) for edges in ([1, 0], [np.inf], None, [*range(3000)])),
        *((Histogram(SOURCES[2], (0,)), {"outcomes": n}) for n in (0, -1, 1.5, 10**9)),
        *((QUESTIONS[0], {"categories": c}) for c in ([], [1, "1"], [[1]], "FM", [*range(2000)])),
        (QUESTIONS[0], {"column": ["x"]}),
        *((PARTS[-1], {"scale": scale}) for scale in (2e6, 0, -1, np.nan)),
        (PARTS[-1], {"bias": ["b"]}),
        *(
            (QUESTIONS[1], {"source": asdict(SOURCES[2]) | change})
            for change in ({"kind": "x"}, {"name": "x"}, {"model": -1}, {"more": 1})
        ),
    ],
)
def test_a_lying_servers_fields_are_refused(part, fields):
    with pytest.raises(ValueError, match=r"must|lists|A source has"):
        Vector.of_json([[type(part).__name__, asdict(part) | fields]])
