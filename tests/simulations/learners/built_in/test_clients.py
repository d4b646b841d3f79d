import numpy as np
import pytest

from fl_dpftrl.simulations.learners.built_in import clients
from fl_dpftrl.simulations.learners.built_in.architectures import build
from fl_dpftrl.simulations.learners.built_in.backend import keras
from fl_dpftrl.simulations.learners.built_in.clients import model_for
from fl_dpftrl.steering.choices import Facts
from tests.simulations.small import CLASSES, blobs, learner_for, trained

USERS = "tests.simulations.user_models"
UNEVEN = [1, 2, 2, 7, 40]


@pytest.mark.parametrize(
    ("model", "shape", "from_logits"),
    [
        pytest.param(f"{USERS}:recurrent", (3, 2), True, marks=pytest.mark.slow),
        ("mlp", (4,), True),
        ("cnn", (6, 6, 1), True),
        (f"{USERS}:softmax_with_penalty", (4,), False),
    ],
)
def test_a_node_takes_the_steps_that_keras_would(model, shape, from_logits):
    federation = blobs([2, 5, 5], shape)
    ours = trained(federation, model, [0, 1, 2], epochs=2)[1]

    network = build(model, shape, CLASSES, seed=0)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=from_logits)
    network.compile(keras.optimizers.SGD(0.1), loss, run_eagerly=True)
    for _ in range(2):
        network.train_on_batch(federation.train.features[2:7], federation.train.labels[2:7])
    theirs = np.concatenate([np.ravel(each) for each in network.get_weights()])
    np.testing.assert_allclose(ours, theirs, atol=1e-5)


def test_an_epoch_visits_each_example_once_in_batches():
    federation = blobs([3, 10])
    nodes = clients.Clients(federation, "linear", epochs=2, batch_size=4)
    batches = nodes._batches(1, seed=0, server_round=1)
    assert [len(batch) for batch in batches] == [4, 4, 2] * 2
    first, second = np.concatenate(batches[:3]).tolist(), np.concatenate(batches[3:]).tolist()
    assert first != second
    assert sorted(first) == sorted(second) == list(range(3, 13))


@pytest.mark.parametrize("model", ["linear", f"{USERS}:dropout_and_batch_norm"])
def test_a_reply_does_not_depend_on_the_rest_of_the_cohort(model, monkeypatch):
    federation = blobs(UNEVEN)
    together = trained(federation, model, [4, 2, 0, 3, 1], batch_size=4)
    monkeypatch.setattr(clients, "_NUMBERS_AT_ONCE", 1)
    alone = trained(federation, model, range(5), batch_size=4)
    np.testing.assert_allclose(together, alone[[4, 2, 0, 3, 1]], atol=1e-6)


def test_dropout_draws_anew_in_each_round_and_batch_norm_learns_its_scale():
    federation, model = blobs(UNEVEN), f"{USERS}:dropout_and_batch_norm"
    first, again, second = (trained(federation, model, [3], server_round=t)[0] for t in (1, 1, 2))
    np.testing.assert_array_equal(first, again)
    assert np.abs(first - second).max() > 1e-3
    scale = slice(4 * 8 + 8, 4 * 8 + 16)
    assert np.all(model_for(model, federation).initial_weights(0)[scale] == 1)
    assert np.abs(first[scale] - 1).max() > 1e-3


def test_a_model_that_cannot_be_compiled_gives_the_same_result():
    federation = blobs([1, 2, 7])
    eager = trained(federation, f"{USERS}:eager_linear", range(3), batch_size=4)
    np.testing.assert_allclose(eager, trained(federation, "linear", range(3), batch_size=4), 1e-5)
    models = (model_for(name, federation) for name in (f"{USERS}:eager_linear", "linear"))
    predictions = [model.predictions(eager[2], federation.test.features) for model in models]
    np.testing.assert_allclose(*predictions, 1e-5)


def test_the_centred_model_ignores_a_shift_of_all_features():
    federation, brighter = blobs([5]), blobs([5])
    brighter.train.features[:] += 3
    updates = [trained(each, "linear-centred", [0]) for each in (federation, brighter)]
    assert np.abs(updates[0]).max() > 0.01
    np.testing.assert_allclose(*updates, atol=1e-6)


def test_the_seed_decides_the_first_weights():
    model = model_for("mlp", blobs([1]))
    np.testing.assert_array_equal(model.initial_weights(1), model.initial_weights(1))
    assert not np.array_equal(model.initial_weights(1), model.initial_weights(2))


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        ("cnn", "needs images"),
        ("resnet", "one of linear, "),
        (f"{USERS}:one_output", "each of the 3 classes"),
        (f"{USERS}:not_a_model", "returned str"),
        (f"{USERS}:missing", "no function missing"),
    ],
)
def test_an_unusable_model_is_refused_with_the_cause(model, cause):
    with pytest.raises(ValueError, match=cause):
        model_for(model, blobs([1]))


@pytest.mark.parametrize(("name", "deeper"), [("linear", False), ("mlp", True)])
def test_a_run_can_tell_the_kind_of_model_from_the_arrays(name, deeper):
    arrays = learner_for(blobs([6]), name).initial_arrays(0)
    facts = Facts(tuple(tuple(array.shape) for array in arrays.values()), True, 10, 0.1)
    assert (facts.deeper, facts.few_outputs) == (deeper, False)
