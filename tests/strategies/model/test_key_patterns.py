import numpy as np
import pytest

from tests.strategies.federation import Nodes, noiseless, record, reply, strategy_of, train, values

KEYS = ["base.0", "base.1.bias", "head", "w[0]", "w0", "x*", "xy"]


def after(update, **options):
    strategy = strategy_of(noiseless(), clipping_norm=100.0, **options)
    model = record(**dict.fromkeys(KEYS, np.ones(2)))
    return values(train(strategy, Nodes(2, lambda m: reply(m, update)), model).arrays)


@pytest.mark.parametrize(
    ("patterns", "named"),
    [(["base.*"], KEYS[:2]), (["*.bias", "head"], KEYS[1:3]), (["w[0]", "x*"], ["w[0]", "x*"])],
)
def test_patterns_name_keys_and_an_exact_key_names_itself_alone(patterns, named):
    assert [key for key, x in after(1, frozen_keys=patterns).items() if x[0] == 1] == named
    assert [key for key, x in after(-5, nonnegative_keys=patterns).items() if x[0] > 0] == named


def test_a_pattern_that_matches_nothing_is_refused_with_a_few_keys():
    model = record(**{f"layer.{i}": np.ones(1) for i in range(500)})
    with pytest.raises(ValueError, match=r"holds \['base\.\*'\].*496 more") as refusal:
        train(strategy_of(frozen_keys=["base.*"]), Nodes(4), model)
    assert len(str(refusal.value)) < 300
