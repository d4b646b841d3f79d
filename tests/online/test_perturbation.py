import math

import numpy as np
import pytest
from dp_accounting import get_epsilon_gaussian, get_sigma_gaussian
from scipy import integrate, stats
from scipy.special import expit
from sklearn.datasets import load_breast_cancer
from sklearn.linear_model import LogisticRegression

from fl_dpftrl.online import ObjectivePerturbation, perturbation
from fl_dpftrl.online.perturbation import calibrate, minimise

DELTA = 1e-5
# ε, δ and λ: near the minimum λ, at the default, and far above it.
BUDGETS = [(1.0, DELTA, 0.45), (1.0, DELTA, 2.75), (0.2, 1e-3, 100.0), (6.0, 1e-2, 0.3)]


def model_of(**arguments):
    return ObjectivePerturbation(**{"epsilon": 1.0, "delta": DELTA, "seed": 0, **arguments})


def density(points, rows, regularization, noise):
    """The exact density of the minimiser: that of the noise which leads there, times a Jacobian."""
    dim = points.shape[1]
    slopes = expit(-points @ rows.T)
    tilt = slopes @ rows - regularization * points
    hessians = np.einsum("pr,ri,rj->pij", slopes * (1 - slopes), rows, rows)
    jacobian = np.linalg.det(hessians + regularization * np.eye(dim))
    return stats.norm.pdf(tilt, scale=noise).prod(axis=1) * jacobian


def exact_delta(epsilon, others, row, regularization, noise):
    """The δ between the data with and without `row`, in the worse direction, on a grid."""
    dim = len(row)
    reach = (7 * noise + len(others) + 1) / regularization
    axis, width = np.linspace(-reach, reach, {1: 20_001, 2: 301}[dim], retstep=True)
    points = np.stack(np.meshgrid(*[axis] * dim), axis=-1).reshape(-1, dim)
    without, with_ = (
        density(points, np.reshape(rows, (-1, dim)), regularization, noise) * width**dim
        for rows in (others, [*others, row])
    )
    assert (without.sum(), with_.sum()) == pytest.approx((1, 1), abs=1e-3)
    return max(
        np.maximum(p - math.exp(epsilon) * q, 0).sum()
        for p, q in ((without, with_), (with_, without))
    )


@pytest.mark.parametrize(("epsilon", "delta", "regularization"), BUDGETS)
@pytest.mark.parametrize(
    ("others", "row"),
    [
        ([], [1.0]),
        ([[-1.0]] * 10, [1.0]),
        ([[-0.1]] * 30, [1.0]),
        ([[1.0], [-1.0], [0.3]], [-1.0]),
        ([], [0.6, 0.8]),
        ([[-0.8, 0.6], [0.0, -1.0], [-1.0, 0.0]], [1.0, 0.0]),
    ],
)
def test_the_exact_density_is_within_the_bound(epsilon, delta, regularization, others, row):
    noise = calibrate(epsilon, delta, regularization).objective_noise
    assert exact_delta(0.99 * epsilon, others, row, regularization, noise) <= 0.99 * delta


def test_gaussian_noise_is_not_enough_below_the_minimum_regularization():
    noise = get_sigma_gaussian(0.3, DELTA)
    assert exact_delta(0.3, [], [1.0], 0.3, noise) > 100 * DELTA


@pytest.fixture
def solved(monkeypatch):
    """Records what the real solver was given, and what it found."""
    seen = {}

    def record(rows, regularization, tilt):
        point = minimise(rows, regularization, tilt)
        seen.update(rows=rows, regularization=regularization, tilt=tilt, point=point)
        return point

    monkeypatch.setattr(perturbation, "minimise", record)
    return seen


@pytest.mark.parametrize(("epsilon", "delta", "regularization"), BUDGETS)
def test_the_measured_noise_gives_the_stated_epsilon(epsilon, delta, regularization, solved):
    model = model_of(
        epsilon=epsilon, delta=delta, clipping_norm=2.0, regularization=4 * regularization
    ).fit(np.zeros((1, 400_000)), [1])
    # On columns of zeros the minimiser is −b/λ, and a weight is half of it at a clipping norm of 2.
    released = 2 * model.coef_[0]
    mu = 1 / (regularization * solved["point"][:-1].std())
    output_noise = released - solved["point"][:-1]

    def delta_at(minimisers_epsilon):
        """Integrates the privacy loss that Redberg, Koskela and Wang (2023) bound it by."""
        room = minimisers_epsilon + math.log(1 - 0.25 / regularization) - mu**2 / 2
        return integrate.quad(
            lambda z: -math.expm1(room - mu * z) * stats.halfnorm.pdf(z), max(0, room / mu), 40
        )[0]

    assert (model.epsilon, model.delta) == (epsilon, delta)
    assert delta_at(0.99 * epsilon) == pytest.approx(0.99 * delta, rel=0.1)
    output_sigma = output_noise.std() / (2 * 1e-6 / regularization)
    assert get_epsilon_gaussian(output_sigma, delta / 100) == pytest.approx(epsilon / 100, rel=0.01)
    assert abs(np.corrcoef(output_noise, solved["tilt"][:-1])[0, 1]) < 0.01


