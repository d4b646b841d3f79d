"""A run that is given no norm finds its settings, inside the plan's ε."""

import json
import logging

import numpy as np
import pytest
from scipy.special import expit

from fl_dpftrl import make_plan
from fl_dpftrl.parts.contract import Units
from fl_dpftrl.parts.norms import Balance
from fl_dpftrl.parts.vector import Vector
from fl_dpftrl.silos import answer
from fl_dpftrl.silos.protocol import Request
from fl_dpftrl.silos.records import Records, Task
from fl_dpftrl.strategies import DPFTRL, SiloDPFTRL
from fl_dpftrl.strategies.run.stepping import stepper_of
from tests.consortium.members import Members
from tests.strategies import numpy_clients
from tests.strategies.covariance import implied_mu, planned_mu
from tests.strategies.federation import (
    Nodes,
    flat,
    learn,
    models_of,
    plan_of,
    record,
    reply,
    strategy_of,
    train,
    values,
    zeros,
)

BUDGET = {"epsilon": 1.0, "delta": 1e-5}
NODES = make_plan(rounds=30, population=600, cohort=60, epsilon=4, delta=1e-5)
RECORDS = make_plan(
    rounds=60, unit="record", population=6000, cohort=600, mechanism="independent", **BUDGET
)


class Table:
    """A logistic model of an outcome that one person in sixteen has."""

    def __init__(self, scale=1.0):
        rng = np.random.default_rng(0)
        x = rng.normal(size=(6000, 5))
        self.truth = expit(x @ [1.0, -0.7, 0.5, 0, 0] - 3.4)
        self.x, self.y = scale * x, rng.random(6000) < self.truth

    def gradients(self, arrays, rows):
        errors = expit(self.x[rows] @ arrays["w"] + arrays["b"]) - self.y[rows]
        return {"w": errors[:, None] * self.x[rows], "b": errors[:, None]}

    def risks(self, **options):
        grid = Nodes(1, lambda m: answer(m, ids=np.arange(6000), gradients=self.gradients, seed=1))
        strategy = SiloDPFTRL(RECORDS, min_available_nodes=1, seed=0, **options)
        model = values(train(strategy, grid, record(w=np.zeros(5), b=np.zeros(1))).arrays)
        return expit(self.x @ model["w"] + model["b"])


def toward_one(message, rate=0.01):
    noise = np.random.default_rng(message.metadata.dst_node_id).normal(size=4)
    return reply(message, rate * (1 + noise - flat(message.content["arrays"])))


@pytest.mark.parametrize("scale", [0.01, 1, 100])
def test_a_rare_outcome_gets_the_right_risks_at_any_scale(scale):
    table = Table(scale)
    risks = table.risks()
    assert risks.mean() == pytest.approx(table.y.mean(), rel=0.15)
    assert np.corrcoef(risks, table.truth)[0, 1] > 0.97


def test_a_bias_without_a_gradient_does_not_hold_the_weights_back():
    table = Table()
    both = table.gradients
    table.y = np.random.default_rng(1).random(6000) < expit(table.x[:, 0])
    table.gradients = lambda arrays, rows: both(arrays, rows) | {"b": np.zeros((len(rows), 1))}
    assert np.abs(table.risks() - expit(table.x[:, 0])).mean() < 0.08


