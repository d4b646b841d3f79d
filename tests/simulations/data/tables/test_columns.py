import numpy as np
import pytest

from tests.simulations.data.federations import all_features, first_features, nodes, noted, table


def test_users_are_compared_as_a_silo_compares_ids(load):
    users = ["007", "7", "7.0", "NA", "p7", "P7", "p7 ", "none", "NULL"]
    federation = load(table(x=range(9), user=users), user_column="user")
    groups = [*nodes(federation), federation.test.features]
    assert sorted(group[:, 0].tolist() for group in groups) == [[0, 1, 2], [4, 6], [5], [7]]
    assert noted(federation, "several spellings")
    assert noted(federation, "separate users")
    assert noted(federation, "Rows without a user ('NA', 'NULL') were left out: 2")
    assert noted(federation, "The user 'none' counts as a user")


def test_a_silo_may_be_called_na(load):
    federation = load(table(x=range(20), site=["NA", "EU"] * 10), silo_column="site")
    assert federation.population == 2
    assert noted(federation, "The silo 'NA' counts as a silo")


def test_labels_that_look_missing_are_classes(load):
    federation = load(table(x=range(4), label=["NA", "EU", "None", "NA"]))
    assert federation.classes == ("EU", "NA", "None")
    assert noted(federation, "The label 'NA' counts as a label")


def test_numbered_classes_are_in_numeric_order(load):
    federation = load(table(x=[10, 2, -1, 10, 2], label=[10, 2, -1, 10, 2]))
    assert federation.classes == ("-1", "2", "10")
    for part in (federation.train, federation.test):
        assert [int(federation.classes[k]) for k in part.labels] == part.features[:, 0].tolist()


@pytest.mark.parametrize("pair", [("yes", "Yes"), ("yes", "yes."), ("1", "1.0"), ("7", "007")])
def test_one_label_spelled_two_ways_is_refused_unless_declared(load, pair):
    text = table(x=range(3), label=[pair[0], "no", pair[1]])
    with pytest.raises(ValueError, match=r"row 4, column 'label': .* looks like .* in row 2"):
        load(text)
    assert len(load(text, text_columns=["label"]).classes) == 3


def test_letters_keep_their_case_and_accents_their_meaning(load):
    text = table(x=range(4), label=["a", "A", "caf\u00e9", "cafe\u0301"])
    assert load(text).classes == ("A", "a", "café")


@pytest.mark.parametrize(
    ("labels", "message"),
    [([1] * 30, "at least two classes"), (np.arange(30) / 4, "30 labels in 30 rows")],
)
def test_a_column_that_holds_no_classes_is_refused(load, labels, message):
    with pytest.raises(ValueError, match=message):
        load(table(x=range(30), label=labels))


def test_missing_numbers_are_flagged_and_noted(load):
    federation = load(table(x=[5, "", "NA", 0, "n/a"]))
    assert sorted(all_features(federation).tolist()) == [[0, 0], [0, 1], [0, 1], [0, 1], [5, 0]]
    assert noted(federation, "Missing numbers (3)")


def test_standard_scaling_learns_from_the_training_rows_alone_and_says_so(load):
    text = table(x=[10**12 + index**2 for index in range(50)], constant=[0.1] * 50)
    federation = load(text, scaling="standard")
    plain = load(table(x=[index**2 for index in range(50)]))
    seen = plain.train.features[:, 0]
    expected = (all_features(plain)[:, 0] - seen.mean()) / seen.std()
    np.testing.assert_allclose(all_features(federation)[:, 0], expected, atol=1e-5)
    assert not all_features(federation)[:, 1].any()
    assert noted(federation, "deviations, which is outside the guarantee")


def test_log_scaling_is_the_stated_formula(load):
    federation = load(table(x=[-9, 0, 99]), scaling="log")
    np.testing.assert_allclose(first_features(federation), [-np.log(10), 0, np.log(100)], 1e-6)


@pytest.mark.parametrize(("scaling", "changed"), [("log", 1), ("none", 1), ("standard", 20)])
def test_without_standard_scaling_a_row_affects_no_other(load, scaling, changed):
    before, after = (
        all_features(load(table(x=[x, *range(19)], note=[word, *"ab" * 9, "c"]), scaling=scaling))
        for x, word in ((1, "a"), (1000, "a secret word"))
    )
    assert (before != after).any(axis=1).sum() == changed


def test_the_classes_and_the_lack_of_users_are_noted_as_not_covered(load):
    text = table(x=range(4), user="aabb")
    assert noted(load(text), "The set of 2 classes")
    assert noted(load(text), "a person with rows on several nodes is not covered")
    assert not noted(load(text, user_column="user"), "several nodes")


def test_text_is_a_bag_of_words_of_length_one(load):
    cells = ["Red fox", "fox  RED", "red", "A+", "A-", ""]
    features = all_features(load(table(x=range(6), note=cells)))
    words = features[features[:, 0].argsort(), 1:]
    half = 0.5**0.5
    expected = [
        [1, 1, half, 0, 0, 0],
        [1, 1, half, 0, 0, 0],
        [half, half, 1, 0, 0, 0],
        [0, 0, 0, 1, 0.5, 0],
        [0, 0, 0, 0.5, 1, 0],
        [0, 0, 0, 0, 0, 0],
    ]
    np.testing.assert_allclose(words @ words.T, expected, atol=1e-6)


def test_a_word_is_another_feature_in_another_column(load):
    one, other = all_features(load(table(a=["yes", "no"], b=["no", "yes"]), text_features=4096))
    assert one.shape == (4096,)
    assert one @ other == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"user_column": "person"}, "no column 'person'. Set user_column to one of 'x', 'label'"),
        ({"ignore_columns": ["y"]}, "no column 'y'. Set ignore_columns"),
        ({"user_column": "Label"}, "both 'label'"),
        ({"user_column": "x"}, "no column left"),
    ],
)
def test_a_wrong_column_option_is_named(load, options, message):
    with pytest.raises(ValueError, match=message):
        load(table(x=range(4)), **options)
