"""What Flower's network does to a consortium: lost messages, dead ids and nodes that hang."""

import time

import pytest
from flwr.app import Error, Message

from fl_dpftrl.strategies.collectors.consortium import pace
from fl_dpftrl.strategies.storage.public import read_status
from tests.consortium.members import Members, is_greeting, plan_of, round_asked
from tests.strategies.federation import zeros

PLAN = plan_of(rounds=3)


class Clock:
    """Time passes only in sleep. `events` happen once it has reached their second."""

    def __init__(self):
        self.now, self.events = 0.0, {}

    def sleep(self, seconds):
        self.now += max(seconds, 2.0)
        for second in [second for second in self.events if second <= self.now]:
            self.events.pop(second)()


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(time, "monotonic", lambda: clock.now)
    monkeypatch.setattr(time, "sleep", clock.sleep)
    return clock


@pytest.fixture
def members(tmp_path):
    return Members(tmp_path)


def run(members, timeout=3600, **options):
    """With the default waits."""
    strategy = members.strategy(PLAN, cohort_timeout=60, full_cohort_timeout=10, **options)
    strategy.start(members, zeros(), timeout=timeout)


def once(members, happens, instead):
    def answer(message):
        if happens(message) and message.metadata.dst_node_id == 11:
            members.answer = members.reply
            return instead(message)
        return members.reply(message)

    members.answer = answer


def dies(members, message):
    members.node_ids.remove(11)
    return Message(Error(5, "Node Unavailable"), reply_to=message)


@pytest.mark.parametrize("lost", [is_greeting, lambda message: round_asked(message) == 2])
def test_a_message_that_nobody_misses_is_sent_again_long_before_the_timeout(
    members, clock, caplog, lost
):
    once(members, lost, lambda _: None)
    run(members)
    assert "No answer from s1 in 90 s" in caplog.text
    assert clock.now < 100
    assert "void" not in caplog.text
    assert len(members.rounds_of(11)) == len(members.rounds_of(10)) + 1


def test_a_silo_that_is_always_slow_is_soon_asked_only_once(members, clock):
    def pull_messages(message_ids):
        for message in list(members._pushed):
            slow = message.metadata.dst_node_id == 11 and round_asked(message)
            due = sent.setdefault(message.metadata.message_id, clock.now + 100 * bool(slow))
            if due <= clock.now and message.metadata.message_id in message_ids:
                members._pushed.remove(message)
                yield members.reply(message)

    sent, members.pull_messages = {}, pull_messages
    run(members)
    assert pace.FIRST_WAIT < 100
    assert [round_asked(message) for message in members._pushed] == [1]  # The one given up on.


def test_a_killed_silo_is_awaited_by_name_for_as_long_as_a_restart_takes(
    members, clock, caplog, tmp_path
):
    def restart():
        awaited.append(read_status(tmp_path / "state")["waiting"])
        members.node_ids.append(11)

    awaited, clock.events[40] = [], restart
    once(members, lambda message: round_asked(message) == 2, lambda m: dies(members, m))
    run(members, state_dir=tmp_path / "state")
    assert awaited == ["for s1 to answer"]
    assert "Waiting to ask s1 again, for up to 60 s. 'Node Unavailable'" in caplog.text
    assert "void" not in caplog.text
    assert "counted as zero" not in caplog.text


def test_the_dead_id_of_a_restarted_silo_is_no_refusal_of_the_run(members, clock):
    def restarts(message):
        members.folders[77] = members.folders[11]
        members.node_ids.append(77)
        return dies(members, message)

    once(members, is_greeting, restarts)
    run(members)
    assert members.rounds_of(77) == [1, 1, 2, 3, 3]


def test_a_resumed_round_waits_for_a_silo_that_reconnects_late(members, clock, caplog, tmp_path):
    def stop(message):
        raise KeyboardInterrupt

    once(members, lambda message: round_asked(message) == 2, stop)
    with pytest.raises(KeyboardInterrupt):
        run(members, state_dir=tmp_path / "state")
    members.node_ids.remove(12)
    clock.events[40] = lambda: members.node_ids.append(12)
    run(members, state_dir=tmp_path / "state")
    assert "Waiting to ask s2 again" in caplog.text
    assert "void" not in caplog.text


def test_a_silo_that_hangs_costs_one_timeout_and_one_round(members, clock, caplog):
    def answer(message):
        hangs = message.metadata.dst_node_id == 11 and message.content["config"]["server-round"] > 1
        return None if hangs else members.reply(message)

    members.answer = answer
    run(members, timeout=1000)
    assert caplog.text.count("is void") == 1
    assert 1000 < clock.now < 1300  # With the wait for its return, and the farewell.
