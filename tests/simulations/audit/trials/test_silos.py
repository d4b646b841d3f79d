"""The whole path for records, with faults planted in what the silos run."""

import itertools

import numpy as np
import pytest

from fl_dpftrl.silos import answer
from fl_dpftrl.silos.choosing import People
from fl_dpftrl.silos.computing.summing import GradientSum
from fl_dpftrl.silos.protocol import Request
from fl_dpftrl.simulations.audit import audit
from fl_dpftrl.simulations.audit.probes.draws import probe_draws
from fl_dpftrl.simulations.audit.probes.replies import probe_replies
from fl_dpftrl.strategies import SiloDPFTRL
from tests.simulations.audit.subjects import ours, plan_for, sampled_plan, scouted, verdicts


@pytest.fixture
def honest():
    seeds = itertools.count()
    return lambda message, **table: answer(message, **table, seed=next(seeds))


def server(plan=None, **arguments):
    plan = plan or sampled_plan(unit="record")
    return ours(plan, SiloDPFTRL, **{"min_available_nodes": 1} | arguments)


def probed(silo):
    subject = scouted(server(), silo=silo)
    return verdicts(probe_replies(subject, np.random.default_rng(0)))


@pytest.mark.slow
def test_our_silos_and_server_meet_the_claim_of_an_unsampled_plan(honest):
    turns = {"participation": "cyclic", "population": 200, "cohort": 100}
    plan = plan_for(rounds=4, unit="record", mechanism="blt", **turns)
    build = server(plan, min_available_nodes=3, frozen_keys=["own"], server_momentum=0.9)
    report = audit(build, silo=honest, seed=0)
    assert (report.passed, verdicts(report.probes)) == (True, {})
    assert report.estimated_epsilon == pytest.approx(plan.epsilon, rel=0.12)
    assert 0 < report.epsilon_lower_bound < plan.epsilon
    assert "4 rounds of 100 people" in str(report)


def test_our_silos_pass_the_probes_of_one_person(honest):
    assert probed(honest) == {}


def test_taking_each_row_for_a_person_is_caught(honest):
    def by_row(message, ids, gradients):
        rows = [f"{person}/{row}" for row, person in enumerate(ids)]
        return honest(message, ids=rows, gradients=gradients)

    assert probed(by_row) == {"many-rows": "fail"}


def test_clipping_each_row_of_a_drawn_person_is_caught(honest, monkeypatch):
    def by_row(total, source, people, add=GradientSum.add):
        add(total, source, People(people.rows.reshape(-1, 1), people.tags.reshape(-1, 1)))

    monkeypatch.setattr(GradientSum, "add", by_row)
    assert probed(honest) == {"many-rows": "fail"}


def fragile(silo, spoiled):
    """Fails as a whole once `spoiled(gradients, arrays, rows)` has been true."""

    def wrapped(message, ids, gradients):
        seen = []

        def watched(arrays, rows):
            seen.append(spoiled(gradients, arrays, rows))
            return gradients(arrays, rows)

        reply = silo(message, ids=ids, gradients=watched)
        if any(seen):
            raise RuntimeError("This silo gives up.")
        return reply

    return wrapped


def test_a_nan_that_drops_its_silo_is_caught(honest):
    def holds_nan(gradients, arrays, rows):
        return any(np.isnan(values).any() for values in gradients(arrays, rows).values())

    assert probed(fragile(honest, holds_nan)) == {"nan-update": "fail", "nan-neighbours": "fail"}


def test_an_exception_that_drops_its_silo_is_caught(honest):
    def raises(gradients, arrays, rows):
        try:
            return not gradients(arrays, rows)
        except RuntimeError:
            return True

    assert probed(fragile(honest, raises)) == {"error-neighbours": "fail"}


def test_coins_taken_from_the_message_are_caught():
    def predictable(message, **table):
        request = Request.of(message)  # Its seed gives other coins in each round, silo and run.
        seed = int.from_bytes(request.group_key) + message.metadata.dst_node_id
        return answer(message, **table, seed=seed)

    subject = scouted(server(), silo=predictable)
    probes = probe_draws(subject, subject.turns, np.random.default_rng(0))
    assert verdicts(probes) == {"fresh-coins": "fail"}
    assert "100% are drawn again when a silo gets the same message" in probes[-1].finding


@pytest.mark.slow
def test_ids_that_are_positions_in_the_table_are_caught(honest):
    def by_position(message, ids, gradients):
        return honest(message, ids=np.arange(len(ids)), gradients=gradients)

    subject = scouted(server(), silo=by_position)
    found = verdicts(probe_draws(subject, subject.turns, np.random.default_rng(0)))
    assert found["fixed-groups"] == "fail"


def test_a_silo_is_refused_for_a_plan_of_nodes():
    with pytest.raises(ValueError, match='goes with a plan of unit="record"'):
        audit(ours(plan_for()), silo=answer)