@pytest.mark.parametrize(("units", "rounds"), [(0.01, 40), (100, 40), (1, 5)])
def test_a_regression_learns_in_any_units_and_a_short_run_is_warned(units, rounds, caplog):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1000, 2))
    y = units * (x @ [2, -1] + 1 + 0.3 * rng.normal(size=1000))

    def gradients(arrays, rows):
        errors = (x[rows] @ arrays["w"] + arrays["b"] - y[rows])[:, None]
        return {"w": errors * x[rows], "b": errors}

    sizes = {"rounds": rounds, "population": 1000, "cohort": 500, "participation": "cyclic"}
    plan = make_plan(unit="record", mechanism="independent", epsilon=8, delta=1e-5, **sizes)
    grid = Nodes(1, lambda m: answer(m, ids=np.arange(1000), gradients=gradients, seed=1))
    strategy = SiloDPFTRL(plan, min_available_nodes=1, seed=0)
    model = values(train(strategy, grid, record(w=np.zeros(2), b=np.zeros(1))).arrays)
    assert np.mean((x @ model["w"] + model["b"] - y) ** 2) < (0.05, 0.5)[rounds < 20] * y.var()
    assert ("Plan 20 rounds or more" in caplog.text) == (rounds < 20)


@pytest.mark.parametrize("scale", [1e-6, 0.3, 1, 7, 1e6])
@pytest.mark.parametrize("bias", ["b", "w", "absent"])
def test_a_person_is_clipped_with_the_bias_scaled(bias, scale):
    gradient = {"w": np.array([[3.0, 0.0]]), "b": np.array([[4.0]])}
    vector = json.dumps(Vector((Balance(0.1, bias, scale),)).as_json())
    request = Request(1, 1e-7, 1, 1.0, b"", 1.0, 1e-5, 1, ("w", "b"), 1, b"", vector=vector)
    model = {key: each[0] for key, each in gradient.items()}
    records = Records(["p"], lambda _, rows: gradient, None, None, None, 1, None)
    total = records.total(Task(request, Vector.of_json(json.loads(vector)), [model]))[:3]
    scaled = np.hstack([x * scale ** (key == bias) for key, x in model.items()])
    assert np.linalg.norm(total) <= 1e-7
    assert total == pytest.approx(1e-7 * scaled / np.linalg.norm(scaled), rel=1e-3, abs=0)


@pytest.mark.parametrize(
    "given",
    [{"server_learning_rate": 0.3}, {"server_momentum": 0.0}, {"server_optimizer": "adam"}],
    ids=lambda given: next(iter(given)),
)
def test_the_run_finds_whatever_it_is_not_given(given):
    table = Table()
    assert np.corrcoef(table.risks(**given), table.truth)[0, 1] > 0.9


@pytest.mark.parametrize("rate", [1e-6, 0.5])
def test_nodes_learn_whatever_their_own_rate_and_the_run_says_what_it_chose(rate, caplog):
    caplog.set_level(logging.INFO, "flwr")
    strategy, seen = DPFTRL(NODES, seed=0), []
    grid = Nodes(600, lambda message: toward_one(message, rate))
    result = train(strategy, grid, evaluate_fn=lambda _, arrays: seen.append(flat(arrays)))
    assert flat(result.arrays) == pytest.approx(np.ones(4), abs=0.3)
    assert np.array_equal(seen[-1], flat(result.arrays))
    last = result.train_metrics_clientapp[30]
    assert rate / 100 < last["clipping-norm"] < 100 * rate
    assert f"server_learning_rate={last['server-learning-rate']:.3g}" in caplog.text
    assert strategy.privacy_spent().epsilon == NODES.epsilon


def test_a_run_resumes_with_its_choices_after_any_round(tmp_path):
    plan = make_plan(rounds=8, population=160, cohort=80, epsilon=8, delta=1e-5)
    grid = Nodes(160, toward_one)
    whole = models_of(DPFTRL(plan, seed=3), grid)
    for t in range(1, 9):
        result = train(DPFTRL(plan, seed=3, state_dir=tmp_path), grid, num_rounds=t)
        np.testing.assert_array_equal(flat(result.arrays), whole[t])
    assert whole[-1].all()


