import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from fl_dpftrl.frameworks import keras as adapter
from fl_dpftrl.silos.computing.forms import Outer
from fl_dpftrl.silos.computing.slots import Call
from tests.silos import company
from tests.silos.asking import clipped_sum, sum_of
from tests.strategies.federation import flat, values

LOSS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
RNG = np.random.default_rng(0)
LABELS, WORDS = RNG.integers(3, size=12), RNG.integers(20, size=(12, 4))
FEATURES = RNG.normal(size=(12, 4, 4, 1)).astype(np.float32)
SEVERAL_ROWS = [0, 1, 2, 0, 1, 2, 3, 3, 3, 4, 5, 6]


@pytest.fixture(autouse=True)
def seeded():
    keras.utils.set_random_seed(0)


def convolutions():
    shared, low_rank = layers.Dense(8, "tanh"), layers.Dense(8)
    x = inputs = keras.Input((4, 4, 1))
    x = layers.BatchNormalization(trainable=False)(layers.Conv2D(2, 3)(x))
    x = layers.Flatten()(x)
    x = low_rank(shared(shared(x + keras.ops.mean(x, axis=0))))  # A batch would mix its rows.
    low_rank.enable_lora(2, lora_alpha=2)
    low_rank.lora_kernel_b.assign(np.ones((2, 8)))
    x = layers.Dense(8, kernel_regularizer="l2")(x)
    return keras.Model(inputs, layers.Dense(3)(x)), FEATURES


def attention():
    inputs = {"words": keras.Input((4,), dtype="int64", name="words")}
    x = layers.Dense(16)(layers.Embedding(20, 16)(inputs["words"]))
    x = layers.LayerNormalization()(layers.MultiHeadAttention(2, 4)(x, x))
    return keras.Model(inputs, layers.Dense(3)(layers.Flatten()(x))), {"words": WORDS}


def recurrent():
    stack = [keras.Input((4, 4)), layers.GRU(4), layers.Dense(3)]
    return keras.Sequential(stack), FEATURES[..., 0]


class Tied(keras.Model):
    def __init__(self):
        super().__init__()
        self.words = layers.Embedding(20, 8)

    def call(self, words):
        return keras.ops.mean(self.words(words), axis=1) @ keras.ops.transpose(
            self.words.embeddings
        )


def tied():
    model = Tied()
    model(WORDS)
    return model, WORDS


def half_precision():
    stack = [layers.Dense(8, "tanh", dtype="float16"), layers.Dense(8, dtype="mixed_bfloat16")]
    return keras.Sequential([keras.Input((4,)), *stack, layers.Dense(3)]), FEATURES[:, 0, :, 0]


def head(**options):
    return keras.Sequential([keras.Input((4, 4, 1)), layers.Flatten(), layers.Dense(3, **options)])


def one_by_one(model, inputs):
    for row in range(12):
        x = keras.tree.map_structure(lambda x, row=row: x[row : row + 1], inputs)
        with tf.GradientTape() as tape:
            value = LOSS(LABELS[row : row + 1], model(x, training=True)) + sum(model.losses)
        found = tape.gradient(value, model.trainable_weights)
        by_weight = dict(zip(map(id, model.trainable_weights), found, strict=True))
        ordered = [by_weight[id(v)] for v in adapter._trainable(model).values()]
        yield np.concatenate([np.ravel(tf.convert_to_tensor(part)) for part in ordered])


@pytest.mark.parametrize(
    "make",
    [
        convolutions,
        *(
            pytest.param(x, marks=pytest.mark.slow)
            for x in (attention, recurrent, tied, half_precision)
        ),
    ],
)
def test_the_sum_is_that_of_one_backward_pass_for_each_record(make, caplog):
    model, inputs = make()
    each, sent = list(one_by_one(model, inputs)), adapter.arrays(model)
    adapter.load(model, {key: 0 * x for key, x in values(sent).items()})
    norm = float(np.median(np.linalg.norm(each, axis=1)))
    gradients = adapter.gradients(model, LOSS, (inputs, LABELS))
    for ids in (range(12), SEVERAL_ROWS):
        expected = clipped_sum(each, ids, norm)
        total = sum_of(sent, ids, gradients, clipping_norm=norm)
        tolerance = 1e-2 if make is half_precision else 1e-3
        assert np.linalg.norm(total - expected) < tolerance * np.linalg.norm(expected)
    assert make is recurrent or not [r for r in caplog.records if "dpftrl" in r.name]


def test_a_dense_layers_gradients_are_never_built_and_a_bad_record_loses_only_itself():
    model, features, labels = head(), FEATURES.copy(), LABELS.copy()
    others = np.delete(list(one_by_one(model, FEATURES)), [2, 7], axis=0)
    features[2], labels[7] = np.nan, 99
    sent, gradients = adapter.arrays(model), adapter.gradients(model, LOSS, (features, labels))
    total = sum_of(sent, range(12), gradients, clipping_norm=1.0)
    assert total == pytest.approx(clipped_sum(others, range(10), 1.0), abs=2e-3)
    with gradients.open(values(sent), list(sent), b"key") as source:
        assert isinstance(
            source.forms(Call.alone(np.arange(2), np.arange(2)))["dense/kernel"], Outer
        )


