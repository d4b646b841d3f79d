import inspect

import numpy as np
import pytest

from fl_dpftrl import Plan, make_plan
from fl_dpftrl.strategies import DPFTRL, LegacyDPFTRL, SecAggDPFTRL, SiloDPFTRL
from tests.strategies.federation import Nodes, learn, models_of, plan_of, strategy_of, train

SIZED = make_plan(rounds=6, population=6, cohort=3, epsilon=2.0, delta=1e-5, mechanism="blt")


@pytest.mark.parametrize("kind", [DPFTRL, SiloDPFTRL, LegacyDPFTRL, SecAggDPFTRL])
def test_a_strategy_has_one_base_of_ours_and_the_same_defaults_as_the_others(kind):
    assert sum(base.__module__.startswith("fl_dpftrl") for base in kind.__mro__[1:]) == 1
    own, usual = (inspect.signature(each).parameters for each in (kind, DPFTRL))
    differing = {
        name for name in own.keys() & usual.keys() if own[name].default != usual[name].default
    }
    assert differing == ({"min_usable_replies"} if kind is SiloDPFTRL else set())


def test_a_subclass_can_override_flowers_methods():
    class Slower(DPFTRL):
        def configure_train(self, server_round, arrays, config, grid):
            config["rate"] = 1 / server_round
            return super().configure_train(server_round, arrays, config, grid)

    def answer(message):
        rates.add(message.content["config"]["rate"])
        return learn(message)

    rates = set()
    train(strategy_of(kind=Slower), Nodes(4, answer), num_rounds=2)
    assert rates == {1, 0.5}


def test_a_plan_with_a_cohort_needs_no_number_of_clients(tmp_path):
    SIZED.save(tmp_path / "plan.json")
    given = strategy_of(num_sampled_clients=3, seed=0, safeguards=True)
    expected = models_of(given, Nodes(6, learn))
    for plan in (SIZED, Plan.load(tmp_path / "plan.json")):
        strategy = DPFTRL(plan, clipping_norm=1.0, seed=0)
        np.testing.assert_array_equal(models_of(strategy, Nodes(6, learn)), expected)


def test_a_run_whose_stored_plan_has_no_cohort_resumes_with_its_own_divisor(tmp_path):
    assert (plan_of(), plan_of().cohort) == (SIZED, None)
    train(strategy_of(seed=0, state_dir=tmp_path), Nodes(6, learn), num_rounds=2)
    with pytest.raises(ValueError, match="num_sampled_clients was 2"):
        train(strategy_of(SIZED, num_sampled_clients=3, seed=0, state_dir=tmp_path), Nodes(6))
    resumed = DPFTRL(SIZED, clipping_norm=1.0, seed=0, state_dir=tmp_path)
    expected = models_of(strategy_of(seed=0), Nodes(6, learn))[2:]
    np.testing.assert_array_equal(models_of(resumed, Nodes(6, learn)), expected)