@pytest.mark.parametrize("secure", [False, True], ids=["legacy", "secagg"])
def test_the_older_api_finds_the_same_settings_under_the_same_noise(secure):
    """The third array is frozen, and the first is float16."""
    plan, older = plan_of(4, 1, epsilon=200.0), numpy_clients.Models()
    model = [np.zeros(3, np.float16), np.zeros(2), np.ones(2)]
    options = {"clipping_norm": None, "num_sampled_clients": 4, "frozen_keys": ["2"], "seed": 0}
    options |= {"safeguards": True}
    arrays = record(**{str(place): x for place, x in enumerate(model)})
    plain = models_of(strategy_of(plan, **options), Nodes(4, learn), arrays)
    make = numpy_clients.secure_of if secure else numpy_clients.legacy_of
    clients = numpy_clients.secure_clients if secure else numpy_clients.Clients
    strategy = make(plan, model, evaluate_fn=older, **options)
    numpy_clients.work(strategy, clients(4, numpy_clients.learn))
    assert plain[-1].all()
    np.testing.assert_allclose(older, plain, atol=1e-3)
    assert strategy.privacy_spent().epsilon == plan.epsilon


def test_a_consortium_finds_its_settings(tmp_path):
    members = Members(tmp_path, people=300)
    plan = make_plan(rounds=20, unit="record", population=900, cohort=300, epsilon=4, delta=1e-5)
    strategy = members.strategy(plan, clipping_norm=None, safeguards=True)
    result = train(strategy, members, record(w=np.zeros(3), b=np.zeros(1)))
    assert flat(result.arrays) == pytest.approx(np.ones(4), abs=0.3)
    assert members.spent() == [plan.epsilon] * 3


@pytest.mark.parametrize("norm", [None, 0.5])
def test_the_noise_implies_the_plans_mu_while_the_shares_and_the_norm_change(norm, monkeypatch):
    """In units of the whole vector, where the update of one node is at most √share long."""
    plan, cohort, noise, lengths = plan_of(8, 3, noise_multiplier=3.0), 60, [], []
    strategy = DPFTRL(plan, num_sampled_clients=cohort, clipping_norm=norm, seed=2)

    class Spy:
        def __init__(self, state, settings):
            self.own, vector = stepper_of(state, settings), state.vector
            self.finish = self.own.finish
            self.unit = state.clipping_norm / np.sqrt(vector.update_share)
            lengths.append(vector.update_share + sum(part.share for part in vector.parts))
            noise.append(np.zeros(state.layout.size))

        def take(self, span, noisy):
            noise[-1][span] = noisy / self.unit
            self.own.take(span, noisy)

    monkeypatch.setattr("fl_dpftrl.strategies.run.release.stepper_of", Spy)
    update = np.eye(1, 30_000).ravel()
    train(strategy, Nodes(3 * cohort, lambda m: reply(m, update)), zeros(30_000, np.float32))
    assert max(lengths) <= 1 + 1e-12
    assert implied_mu(np.array(noise)[:, 1:], plan) == pytest.approx(planned_mu(plan), rel=0.025)


def test_the_parts_have_the_plans_noise_while_their_shares_change_over_resumes(
    tmp_path, monkeypatch
):
    plan, noise, shares, read = plan_of(6, 2, noise_multiplier=1.0), [], set(), Vector.read
    metrics = {f"m{n}": (0, 1) for n in range(1000)}

    def spy(vector, means, norm):
        exact = vector.sum_of(Units.of_updates([2 / norm] * 20))
        noise.append((20 * means - exact) * vector.scale)
        shares.add(vector.update_share)
        return read(vector, means, norm)

    monkeypatch.setattr(Vector, "read", spy)
    grid = Nodes(40, lambda message: reply(message, 1.0))
    for t in range(1, 7):
        options = {"private_metrics": metrics, "state_dir": tmp_path, "seed": 0}
        train(DPFTRL(plan, num_sampled_clients=20, **options), grid, num_rounds=t)
    assert len(shares) > 1
    assert implied_mu(np.array(noise), plan) == pytest.approx(planned_mu(plan), rel=0.06)
    assert np.std(noise, axis=0)[1000:].mean() == pytest.approx(np.std(noise, axis=0).mean(), 0.15)
