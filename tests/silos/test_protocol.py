import math

import numpy as np
import pytest
from flwr.app import Message, MetricRecord, RecordDict
from flwr.common.serde import message_from_proto, message_to_proto
from flwr.supercore.inflatable.inflatable_object import get_all_nested_objects

from fl_dpftrl.silos import protocol
from fl_dpftrl.silos.protocol import MARK, Findings, Request, UnusableSumError
from fl_dpftrl.silos.sealing import Opener
from tests.silos.asking import OPENER, message_with, request_of

REQUEST = request_of(clipping_norm=1.0, most_units=10)


def sent(request=REQUEST):
    return message_with({"w": np.zeros(3)}, request.entries())


def over_the_wire(message):
    return message_from_proto(message_to_proto(message))


def test_a_request_crosses_the_wire_whole():
    request = request_of(["b", "a"], server_round=7, epsilon=math.inf, rehearsal=True)
    arrived = over_the_wire(sent(request))
    assert Request.of(arrived) == request
    assert arrived.content["config"]["server-round"] == 7


def test_a_request_of_another_version_is_refused():
    with pytest.raises(ValueError, match="same release"):
        Request.of(message_with({}, REQUEST.entries() | {MARK: 1}))


def test_opening_gives_every_bit_back():
    total = np.array([5e-324, -0.0, 1 / 3])
    reply = over_the_wire(protocol.write_sum(sent(), total))
    assert protocol.read_sum(reply.content, OPENER, 3).tobytes() == total.tobytes()


def test_only_the_key_of_the_request_opens_a_reply():
    total = np.full(64, 0.25)
    reply = protocol.write_sum(sent(), total)
    stored = message_to_proto(sent()).SerializeToString()
    stored += message_to_proto(reply).SerializeToString()
    assert total[:1].tobytes() not in stored
    with pytest.raises(UnusableSumError, match="not sealed"):
        protocol.read_sum(reply.content, Opener(), 64)


def test_two_replies_with_one_sum_share_no_object_that_flower_stores():
    def objects(reply):
        return set(get_all_nested_objects(reply))

    zeros = np.zeros(5 * 2**20 // 8 * 2 + 1)  # Two whole chunks, and a last one of one value.
    first, second = (objects(protocol.write_sum(sent(), zeros)) for _ in range(2))
    assert len(first) == 8
    assert not first & second
    first, second = (objects(protocol.write_rehearsal(sent(), Findings())) for _ in range(2))
    assert not first & second


def test_a_sum_outside_the_ball_is_projected_onto_it():
    assert protocol.within(np.array([300.0, 0.0, -400.0]), 10) == pytest.approx([6, 0, -8])


def edited(edit):
    reply = protocol.write_sum(sent(), np.ones(3))
    edit(reply.content)
    return reply


@pytest.mark.parametrize(
    ("reply", "reason"),
    [
        (Message(RecordDict({"arrays": sent().content["arrays"]}), reply_to=sent()), "not made by"),
        (Message(sent().content, reply_to=sent()), "not made by"),
        (protocol.write_rehearsal(sent(), Findings()), "not a sum"),
        (protocol.write_sum(sent(), np.ones(4)), "32 bytes"),
        (protocol.write_sum(sent(), np.array([1, np.nan, 1])), "not finite"),
        (protocol.write_sum(sent(), np.full(3, 1e300)), "not finite"),
        (edited(lambda c: c.update(metrics=MetricRecord({"num-examples": 5}))), "more or less"),
        (edited(lambda c: c.update(arrays=MetricRecord())), "more or less"),
        (edited(lambda c: c[MARK].update(header=b"short")), "not sealed"),
        (edited(lambda c: c[MARK].update(header=7)), "not sealed"),
        (edited(lambda c: c[MARK].update(version=[1])), "same release"),
    ],
)
def test_any_other_reply_is_refused_with_its_reason(reply, reason):
    with pytest.raises(UnusableSumError, match=reason):
        protocol.within(protocol.read_sum(reply.content, OPENER, 3), 10)


def test_a_rehearsal_crosses_the_wire_whole():
    found = Findings(errors=("a", "b"), unchanged=("w",))
    reply = over_the_wire(protocol.write_rehearsal(sent(), found))
    assert protocol.read_rehearsal(reply.content, OPENER) == found
