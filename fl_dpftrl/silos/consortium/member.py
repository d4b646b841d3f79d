"""A silo's side of a consortium, in order: check, charge, sum, add noise, mask, commit, reply.

All that ε rests on comes from the silo's own folder. From a call it takes only what is asked.
"""

import json
import math
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np
from flwr.app import Message
from numpy.typing import NDArray

from fl_dpftrl import checks
from fl_dpftrl.aggregation import filtering
from fl_dpftrl.aggregation.randomness import derive, new_key
from fl_dpftrl.files.checked import digest_of
from fl_dpftrl.mechanisms.contract import Doubles
from fl_dpftrl.plans import plan_file
from fl_dpftrl.plans.plan import Plan
from fl_dpftrl.silos import protocol
from fl_dpftrl.silos.computing.summing import margin
from fl_dpftrl.silos.consortium import calls, masks, room
from fl_dpftrl.silos.consortium.calls import Call
from fl_dpftrl.silos.consortium.terms import Terms
from fl_dpftrl.silos.folder import open_runs
from fl_dpftrl.silos.folder.book import Book
from fl_dpftrl.silos.folder.open_runs import OpenRun
from fl_dpftrl.silos.own_log import NOT_COVERED, log
from fl_dpftrl.silos.records import Records, Task

_REHEARSALS_A_DAY, _REHEARSED = 20, "Tried some records for a rehearsal"
_NOTHING_YET = {"round": 0, "question": 0, "layout": None, "statistics": 0.0, "scores": 0.0}


def reply_to(message: Message, book: Book, records: Records) -> Message:
    call, consortium = Call.of(message), book.consortium
    if consortium is None:
        raise ValueError("it has joined no consortium. See `fl-dpftrl silo join`.")
    if call.kind in ("end", "close"):
        _end(book, call)
        return calls.write_word(message, "ended", name=book.name, run=call.run)
    if not call.terms.startswith(consortium.digest):
        raise ValueError(
            "its consortium's file differs from the server's, in a silo or in colluders."
        )
    if book.runs.get(call.run, {}).get("closed"):
        raise ValueError("this run is closed.")
    run = OpenRun.find(book, call.run)
    if run is None and (call.run in book.runs or not call.plan):
        raise ValueError("it does not have this run's state. A run that it has lost stays refused.")
    plan = run.plan() if run else call.plan
    if call.terms != consortium.digest + digest_of(plan) or (
        run and run.state["terms"] != call.terms
    ):
        raise ValueError("this run began with another plan, or with other members.")
    terms = Terms(_plan_of(plan), consortium)
    records.check_epsilon(terms.plan.epsilon)
    if call.run not in book.runs:
        book.check_room(terms.plan.epsilon, terms.plan.delta)
    if call.plan:
        return _greet(message, call, book, run, terms, records)
    assert run
    share = _share(message, call, book, run, terms, records)
    return calls.write_share(message, book.name, share, records.seed is not None)


def _greet(
    message: Message, call: Call, book: Book, run: OpenRun | None, terms: Terms, records: Records
) -> Message:
    """Nothing in this reply, and no refusal, depends on a record."""
    task = _task(message, call, terms, new_key(None))
    records.check(task)
    records.check_keys(task)
    terms.noise(call.kind, call.share, task.size)  # It refuses a run that cannot pay for rounding.
    terms.sharing(call.kind, call.share, task.size, len(terms.consortium.keys))
    _check_room(book, call, run, terms, task)
    if call.rehearsal:
        _rehearse(book, call, task, records)
    elif run is None:
        facts: dict[str, Any] = {"terms": call.terms, "asker": call.asker[:100], **_NOTHING_YET}
        facts["key"] = new_key(records.seed, "hashes").hex()  # It never leaves the silo.
        run = OpenRun.create(book, call.run, call.plan, facts)
    nonce, key = run.state["nonce"] if run else "", book.private_key()
    proof = masks.proof(key, call.challenge, terms.consortium.keys[book.name], nonce.encode())
    return calls.write_word(message, "greeting", name=book.name, nonce=nonce, proof=proof)


