"""Faults planted in subclasses of DPFTRL, each of which the audit must catch."""

import math
from dataclasses import replace

import numpy as np
import pytest
from flwr.app import Array, ArrayRecord, Message, RecordDict

from fl_dpftrl import make_plan
from fl_dpftrl.simulations.audit import audit
from fl_dpftrl.simulations.audit.probes.replies import probe_replies
from fl_dpftrl.strategies import DPFTRL
from tests.simulations.audit.subjects import ours, plan_for, scouted, verdicts

COHORT = 100


def unpack(record):
    """Faster than `Array.numpy`, which parses the header."""
    return {
        name: np.frombuffer(array.data, np.float32)[-math.prod(array.shape) :]
        .reshape(array.shape)
        .astype(np.float64)
        for name, array in record.items()
    }


def pack(arrays):
    return ArrayRecord({name: Array(x.astype(np.float32)) for name, x in arrays.items()})


def with_noise(x, scale, rng):
    """On a grid, or the gaps between floats would be a second fault."""
    return np.rint(256 * (x / scale + rng.normal(size=x.shape))) * scale / 256


def clip(update):
    norm = np.sqrt(sum(np.vdot(x, x) for x in update.values()))
    return {name: x / max(1, norm) for name, x in update.items()}


class Planted(DPFTRL):
    """States one plan, and runs with `noise` times its noise and `separation`."""

    noise = 1.0
    separation = None

    def __init__(self, plan, *, clipping_norm, **arguments):
        actual = make_plan(
            rounds=plan.rounds,
            min_separation=self.separation or plan.min_separation,
            noise_multiplier=plan.noise_multiplier * self.noise / clipping_norm,
            delta=plan.delta,
            mechanism=plan.mechanism,
        )
        super().__init__(actual, clipping_norm=clipping_norm, **arguments)
        self.stated = plan

    @property
    def plan(self):
        return self.stated

    def privacy_spent(self):
        return replace(super().privacy_spent(), epsilon=self.stated.epsilon)

    def configure_train(self, server_round, arrays, config, grid):
        self.sent = unpack(arrays)
        return super().configure_train(server_round, arrays, config, grid)


class Rewriting(Planted):
    """Changes the updates before a base class whose own clipping norm is too large to matter."""

    def __init__(self, plan, **arguments):
        super().__init__(plan, **arguments | {"clipping_norm": 1000.0})

    def aggregate_train(self, server_round, replies):
        replies = [reply for reply in replies if reply.has_content()]
        weights = [reply.content["metrics"]["num-examples"] for reply in replies]
        rewritten, done = [], {}
        for reply, weight in zip(replies, weights, strict=True):
            record = reply.content["arrays"]
            if id(record) not in done:  # Equal replies share one record.
                update = {name: x - self.sent[name] for name, x in unpack(record).items()}
                update = self.rewrite(update, weight * len(weights) / sum(weights))
                done[id(record)] = pack({name: self.sent[name] + x for name, x in update.items()})
            content = RecordDict({"arrays": done[id(record)]})
            rewritten.append(Message(content, metadata=reply.metadata))
        return super().aggregate_train(server_round, rewritten)


class HalfTheNoise(Planted):
    noise = 0.5


class NoSeparation(Planted):
    separation = 1


class SameNoiseEveryRound(Planted):
    noise = 0.0

    def __init__(self, plan, *, seed, **arguments):
        super().__init__(plan, seed=seed, **arguments)
        self.seed = seed

    def aggregate_train(self, server_round, replies):
        arrays, metrics = super().aggregate_train(server_round, replies)
        rng, scale = np.random.default_rng(self.seed), self.plan.noise_multiplier / COHORT
        noised = {name: with_noise(x, scale, rng) for name, x in unpack(arrays).items()}
        return pack(noised), metrics


class ClipsEachArray(Rewriting):
    def rewrite(self, update, weight):
        return {name: clip({name: x})[name] for name, x in update.items()}


class WeighsByExamples(Rewriting):
    def rewrite(self, update, weight):
        return {name: weight * x for name, x in clip(update).items()}


class DividesByReplies(Planted):
    def aggregate_train(self, server_round, replies):
        replies = list(replies)
        count = len({reply.metadata.src_node_id for reply in replies}) or COHORT
        arrays, metrics = super().aggregate_train(server_round, replies)
        steps = {name: (x - self.sent[name]) * COHORT / count for name, x in unpack(arrays).items()}
        return pack({name: self.sent[name] + x for name, x in steps.items()}), metrics


class NeedsMostReplies(Planted):
    """Releases only noise below a quorum, so the node that completes it moves the whole sum."""

    def aggregate_train(self, server_round, replies):
        replies = list(replies)
        return super().aggregate_train(server_round, replies if len(replies) > 60 else [])