@pytest.mark.parametrize("case", ["mask", "rank", "penalty"])
def test_a_loss_function_gives_what_it_does_in_a_compiled_model(case):
    words, targets = WORDS.clip(1) * [1, 1, 0, 0], WORDS % 2
    stack = [layers.Embedding(20, 3, mask_zero=case == "mask"), layers.Dense(1, "sigmoid")]
    model = keras.Sequential([keras.Input((4,), dtype="int64"), *stack])

    def penalised(targets, outputs):
        return keras.losses.mean_squared_error(targets, outputs) + keras.ops.sum(
            stack[1].kernel ** 2
        )

    loss = {"mask": "mse", "rank": "poisson", "penalty": penalised}[case]
    targets = targets if case == "rank" else targets[..., None]
    model.compile(loss=loss)
    with tf.GradientTape() as tape:
        value = 12 * model.compute_loss(words, targets, model(words))
    found = tape.gradient(value, model.trainable_weights)
    expected = np.concatenate([np.ravel(tf.convert_to_tensor(part)) for part in found])
    total = sum_of(
        adapter.arrays(model), range(12), adapter.gradients(model, loss, (words, targets))
    )
    assert total == pytest.approx(expected, abs=1e-4)


def test_a_loss_with_a_seed_of_its_own_is_refused():
    model, seed = head(), keras.random.SeedGenerator(0)

    def loss(_, outputs):
        return outputs * keras.random.normal((), seed=seed)

    with pytest.raises(ValueError, match="carries state"):
        sum_of(adapter.arrays(model), range(12), adapter.gradients(model, loss, (FEATURES, LABELS)))


class Indexed(keras.Model):
    def __init__(self, look_up):
        super().__init__()
        self.look_up, self.table = look_up, self.add_weight((20, 3), "ones")

    def call(self, words):
        return self.look_up(tf.convert_to_tensor(self.table), words[0])[None]


def gather(table, words):
    return tf.reduce_sum(tf.gather(table, words), 0)


def segment_sum(table, words):
    return tf.math.unsorted_segment_sum(tf.ones(4), words, 20)[:, None] * table


def segment_max(table, words):
    return tf.nn.relu(tf.math.unsorted_segment_max(tf.ones(4), words, 20))[:, None] * table