def _check_room(book: Book, call: Call, run: OpenRun | None, terms: Terms, task: Task) -> None:
    rows = filtering.rows_kept(terms.plan.factorization) if call.kind == "round" else 0
    names = run.state["files"] if run and rows else ()
    held = sum(name.startswith("row") for name in names)
    room.check_memory(8 * task.size * (rows + 2))
    room.check_disk(book.path, 8 * task.size * (2 * rows - held + 2) + len(call.plan))


def _rehearse(book: Book, call: Call, task: Task, records: Records) -> None:
    """It is free and the server can time it, so it reads records only a few times a day."""
    if book.acts_today(_REHEARSED) >= _REHEARSALS_A_DAY:
        log.warning("Rehearsal: no record was tried. The limit is %d a day.", _REHEARSALS_A_DAY)
        return
    book.note(f"{_REHEARSED}, which {call.asker[:100]!a} asked for.")
    try:
        found = records.rehearse(task)
    except Exception:
        log.exception("%s Rehearsal: it failed.", NOT_COVERED)
        return
    for line in (*found.errors, *found.warnings) or ["Every record that was tried works."]:
        log.warning("%s Rehearsal: %s", NOT_COVERED, line)


def _share(
    message: Message, call: Call, book: Book, run: OpenRun, terms: Terms, records: Records
) -> NDArray[Any]:
    keys, state, is_round = terms.consortium.keys, run.state, call.kind == "round"
    if call.rehearsal or not set(call.roster) <= keys.keys():
        raise ValueError("the roster names a silo that is no member, or the call is a rehearsal.")
    if dict(zip(call.roster, call.nonces, strict=True)).get(book.name) != state["nonce"]:
        raise ValueError("the roster lacks this silo, or its nonce for this run.")
    digest = calls.digest_of_request(message.content)
    series, number = ("round", call.server_round) if is_round else ("question", call.number)
    if number <= state[series]:
        if state.get(f"last {series}") != digest.hex() or (again := run.read(series)) is None:
            raise ValueError(
                f"it has answered {series} {state[series]}, and answers each only once."
            )
        run.confirm()
        return again

    task = _task(message, call, terms, bytes.fromhex(state["key"]))
    entries = {
        series: number,
        f"last {series}": digest.hex(),
        **_allowance(call, task, terms, state),
    }
    records.check(task)
    if is_round and not state["layout"]:  # The greeting may have shown a smaller model.
        _check_room(book, call, run, terms, task)
    noise = state.get("noise") if is_round else None
    noise = noise or terms.noise(call.kind, call.share, task.size)
    sharing = terms.sharing(call.kind, call.share, task.size, len(call.roster))
    rows, own_key = _rows(run, terms, task.size) if is_round else None, book.private_key()
    if call.run not in book.runs:
        cost = {"epsilon": terms.plan.epsilon, "delta": terms.plan.delta}
        who = {"asker": state["asker"], "flower_run": message.metadata.run_id}
        facts = {**cost, **who, "server_is_trusted": False, "nonce": state["nonce"]}
        book.charge(call.run, facts, terms.statement(seeded=records.seed is not None))

    values, arrays = _total(book, call, task, records), dict[str, NDArray[Any] | None]()
    if rows is not None:
        values, arrays = _through_c(terms, rows, state["round"], number, values)
        entries["noise"] = noise
    share = sharing.encode(values, noise, new_key(records.seed, "share", series, number))
    others = [keys[name] for name in call.roster if name != book.name]
    binding = terms.consortium.digest.encode() + digest + sharing.label
    masks.add_masks(share, own_key, others, binding)
    run.commit(entries, arrays | {series: share})
    log.info("Silo %r answered %s %d of run %s.", book.name, series, number, call.run)
    return share


