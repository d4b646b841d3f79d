"""One node moves the sum by at most one clipping norm, and a bad reply moves it not at all."""

import io
import tracemalloc

import numpy as np
import pytest
from flwr.app import Array, ArrayRecord, Error, Message, Metadata, MetricRecord, RecordDict
from hypothesis import given, settings
from hypothesis import strategies as st

from fl_dpftrl.strategies import AdaptiveClipping
from fl_dpftrl.strategies.model.layout import Layout
from tests.strategies.federation import (
    Nodes,
    configure,
    flat,
    learn,
    noiseless,
    plan_of,
    record,
    reply,
    reply_with,
    strategy_of,
    train,
    values,
    zeros,
)

MODEL = record(a=np.zeros((2, 3), np.float32), b=np.zeros(3, np.float32), scalar=np.float32(0))


def sum_of(*answers, cohort=None, **options):
    """The sum that one noiseless round saw, when node i's reply comes from answers[i]."""
    cohort = cohort or len(answers)
    grid = Nodes(len(answers), lambda m: answers[m.metadata.dst_node_id - 10](m))
    strategy = strategy_of(noiseless(), num_sampled_clients=cohort, **options)
    return flat(train(strategy, grid, MODEL).arrays).astype(float) * cohort


def honest(message):
    return reply(message, 0.125)


def changed(**arrays):
    """An honest reply with some arrays replaced, or removed by None."""

    def answer(message):
        sent = dict(honest(message).content["arrays"]) | arrays
        kept = {
            k: a if isinstance(a, Array) else Array(a) for k, a in sent.items() if a is not None
        }
        return reply_with(message, ArrayRecord(kept))

    return answer


def raw(data):
    return Array("float32", (3,), "numpy.ndarray", data)


def saved(array):
    np.save(file := io.BytesIO(), array, allow_pickle=True)
    return file.getvalue()