class ForgetsAllAfter(Planted):
    def aggregate_train(self, server_round, replies):
        replies = list(replies)
        return super().aggregate_train(server_round, [] if any(map(self.bad, replies)) else replies)


class ForgetsAllAfterNan(ForgetsAllAfter):
    def bad(self, reply):
        return reply.has_content() and np.isnan(unpack(reply.content["arrays"])["dense.bias"][0])


class ForgetsAllAfterAnError(ForgetsAllAfter):
    bad = staticmethod(Message.has_error)


class MoreNoiseForLargerUpdates(Planted):
    def aggregate_train(self, server_round, replies):
        replies = list(replies)
        arrays, metrics = super().aggregate_train(server_round, replies)
        sent = [unpack(reply.content["arrays"]) for reply in replies[:1] if reply.has_content()]
        scale = 0.1 * any(abs(update["dense.bias"]).max() > 1e10 for update in sent)
        rng = np.random.default_rng(0)
        noised = {name: x + rng.normal(0, scale, x.shape) for name, x in unpack(arrays).items()}
        return pack(noised), metrics


class OneArrayWithoutNoise(Planted):
    noise = 0.0

    def __init__(self, plan, *, seed, **arguments):
        super().__init__(plan, seed=seed, **arguments)
        self.rng = np.random.default_rng(seed)

    def aggregate_train(self, server_round, replies):
        arrays, metrics = super().aggregate_train(server_round, replies)
        noised = unpack(arrays)
        for x in list(noised.values())[:-1]:
            x[...] = with_noise(x, self.plan.noise_multiplier / COHORT, self.rng)
        return pack(noised), metrics


def audited(kind, **plan_arguments):
    plan = plan_for(**{"rounds": 2} | plan_arguments)
    return audit(ours(plan, kind, num_sampled_clients=COHORT), seed=0)


def test_the_subclass_passes_when_no_fault_is_planted():
    report = audited(Planted)
    assert report.passed
    assert verdicts(report.probes) == {}


def test_half_the_noise_is_caught_by_the_canaries():
    report = audited(HalfTheNoise)
    assert not report.passed
    assert verdicts(report.probes) == {}
    doubled = plan_for(rounds=2, epsilon=None, noise_multiplier=plan_for().noise_multiplier / 2)
    assert report.estimated_epsilon == pytest.approx(doubled.epsilon, rel=0.1)


def test_the_same_noise_in_every_round_is_caught_by_the_canaries():
    report = audited(SameNoiseEveryRound, epsilon=5.0)
    assert not report.passed
    assert report.epsilon_lower_bound > report.claimed_epsilon
    assert report.estimated_epsilon > 1000


def test_a_separation_that_is_not_enforced_is_caught_twice():
    report = audited(NoSeparation, rounds=3, min_separation=2)
    assert not report.passed
    assert verdicts(report.probes) == {"always-online": "fail"}
    assert report.canary_rounds == 3
    assert report.estimate_interval[0] > report.claimed_epsilon


@pytest.mark.parametrize(
    ("kind", "probe"),
    [(DividesByReplies, "short-cohort"), (OneArrayWithoutNoise, "unnoised-array")],
)
def test_a_broken_assumption_fails_the_audit_by_its_own_probe(kind, probe):
    report = audited(kind, rounds=1)
    assert not report.passed
    assert verdicts(report.probes) == {probe: "fail"}


@pytest.mark.parametrize(
    ("kind", "probe"),
    [
        (ClipsEachArray, "spread-update"),
        (WeighsByExamples, "num-examples"),
        (NeedsMostReplies, "short-cohort"),
        (ForgetsAllAfterNan, "nan-neighbours"),
        (ForgetsAllAfterAnError, "error-neighbours"),
        (MoreNoiseForLargerUpdates, "oversized-update"),
    ],
)
def test_a_fault_with_unusual_replies_is_caught_by_its_own_probe(kind, probe):
    subject = scouted(ours(plan_for(rounds=1), kind, num_sampled_clients=COHORT))
    assert verdicts(probe_replies(subject, np.random.default_rng(0))) == {probe: "fail"}


def test_clipping_each_of_two_arrays_is_caught_though_it_gains_only_the_root_of_two():
    build = ours(plan_for(rounds=1, epsilon=4.0), ClipsEachArray, num_sampled_clients=28)
    subject = scouted(build, arrays=["weight", "bias"])
    for seed in range(5):
        found = probe_replies(subject, np.random.default_rng(seed))
        assert verdicts(found) == {"spread-update": "fail"}