@pytest.mark.parametrize("clipping_norm", [0.5, 1.0, 3.0])
def test_no_row_is_longer_than_the_bound_with_its_intercept(clipping_norm, solved):
    X = [[0.0, 0.0], [0.6, 0.8], [3.0, 0.0], [1e200, -1e200]]
    model_of(clipping_norm=clipping_norm).fit(X, [0, 1, 0, 1])
    lengths = np.linalg.norm(solved["rows"], axis=1)
    assert lengths.max() <= 1
    assert lengths == pytest.approx(np.minimum(np.sqrt([1, 2, 10, np.inf]) / clipping_norm, 1))


@pytest.mark.parametrize(("count", "regularization"), [(0, 1.0), (5, 0.26), (100_000, 0.26)])
def test_the_solver_reaches_the_tolerance_on_separable_data(count, regularization):
    random = np.random.default_rng(0)
    rows = random.uniform(0, 0.4, (count, 5))
    tilt = random.normal(scale=30, size=5)
    point = minimise(rows, regularization, tilt)
    gradient = regularization * point + tilt - rows.T @ expit(-rows @ point)
    assert np.linalg.norm(gradient) <= 1e-6


def test_nothing_is_released_if_the_solver_stops_short(monkeypatch):
    monkeypatch.setattr(perturbation, "_NEWTON_STEPS", 1)
    model = model_of()
    with pytest.raises(ArithmeticError, match="did not converge"):
        model.fit([[1.0]], [1])
    with pytest.raises(ValueError, match="not fitted"):
        model.predict([[1.0]])


def test_with_next_to_no_noise_it_is_scikit_learns_logistic_regression():
    X, y = load_breast_cancer(return_X_y=True)
    X = (X - X.mean(axis=0)) / X.std(axis=0) / 10
    ours = model_of(epsilon=1e9, clipping_norm=3.0, regularization=3.0).fit(X, y)
    with_ones = np.column_stack([X, np.ones(len(X))])
    theirs = LogisticRegression(C=1 / 3, fit_intercept=False, tol=1e-10).fit(with_ones, y)
    assert np.append(ours.coef_, ours.intercept_) == pytest.approx(theirs.coef_[0], abs=1e-3)
    assert ours.predict_proba(X) == pytest.approx(theirs.predict_proba(with_ones), abs=1e-3)
    assert ours.score(X, y) == theirs.score(with_ones, y) > 0.9


def test_the_classes_are_stated_and_never_learned():
    X = [[-1.0], [1.0]] * 200
    one_sided = model_of(classes=("well", "ill")).fit(X, ["ill"] * 400)
    assert one_sided.classes_.tolist() == ["well", "ill"]
    assert one_sided.predict([[0.0]]).tolist() == ["ill"]
    with pytest.raises(ValueError, match=r"outside classes=\[0, 1\]") as refusal:
        model_of().fit(X, ["well", "ill"] * 200)
    assert "ill" not in str(refusal.value)


def test_the_budget_is_spent_once():
    model = model_of().fit([[1.0]], [1])
    with pytest.raises(ValueError, match="spent its budget"):
        model.fit([[2.0]], [1])


@pytest.mark.parametrize(
    ("X", "y", "cause"),
    [
        ([[math.nan]], [1], "X must be finite"),
        ([1.0], [1], "one row an example"),
        ([["a"]], [1], "X must hold only real numbers"),
        ([[1.0]], [1, 0], "y must have the shape"),
        ([[1.0]], [math.nan], "outside classes"),
    ],
)
def test_refused_data_spends_nothing(X, y, cause):
    model = model_of()
    with pytest.raises(ValueError, match=cause):
        model.fit(X, y)
    assert model.fit([[1.0]], [1]).coef_ == model_of().fit([[1.0]], [1]).coef_


def test_it_shares_no_array_with_its_caller():
    X = np.array([[5.0], [-5.0]])
    model = model_of().fit(X, [1, 0])
    before = model.predict_proba(X)
    model.coef_[:] = model.intercept_[:] = 99
    np.testing.assert_array_equal(model.predict_proba(X), before)
    assert X.tolist() == [[5.0], [-5.0]]


def test_only_its_own_seed_repeats_its_noise():
    def weight(seed):
        np.random.seed(0)  # noqa: NPY002
        return model_of(seed=seed).fit([[1.0]], [1]).coef_.item()

    assert len({weight(None), weight(None), weight(1), weight(1), weight(2)}) == 4


def test_predicting_needs_the_columns_of_the_fit():
    with pytest.raises(ValueError, match="X must have 1 columns, and has 2"):
        model_of().fit([[1.0]], [1]).predict([[1.0, 2.0]])


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("regularization", 0.39, r"regularization .* above 0\.3978"),
        ("epsilon", math.nan, "epsilon"),
        ("delta", 0, "delta"),
        ("clipping_norm", 0, "clipping_norm"),
        ("classes", (0, 1, 2), "classes"),
        ("classes", (1, 1), "classes"),
        ("seed", -1, "seed"),
    ],
)
def test_a_bad_argument_is_named(name, value, message):
    with pytest.raises(ValueError, match=message):
        model_of(**{name: value})


def test_the_released_weights_lie_on_a_grid():
    model = ObjectivePerturbation(epsilon=1, delta=1e-5).fit(np.eye(40), np.arange(40) % 2)
    steps = model.coef_ / 2.0 ** round(np.log2(model._calibration.output_noise / 256))
    assert np.array_equal(steps, steps.round())
    assert (steps % 2).any()
