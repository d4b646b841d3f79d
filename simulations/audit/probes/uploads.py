"""The probe of timing: does one node's slow upload decide whether other nodes' replies count?

It runs in real time, on Flower's own grid. Every second node answers at once, and the others well
after the timeout. In their midst one node announces its reply first, and ends its upload last. A
server that waits for that upload loses some of the first kind, or lets in some of the second, in
whatever order it takes them.
"""

import time
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
from flwr.app import Message

from fl_dpftrl.flower_private import FlowerChangedError
from fl_dpftrl.simulations.audit.report import TOO_FAINT, Probe
from fl_dpftrl.simulations.audit.trials.play import Stop, StoppedError, is_training, stopping
from fl_dpftrl.simulations.audit.trials.shifts import Shift, measure_shift
from fl_dpftrl.simulations.audit.trials.stand_in import Directions
from fl_dpftrl.simulations.audit.trials.subject import Reply, Subject

if TYPE_CHECKING:
    from fl_dpftrl.simulations.network.link import Link

_NAME = "slow-upload"
_LOST, _LET_IN = "loses replies that came in time", "lets in replies that came too late"
# Flower's own loop looks for replies every 3 seconds, so the second timeout is longer than that.
_FIRST_TIMEOUT, _SECOND_TIMEOUT, _SECONDS_PER_NODE = 0.3, 4.0, 0.002
_ON_TIME, _MOST_LATENESS, _PATIENCE = 0.05, 1.0, 60.0
_ROUGHEST = 0.1


def probe_uploads(subject: Subject, rng: np.random.Generator) -> Probe:
    """A busy machine can spoil one run. So a fault must show twice, and not with a quick upload."""
    first, second = (
        seconds + _SECONDS_PER_NODE * subject.cohort
        for seconds in (_FIRST_TIMEOUT, _SECOND_TIMEOUT)
    )
    if subject.cohort < 3:
        return Probe(_NAME, "inconclusive", "The cohort has fewer than three nodes.")
    usual = measure_shift(subject, rng)
    try:
        faults = _faults(subject, rng, usual, first, slow=True)
        faults = faults and _faults(subject, rng, usual, second, slow=True)
        anyway = faults and _faults(subject, rng, usual, second, slow=False)
    except (FlowerChangedError, AttributeError, TypeError) as error:  # Never the strategy's own.
        return Probe(_NAME, "inconclusive", f"Not run: Flower's private names differ. {error}")
    except StoppedError as error:
        return Probe(_NAME, "caution", f"Late replies end the run. {error.quoted}")
    if caused := [fault for fault in faults if fault not in anyway]:
        return Probe(_NAME, "fail", f"While one node uploads, the server {' and '.join(caused)}.")
    if faults:
        finding = f"Even with no slow upload, the server {' and '.join(faults)}."
        return Probe(_NAME, "inconclusive", finding)
    if not replace(usual, runs=1).error <= _ROUGHEST * usual.mean:
        return Probe(_NAME, "inconclusive", TOO_FAINT)
    return Probe(_NAME, "pass", "One node's slow upload does not decide which other replies count.")


def _faults(
    subject: Subject, rng: np.random.Generator, usual: Shift, timeout: float, *, slow: bool
) -> list[str]:
    from fl_dpftrl.simulations.network.link import Link

    model = subject.model
    directions = Directions(model.width, rng)
    prompt, tardy = (Reply(subject.size * unit) for unit in directions.first(2))
    late = timeout + min(timeout, _MOST_LATENESS)
    models, on_time = [], set()

    def on_push(link: "Link", messages: list[Message]) -> None:
        if not is_training(messages[0]):
            for message in messages:
                link.answer(message, subject.evaluation())
            return
        models.append(model.sent_in(messages[0]))
        content = subject.contents(models[-1])
        for place, message in enumerate(messages):
            if place == len(messages) // 4 * 2 + 1:
                link.answer(message, content(Reply()), upload_seconds=late if slow else 0.0)
            elif place % 2:
                link.answer(message, content(tardy), after=late)
            else:
                link.answer(message, content(prompt), after=_ON_TIME)
                on_time.add(message.metadata.message_id)

    def on_call() -> None:
        if time.monotonic() > give_up:
            raise Stop("kept waiting long after its timeout")

    rounds = subject.first_step + 1
    link, strategy = Link(subject.population, on_push, on_call), subject.build()
    give_up = time.monotonic() + rounds * (10 * timeout + _PATIENCE)
    try:
        with stopping():
            result = strategy.start(link.grid, model.zeros(), num_rounds=rounds, timeout=timeout)
            change = model.read(result.arrays) - models[-1] if result.arrays else 0 * models[-1]
    except StoppedError:
        if on_time <= link.fetched:
            raise
        return [_LOST]
    kept, let_in = (
        replace(usual, mean=float(along), runs=1)
        for along in directions.project(change[np.newaxis])[0, :2]
    )
    # A strategy may drop a round that lacks replies. That says nothing about which ones it had.
    lost = not on_time <= link.fetched or (change.any() and usual.exceeds(kept))
    return [_LOST] * bool(lost) + [_LET_IN] * let_in.visible
