import math
import re
import tomllib

import numpy as np
import pytest
from flwr.common.config import flatten_dict

from fl_dpftrl.strategies import DPFTRL, AdaptiveClipping
from tests.strategies.federation import Nodes, learn, models_of, plan_of, record, strategy_of

CONFIG = {
    "safeguards": False,
    "num-server-rounds": 6,
    "epsilon": 2,
    "delta": 1e-5,
    "min-separation": 2,
    "mechanism": "blt",
    "clipping-norm": 1,
    "num-sampled-clients": 2,
}


def without(*keys):
    return {key: value for key, value in CONFIG.items() if key not in keys}


def test_the_keys_give_the_same_run_as_the_arguments():
    keys = {
        "server-momentum": 0.5,
        "noise-seed": 4,
        "target-quantile": 0.6,
        "frozen-keys": "a, b",
        "private-metrics.loss": "0, 5",
        "cohort-timeout": math.inf,
        "state-dir": "",
    }
    built = strategy_of(
        clipping_norm=AdaptiveClipping(initial=1, target_quantile=0.6),
        server_momentum=0.5,
        seed=4,
        frozen_keys=["a", "b"],
        private_metrics={"loss": (0, 5)},
    )
    model = record(a=[1.0], b=[2.0], w=np.zeros(3))
    np.testing.assert_array_equal(
        models_of(built_from(CONFIG | keys), Nodes(4, learn), model),
        models_of(built, Nodes(4, learn), model),
    )


def test_an_apps_own_keys_are_left_alone_and_its_seed_never_reaches_the_noise():
    names = "seed momentum learning-rate lr batch-size local-epochs fraction-evaluate data-dir beta"
    strategy = DPFTRL.from_run_config(table(CONFIG) | dict.fromkeys(names.split(), 1))
    assert strategy.statement() == strategy_of().statement()


def test_the_population_gives_the_separation():
    config = without("min-separation") | {"population": 6}
    assert built_from(config).plan.min_separation == 3


def test_a_saved_plan_stands_in_for_the_plans_keys(tmp_path):
    plan_of(6, 3).save(tmp_path / "plan.json")
    config = without("epsilon", "delta", "min-separation", "mechanism")
    config["plan"] = str(tmp_path / "plan.json")
    assert built_from(config).plan.min_separation == 3
    for key, value in [("epsilon", 1.0), ("num-server-rounds", 7)]:
        with pytest.raises(ValueError, match=f"saved plan.*{key}"):
            built_from(config | {key: value})


def test_overrides_win(tmp_path):
    strategy = built_from(CONFIG | {"state-dir": "other"}, state_dir=tmp_path)
    assert strategy.state_dir == tmp_path


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (CONFIG | {"state_dir": "x"}, "'state_dir'.* 'state-dir'"),
        (CONFIG | {"server-momentun": 0.9}, "'server-momentun'.* 'server-momentum'"),
        (CONFIG | {"Min-Seperation": 3}, "'Min-Seperation'.* 'min-separation'"),
        (CONFIG | {"private-metric.loss": "0, 1"}, "'private-metric.loss'.* 'private-metrics.'"),
        (without("delta") | {"detla": 1e-5}, "'detla'. Is 'delta' meant"),
        (without("delta"), "needs the key 'delta'"),
        (CONFIG | {"epsilon": "2"}, "'epsilon' must be a number"),
        (CONFIG | {"num-sampled-clients": 2.0}, "'num-sampled-clients' must be a whole number"),
        (CONFIG | {"num-server-rounds": True}, "'num-server-rounds' must be a whole number"),
        (CONFIG | {"release-client-metrics": "no"}, "'release-client-metrics' must be true or"),
        (CONFIG | {"private-metrics.loss": 5}, "'private-metrics.loss' must be a range"),
    ],
)
def test_a_misspelt_missing_or_mistyped_key_is_named(config, cause):
    with pytest.raises(ValueError, match=re.sub(r"'(?=\w)", "'dpftrl.", cause)):
        built_from(config)


def built_from(keys, **overrides):
    return DPFTRL.from_run_config(table(keys), **overrides)


def table(keys):
    return {f"dpftrl.{key}": value for key, value in keys.items()}


def test_with_a_table_of_its_own_every_other_key_is_left_alone():
    own = {"objective": "binary", "window": 0.5, "bands": "rgb", "tau": 5, "cohort": "2024"}
    own |= {"epsilon": 1e-8, "epsilons": 3, "private-metrics.x": 1, "state-dir": "elsewhere"}
    ours = table(CONFIG | {"private-metrics.loss": "0, 5", "min-usable-replies": 1})
    strategy = DPFTRL.from_run_config(own | ours)
    expected = strategy_of(private_metrics={"loss": (0, 5)}, min_usable_replies=1)
    assert (strategy.statement(), strategy.state_dir) == (expected.statement(), None)


def test_the_table_takes_cohort_for_the_number_of_sampled_clients():
    keys = without("num-sampled-clients", "min-separation") | {"population": 12, "cohort": 3}
    assert DPFTRL.from_run_config(table(keys)).plan.min_separation == 4


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (CONFIG | {"eps": 3}, "no key 'dpftrl.eps'.*'dpftrl.epsilon' meant"),
        (CONFIG | {"cohort": 3}, "differ"),
        (CONFIG | {"delta": "small"}, "'dpftrl.delta' must be a number"),
        (without("delta"), "needs the key 'dpftrl.delta'"),
    ],
)
def test_a_mistake_in_the_table_is_named(keys, message):
    with pytest.raises(ValueError, match=message):
        DPFTRL.from_run_config(table(keys) | {"delta": 1e-5})


def test_keys_outside_a_table_are_refused_with_the_table_to_write():
    ours = CONFIG | {"private-metrics.loss": "0, 5", "cohort-timeout": math.inf}
    with pytest.raises(ValueError, match="no dpftrl table") as refused:
        DPFTRL.from_run_config(ours | {"fraction-evaluate": 0.5, "local-epochs": 1})
    written = tomllib.loads(str(refused.value).partition("\n\n")[2])
    assert flatten_dict(written["tool"]["flwr"]["app"]["config"]) == table(ours)