@pytest.mark.parametrize("look_up", [gather, segment_sum, segment_max])
def test_an_index_out_of_range_does_not_land_in_another_row(look_up):
    model, words = Indexed(look_up), WORDS.copy()
    model(words)
    gradients = adapter.gradients(model, lambda _, x: x, (words, LABELS))

    def total(ids):
        return sum_of(adapter.arrays(model), ids, gradients, clipping_norm=1.0)

    others = total([None if row == 5 else row for row in range(12)])
    for reach in (20, -20):  # A line that the next row uses, or the row before.
        words[5] = WORDS[5 + reach // 20, 0] + reach
        own = total([row if row == 5 else None for row in range(12)])
        assert total(range(12)) == pytest.approx(others + own, abs=1e-5)


@pytest.mark.parametrize("kind", ["AssignAddVariableOp", "RandomUniform"])
def test_state_that_all_rows_would_share_is_refused(kind):
    model, seen = head(), tf.Variable(0.0)

    def loss(_, outputs):
        random = kind == "RandomUniform"
        return outputs * (tf.random.uniform(()) if random else seen.assign_add(outputs[0, 0]))

    with pytest.raises(ValueError, match=f"uses {kind}, which carries state"):
        sum_of(adapter.arrays(model), range(12), adapter.gradients(model, loss, (FEATURES, LABELS)))


def test_dropout_differs_by_row_and_ignores_the_apps_seed():
    stack = [keras.Input((50,)), layers.Dropout(0.5, seed=0), layers.Dense(1, use_bias=False)]
    model = keras.Sequential(stack)
    gradients = adapter.gradients(model, lambda _, x: x, (np.ones((200, 50)), np.zeros(200)))

    def total(**silo):
        return sum_of(adapter.arrays(model), range(200), gradients, silo=silo).tolist()

    assert total() != total()
    assert total(seed=1) == total(seed=1) == pytest.approx([200] * 50, abs=60)
    # A row draws the same in any company, or another's failure would give it a second try.
    even, odd = (
        sum_of(adapter.arrays(model), ids, gradients, silo={"seed": 1})
        for ids in ([row if row % 2 == side else None for row in range(200)] for side in (0, 1))
    )
    assert (even + odd).tolist() == total(seed=1)


def test_batch_normalization_is_refused_inside_a_nested_model():
    inner = keras.Sequential([layers.BatchNormalization(name="norm")])
    with pytest.raises(ValueError, match=r"'norm' .* mixes records"):
        adapter.gradients(keras.Sequential([keras.Input((1,)), inner]), "mse", (LABELS, LABELS))


def dense(*kernels):
    stack = [layers.Dense(x.shape[1], "relu", use_bias=False) for x in kernels[:-1]]
    last = layers.Dense(kernels[-1].shape[1], use_bias=False)
    model = keras.Sequential([keras.Input(kernels[0].shape[:1]), *stack, last])
    model.set_weights(kernels)
    return model


def assert_apart(model, loss, rows, **options):
    """The model is traced once, so whoever is absent keeps their row and loses their id."""
    sent = adapter.arrays(model)
    gradients = adapter.gradients(model, loss, (rows, np.zeros((len(rows), 1), "f")))
    company.assert_apart(lambda ids, **asked: sum_of(sent, ids, gradients, **asked), **options)


def test_a_hinge_that_rounding_decides_is_decided_alike_in_any_company():
    rows, kernel = company.hinge()
    assert_apart(dense(kernel), lambda _, x: tf.reduce_sum(tf.nn.relu(1 - x)), rows)


def test_so_is_a_relu():
    rows, *kernels = company.relu_edges()
    assert_apart(dense(*kernels), lambda _, x: tf.reduce_sum(x), rows)


def test_no_digit_depends_on_company_among_bad_rows_and_people_of_any_size():
    stack = [layers.Dense(101, "sigmoid"), layers.Dropout(0.1), layers.Dense(19)]
    rows = RNG.normal(size=(len(company.MIXED), 37)).astype("f")
    rows[[0, 40]], rows[[1, 50], 0] = np.nan, 99

    def loss(_, outputs):
        return tf.sin(1e7 * outputs)  # This turns an output's last digit into another gradient.

    def look_up(x):
        return x * tf.gather(tf.ones(2), tf.cast(x[:, :1] > 50, tf.int32) * 2)

    model = keras.Sequential([keras.Input((37,)), layers.Lambda(look_up, (37,)), *stack])
    assert_apart(model, loss, rows, ids=company.MIXED)


class Wrapping(keras.Model):
    def __init__(self, wrap):
        super().__init__()
        self.first, self.last, self.wrap = layers.Dense(4), layers.Dense(1), wrap

    def build(self, shape):
        self.first.build(shape)
        self.last.build((None, 4))

    def call(self, x):
        return self.last(self.wrap(lambda x: self.first(x))(x))


@pytest.mark.parametrize("wrap", [keras.remat, tf.recompute_grad])
def test_a_layer_whose_gradient_would_be_lost_is_refused_unless_it_is_frozen(wrap):
    model, data = Wrapping(wrap), (np.ones((3, 2), "f"), np.full((3, 1), 9, "f"))
    model.build((None, 2))
    with pytest.raises(ValueError, match=r"kernel' is used but gets no gradient"):
        sum_of(adapter.arrays(model), range(3), adapter.gradients(model, "mse", data))
    model.first.trainable = False
    assert sum_of(adapter.arrays(model), range(3), adapter.gradients(model, "mse", data)).all()


@pytest.mark.parametrize(
    "wrap", [lambda _: tf.ones_like, lambda f: lambda x: tf.stop_gradient(f(x))]
)
def test_a_layer_that_is_unused_or_cut_off_gets_zeros(wrap):
    model, data = Wrapping(wrap), (np.ones((3, 4), "f"), np.full((3, 1), 9, "f"))
    model.build((None, 4))
    total = sum_of(adapter.arrays(model), range(3), adapter.gradients(model, "mse", data))
    first, last = np.split(total, [model.first.count_params()])
    assert not first.any()
    assert last.all()


def test_float8_training_is_refused():
    model = keras.Sequential([keras.Input((1,)), layers.Dense(2)])
    model.layers[0].quantize("float8")
    with pytest.raises(ValueError, match="float8"):
        adapter.gradients(model, "mse", (LABELS, LABELS))


@pytest.mark.parametrize("dataset", [FEATURES, (FEATURES, LABELS[:5]), (1.0, 2.0)])
def test_a_dataset_of_another_form_is_refused(dataset):
    with pytest.raises(ValueError, match="dataset"):
        adapter.gradients(head(), LOSS, dataset)


def test_names_do_not_depend_on_what_the_process_built_before():
    def make():
        shared = layers.Dense(2, use_bias=False)
        inner = keras.Sequential([layers.Dense(2, use_bias=False, name="block_7"), shared])
        frozen = layers.Dense(2, trainable=False)
        last = [layers.Dense(2, use_bias=False) for _ in range(2)]
        return keras.Sequential([keras.Input((2,)), inner, shared, frozen, *last])

    first, second = make(), make()
    sent = adapter.arrays(first)
    layer_names = ["sequential/block_7", "sequential/dense", "dense_2", "dense_3"]
    assert list(sent) == [f"{name}/kernel" for name in layer_names]
    adapter.load(second, sent)
    assert flat(adapter.arrays(second)).tobytes() == flat(sent).tobytes()


def test_the_rounding_of_bfloat16_does_not_come_back_as_an_update():
    sent, model = adapter.arrays(head()), head(dtype="bfloat16")
    adapter.load(model, sent)
    model.layers[-1].bias.assign([1, 2, 3])
    assert (flat(adapter.arrays(model)) - flat(sent)).tolist() == [0] * 48 + [1, 2, 3]
    assert {array.dtype for array in adapter.arrays(model).values()} == {"float32"}
