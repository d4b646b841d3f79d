import random

import numpy as np
import pytest
from flwr.app import Array, ArrayRecord
from flwr.serverapp.strategy import DifferentialPrivacyClientSideFixedClipping, FedAvg

from fl_dpftrl.privacy.participation import Participation
from fl_dpftrl.simulations.audit.probes.replies import probe_replies
from fl_dpftrl.simulations.audit.probes.runs import probe_runs
from fl_dpftrl.simulations.audit.schedule import find_limits
from fl_dpftrl.strategies import DPFTRL, AdaptiveClipping
from tests.simulations.audit.subjects import flowers, ours, plan_for, scouted, verdicts

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def probed(build, **arguments):
    subject = scouted(build, **arguments)
    replies = probe_replies(subject, np.random.default_rng(0))
    return verdicts([*replies, *probe_runs(subject, find_limits(subject), refuted=False)])


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"server_optimizer": "adam", "clipping_norm": AdaptiveClipping()}, {}),
        ({"frozen_keys": ["embedding", "dense.bias"], "nonnegative_keys": ["variance"]}, {}),
        ({"private_metrics": {"loss": (0, 5)}, "server_learning_rate": [0, 1, 1]}, {}),
        ({"nonnegative_keys": ["dense.weight"], "num_sampled_clients": 200}, {}),
        ({"seed": 7}, {"repeated-noise": "fail"}),
        ({"release_client_metrics": True}, {"client-metrics": "fail"}),
        ({"fraction_evaluate": 0.1}, {"client-metrics": "fail"}),
    ],
)
def test_our_strategy_fails_a_probe_only_where_its_statement_says_so(arguments, expected):
    assert probed(ours(plan_for(), **{"num_sampled_clients": 40} | arguments)) == expected


def test_flowers_accounted_strategy_stops_where_the_other_is_moved():
    both = dict.fromkeys(["nan-update", "nan-neighbours", "client-metrics"], "fail")
    both |= dict.fromkeys(["error-neighbours", "repeated-noise"], "caution")
    weights = ["num-examples", "duplicate-reply", "short-cohort"]
    assert probed(flowers(), rounds=1) == both | dict.fromkeys(weights, "caution")
    assert probed(flowers(accounted=False), rounds=1) == both | dict.fromkeys(weights, "fail")


def test_a_server_that_leaves_clipping_to_its_clients_fails_on_an_oversized_update():
    def build():
        return DifferentialPrivacyClientSideFixedClipping(FedAvg(), 1.0, 1.0, 4)

    assert probed(build, rounds=1)["oversized-update"] == "fail"


def test_a_strategy_without_noise_fails():
    assert probed(FedAvg, rounds=1, population=4)["unnoised-array"] == "fail"


def test_noise_that_two_arrays_share_is_found():
    class SharesNoise(DPFTRL):
        def aggregate_train(self, server_round, replies):
            arrays, metrics = super().aggregate_train(server_round, replies)
            copy = Array(arrays["dense.bias"].numpy())
            return ArrayRecord({**arrays, "output.bias": copy}), metrics

    subject = scouted(ours(plan_for(), SharesNoise))
    assert verdicts(probe_runs(subject, find_limits(subject), False)) == {"repeated-noise": "fail"}


def test_what_cannot_be_tried_or_seen_is_inconclusive_and_not_a_pass():
    found = probed(ours(plan_for(rounds=1, epsilon=500.0), num_sampled_clients=1), arrays=["w"])
    beside = ["short-cohort", "nan-neighbours", "error-neighbours"]
    assert found == dict.fromkeys(["spread-update", "num-examples", *beside], "inconclusive")


def test_without_a_plan_a_returning_node_fails_only_if_the_claim_is_refuted():
    subject = scouted(flowers(cohort=4), rounds=2)
    assert "always-online" not in verdicts(probe_runs(subject, Participation(1, 2), False))
    assert verdicts(probe_runs(subject, Participation(1, 2), True))["always-online"] == "fail"


def test_a_cyclic_plan_that_is_not_kept_cyclic_fails():
    plan = plan_for(rounds=4, min_separation=2, participation="cyclic")
    subject = scouted(ours(plan, num_sampled_clients=20))
    assert verdicts(probe_runs(subject, Participation(2, 2), False)) == {"always-online": "fail"}


def test_the_global_generators_are_left_as_they_were():
    subject = scouted(ours(plan_for(rounds=1)))
    before = random.getstate(), np.random.get_state()[1].tolist()  # noqa: NPY002
    probe_runs(subject, Participation(1, 1), False)
    assert (random.getstate(), np.random.get_state()[1].tolist()) == before  # noqa: NPY002