def _task(message: Message, call: Call, terms: Terms, key: bytes) -> Task:
    """Who is taken follows from the plan that the silo holds, and from its own key."""
    plan, units = terms.plan, terms.units(call.kind)
    assert plan.rule.turns
    request = protocol.Request(
        server_round=checks.whole("The round", call.server_round, at_most=plan.rounds + 1),
        clipping_norm=call.clipping_norm,
        groups=plan.rule.turns.groups,
        probability=plan.rule.turns.probability,
        group_key=derive(key, "groups"),
        epsilon=plan.epsilon,
        delta=plan.delta,
        most_units=protocol.most_units(units),
        keys=call.keys,
        expected_units=-(-units // len(terms.consortium.keys)),
        reply_key=b"",
        kind=call.kind,
        task=call.task,
        vector=call.vector,
        holdout=plan.holdout,
        holdout_key=key,
    )
    return Task.of(message, request)


def _allowance(call: Call, task: Task, terms: Terms, state: Mapping[str, Any]) -> dict[str, Any]:
    """What the call uses up or fixes for the run, if the plan has room for it."""
    if call.kind != "round":
        used = state[call.kind] + checks.real("A question's share", call.share, above=0)
        used = math.nextafter(used, math.inf)  # However small a share is, it counts.
        if used > 1 + 1e-9:  # The noise of a question pays for that much.
            raise ValueError(f"the run's budget for {call.kind} is used up.")
        return {call.kind: used}
    if call.server_round > terms.plan.rounds or state.get("ended"):
        raise ValueError("this run's training has ended.")
    shapes = [[key, task.models[0][key].shape] for key in call.keys]
    layout = digest_of(json.dumps([shapes, task.vector.size]).encode())
    if state["layout"] not in (None, layout):
        raise ValueError("the model's layout differs from the one that the run began with.")
    return {"layout": layout}


def _total(book: Book, call: Call, task: Task, records: Records) -> Doubles:
    """No record can make this raise. Should one all the same, the server gets no second try."""
    try:
        return _in_units(task, records)
    except Exception:
        log.exception("%s The silo could not work out its sum.", NOT_COVERED)
    records.check_keys(task)  # What fails without any record is a refusal like any other.
    open_runs.close(book, call.run, "the silo, after an error that a record may have caused")
    raise ValueError("it could not work out its sum, and has closed the run. Its log says why.")


def _in_units(task: Task, records: Records) -> Doubles:
    """The sum of people's whole vectors, each of which has a norm of at most 1."""
    request, vector, total = task.request, task.vector, records.total(task)
    updates, parts = np.split(total, [task.size - vector.size])
    updates *= math.sqrt(max(vector.update_share, 0)) / request.clipping_norm
    parts *= vector.scale
    if request.kind == "round":  # The update's own margin shrinks with its share.
        parts /= 1 + margin(request.most_units)
    return protocol.within(total, request.most_units)  # That bounds what C's arithmetic can lose.


def _rows(run: OpenRun, terms: Terms, size: int) -> Doubles:
    rows = np.zeros((filtering.rows_kept(terms.plan.factorization), size))
    for place, row in enumerate(rows):
        if (stored := run.read(f"row-{place}")) is not None:
            row[:] = stored
    return rows


def _through_c(
    terms: Terms, rows: Doubles, answered: int, number: int, sums: Doubles
) -> tuple[Doubles, dict[str, NDArray[Any] | None]]:
    """The round's row of C·G, and the rows of the state to store. A missed round counts as zero."""
    mechanism, changed = terms.plan.factorization, np.zeros(len(rows), bool)
    for t in range(answered if answered and len(rows) else number - 1, number):
        values = filtering.apply_c(mechanism, t, rows, sums if t == number - 1 else 0 * sums)
        changed |= np.array(filtering.changed_rows(mechanism, t), bool)
    if number == mechanism.rounds:
        return values, {f"row-{place}": None for place in range(len(rows))}
    return values, {f"row-{place}": rows[place] for place in np.flatnonzero(changed)}


def _end(book: Book, call: Call) -> None:
    """Whoever ends a run can only take its remaining budget away."""
    if call.kind == "close":
        open_runs.close(book, call.run, "the server")
    elif run := OpenRun.find(book, call.run):
        sums = {name: None for name in run.state["files"] if name != "question"}
        run.commit({"ended": True}, sums)


@lru_cache(maxsize=4)
def _plan_of(data: bytes) -> Plan:
    """This works the plan's ε out again from its matrix."""
    return plan_file.loads(data, "The server's plan", Plan)
