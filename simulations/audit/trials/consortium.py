"""A consortium under audit. Its real keys are not here, so each run gets one of the same size.

Its ε must hold against the server and the colluders, who know their own noise and can take it out.
So the colluders add none here, and the models then show just what those two would see.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any
from unittest import mock

from flwr.app import Message
from flwr.serverapp.strategy import Strategy

from fl_dpftrl.silos import protocol
from fl_dpftrl.silos.consortium.calls import Call
from fl_dpftrl.silos.consortium.shares import Sharing
from fl_dpftrl.silos.folder.membership import Consortium
from fl_dpftrl.simulations.audit.trials.inside import consortium_in
from fl_dpftrl.simulations.audit.trials.subject import FIRST_ID, Silos
from fl_dpftrl.simulations.network.folders import founded


@contextmanager
def seated(silos: Silos | None, strategy: Strategy) -> Iterator[Silos | None]:
    """The silos for one run of the strategy. In a consortium, each has a new folder."""
    if not (silos and (found := consortium_in(strategy))):
        yield silos
        return
    roll, plan = found
    with founded(silos.count, roll.consortium.colluders, plan) as folders:
        roll.consortium = Consortium.load(folders.file)

        def answer(message: Message, **records: Any) -> Message:
            place = message.metadata.dst_node_id - FIRST_ID
            with _without_noise() if place < silos.colluders else nullcontext():
                return silos.answer(message, **records, folder=folders.silos[place])

        yield replace(silos, answer=answer)


def is_aside(message: Message) -> bool:
    """Whether it is a consortium's greeting or farewell, and so no part of a round."""
    if protocol.CONSORTIUM not in message.content.get("config", ()):
        return False
    call = Call.of(message)
    return bool(call.plan) or call.kind in ("end", "close")


def _without_noise() -> Any:
    encode = Sharing.encode
    return mock.patch.object(
        Sharing, "encode", lambda sharing, values, _, key: encode(sharing, values, 0.0, key)
    )