def header_only(shape):
    header = {"descr": "<f4", "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file := io.BytesIO(), header)
    return file.getvalue() + bytes(12)


def readdressed(message, **fields):
    answer = honest(message)
    names = "run_id message_id src_node_id dst_node_id reply_to_message_id group_id created_at ttl"
    metadata = {name: getattr(answer.metadata, name) for name in names.split()} | fields
    return Message(content=answer.content, metadata=Metadata(message_type="train", **metadata))


def header_of(text):
    return b"\x93NUMPY\x01\x00" + len(text).to_bytes(2, "little") + text.encode() + bytes(12)


UNPRINTABLE = "0x" + "f" * 4000
SIGNALLING_NAN = np.full(3, 0x7FA00000, np.uint32).view(np.float32)
ONES = np.ones(3, np.float32)
UNUSABLE = {
    "missing": lambda m: None,
    "error": lambda m: Message(Error(1, "out of memory"), reply_to=m),
    "nan": changed(b=np.array([1, np.nan, 1], np.float32)),
    "infinity": changed(scalar=np.array(np.inf, np.float32)),
    "missing key": changed(b=None),
    "extra key": changed(c=ONES),
    "shape that broadcasts": changed(a=ONES),
    "transposed": changed(a=np.ones((3, 2), np.float32)),
    "integers": changed(b=np.ones(3, np.int32)),
    "complex": changed(b=np.ones(3, np.complex64)),
    "text": changed(b=np.array(["1", "2", "3"])),
    "object array": changed(b=raw(saved(np.array([1.0, None, 3.0], object)))),
    "truncated": changed(b=raw(saved(ONES)[:-1])),
    "too long": changed(b=raw(saved(ONES) + bytes(4))),
    "cut in the header": changed(b=raw(saved(ONES)[:40])),
    "empty": changed(b=raw(b"")),
    "huge shape": changed(b=raw(header_only((2**40, 2**20)))),
    "unprintable shape": changed(
        b=raw(header_of(f"{{'descr': '<f4', 'fortran_order': False, 'shape': ({UNPRINTABLE},)}}"))
    ),
    "signalling nan": changed(b=SIGNALLING_NAN, scalar=np.array(0.0)),
    "no arrays": lambda m: Message(RecordDict({"metrics": MetricRecord()}), reply_to=m),
    "two records": lambda m: Message(
        RecordDict(dict.fromkeys("xy", honest(m).content["arrays"])), reply_to=m
    ),
    "node not asked": lambda m: readdressed(m, src_node_id=999),
    "old round": lambda m: readdressed(m, group_id="old"),
    "other message": lambda m: readdressed(m, reply_to_message_id="other"),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", UNUSABLE)
def test_an_unusable_reply_counts_as_zero_and_the_round_goes_on(kind):
    np.testing.assert_allclose(sum_of(UNUSABLE[kind], honest), 0.125)


@pytest.mark.parametrize("size", [1.0, 1e20, 3e38])
def test_the_whole_update_is_clipped_jointly_with_its_scalars(size):
    np.testing.assert_allclose(sum_of(lambda m: reply(m, size)), 10**-0.5, rtol=1e-5)
    assert sum_of(lambda m: reply(m, {"scalar": size}))[-1] == pytest.approx(1, rel=1e-5)


def test_an_all_zero_update_is_an_ordinary_update():
    np.testing.assert_allclose(sum_of(reply, honest), 0.125)


def test_num_examples_gives_no_weight():
    heavy = sum_of(lambda m: reply(m, 0.25, **{"num-examples": 10**9}), *[reply] * 19)
    np.testing.assert_allclose(heavy, 0.25, rtol=1e-6)


def test_the_divisor_is_the_planned_cohort_when_few_answer_or_few_are_asked():
    np.testing.assert_allclose(sum_of(honest, honest, *[lambda m: None] * 18), 0.25, rtol=1e-6)
    np.testing.assert_allclose(sum_of(honest, honest, cohort=4, min_available_nodes=2), 0.25)


def test_only_the_first_reply_to_a_message_counts():
    np.testing.assert_allclose(sum_of(lambda m: [honest(m), reply(m, 0.25), honest(m)]), 0.125)
    assert not sum_of(lambda m: [reply(m, np.nan), honest(m)]).any()


def test_arrays_are_matched_by_key_under_any_record_name_and_in_any_float_type_or_order():
    a = np.arange(6).reshape(2, 3) / 32
    arrays = record(scalar=np.float16(0.5), b=np.full(3, 0.25, ">f8"), a=np.asfortranarray(a))
    total = sum_of(lambda m: Message(RecordDict({"my model": arrays}), reply_to=m))
    np.testing.assert_allclose(total, [*a.ravel(), 0.25, 0.25, 0.25, 0.5])


@pytest.mark.parametrize("fortran_order", [False, True])
def test_a_float_type_with_fields_is_read_as_the_plain_type(fortran_order):
    """Numba raises on such a type, and may go on raising for honest replies."""
    descr = ("<f4", [("a", "<i4")])
    header = repr({"descr": descr, "fortran_order": fortran_order, "shape": (3,)})
    (piece,) = Layout(record(b=ONES)).read({"b": raw(header_of(header))})
    assert (piece.dtype, piece.dtype.fields) == (np.float32, None)


def test_replies_and_the_callers_arrays_are_left_as_they_were():
    strategy, grid, model = strategy_of(), Nodes(4), zeros()
    replies = [reply(message, 7.0) for message in configure(strategy, grid, model)]
    strategy.aggregate_train(1, replies)
    assert [flat(r.content["arrays"]).tolist() for r in replies] == [[7.0] * 4] * 2
    assert not flat(model).any()


def test_with_a_seed_the_model_does_not_depend_on_the_order_of_the_replies():
    def run(order):
        strategy, grid = strategy_of(num_sampled_clients=5, server_momentum=0.5, seed=1), Nodes(12)
        for t in range(1, 7):
            strategy.aggregate_train(t, [learn(m) for m in configure(strategy, grid)][::order])
        return values(strategy.arrays)["w"]

    np.testing.assert_allclose(run(1), run(-1), rtol=1e-12)


def mangled(position, junk, size):
    data = saved(np.full(3, size, np.float32))
    return changed(b=raw(data[:position] + junk + data[position + len(junk) :]))


HOSTILE = st.one_of(
    st.sampled_from(list(UNUSABLE.values())),
    st.builds(lambda size: lambda m: reply(m, size), st.floats(width=32)),
    st.builds(mangled, st.integers(0, 140), st.binary(max_size=8), st.floats(width=32)),
    st.builds(lambda data: changed(b=raw(data)), st.binary(max_size=200)),
)


@settings(max_examples=250)
@given(
    st.lists(HOSTILE, min_size=1, max_size=4),
    st.sampled_from([1.0, AdaptiveClipping(initial=1.0)]),
)
def test_whatever_a_node_sends_it_moves_the_sum_by_at_most_one_norm(answers, norm):
    def hostile(message):
        return list(filter(None, (answer(message) for answer in answers)))

    tracemalloc.start()
    moved = sum_of(hostile, honest, clipping_norm=norm) - 0.125
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert np.linalg.norm(moved) <= 1 + 1e-6
    assert peak < 10e6


class Mailbox(Nodes):
    """Like a SuperLink: a pull returns, in one list, every reply that it asks for."""

    def push_messages(self, messages):
        self.waiting = dict(zip(super().push_messages(messages), messages, strict=True))
        return list(self.waiting)

    def pull_messages(self, message_ids):
        return [self.answer(self.waiting.pop(i)) for i in message_ids]


def test_an_error_of_the_grids_own_stops_the_run_and_spends_nothing():
    def broken(message):
        raise ValueError("no connection")

    strategy = strategy_of()
    with pytest.raises(ValueError, match="no connection"):
        strategy.start(Mailbox(4, broken), zeros())
    assert strategy.next_round == 1


def test_start_lets_go_of_each_reply_before_it_pulls_many_more():
    def peak(cohort):
        strategy = strategy_of(plan_of(1, 1), num_sampled_clients=cohort)
        tracemalloc.start()
        strategy.start(Mailbox(cohort), zeros(100_000))
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak(100) < 1.2 * peak(10)


@pytest.mark.parametrize(("cohort", "arrays"), [(7, 1), (129, 1), (7, 512)])
def test_a_round_of_a_large_model_needs_under_five_copies_of_it(cohort, arrays):
    model = record(**{f"w{i}": np.zeros(2**21 // arrays, np.float32) for i in range(arrays)})

    def copied(message):
        sent = message.content["arrays"].items()
        copies = {k: Array(a.dtype, a.shape, a.stype, bytes(memoryview(a.data))) for k, a in sent}
        return reply_with(message, ArrayRecord(copies))

    strategy, grid = strategy_of(plan_of(2, 1), num_sampled_clients=cohort), Mailbox(cohort, copied)
    strategy.start(grid, model, 1)
    tracemalloc.start()
    strategy.start(grid, model)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5 * 4 * 2**21


def test_the_margin_for_rounding_is_the_planned_cohorts_whoever_is_asked():
    def step(nodes):
        def answer(message):
            return reply(message, 1.0 if message.metadata.dst_node_id == 10 else 0.0)

        options = {"num_sampled_clients": 64, "min_cohort": 1, "min_available_nodes": 1}
        strategy = strategy_of(noiseless(), **options)
        return flat(train(strategy, Nodes(nodes, answer), zeros(2**19, np.float32)).arrays)

    assert np.array_equal(step(1), step(5))
    assert 1 - 3e-4 < 64 * np.linalg.norm(step(1).astype(float)) < 1 - 64**2 * 2.0**-24


@pytest.mark.parametrize("cohort", [23, 24, 25, 49])
def test_each_reply_of_a_batch_keeps_its_own_node_and_metrics(cohort, caplog):
    def answer(message):
        bad = message.metadata.dst_node_id == 17
        return reply(message, np.nan if bad else 0.125, loss=100.0 if bad else 1.0)

    strategy = strategy_of(noiseless(), num_sampled_clients=cohort, release_client_metrics=True)
    result = train(strategy, Nodes(cohort, answer))
    np.testing.assert_allclose(flat(result.arrays), 0.125 * (cohort - 1) / cohort)
    assert result.train_metrics_clientapp[1]["loss"] == 1
    assert "node 17: 'the update holds NaN" in caplog.text
