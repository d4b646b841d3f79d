"""Probes of what each silo of a consortium sends. The audit holds every key, and so can unmask it.

Among many silos, one that adds too little noise changes the models too little to be seen there.
"""

import json
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from flwr.app import Message
from flwr.serverapp.strategy import Strategy
from numpy.typing import NDArray

from fl_dpftrl.parts.contract import Part
from fl_dpftrl.parts.vector import Vector
from fl_dpftrl.plans.plan import Plan
from fl_dpftrl.silos.consortium import calls, masks
from fl_dpftrl.silos.consortium.terms import Terms
from fl_dpftrl.silos.folder.book import Book
from fl_dpftrl.simulations.audit.report import Probe
from fl_dpftrl.simulations.audit.trials.consortium import is_aside
from fl_dpftrl.simulations.audit.trials.inside import keep_one_silo_away
from fl_dpftrl.simulations.audit.trials.play import play
from fl_dpftrl.simulations.audit.trials.stand_in import SMALLEST_ARRAY, StandInModel, Values
from fl_dpftrl.simulations.audit.trials.subject import Silos, Subject, everyone

_WIDTH, _ROUNDS, _PEOPLE = 1 << 14, 3, 10
_SURE = 6.0  # Standard errors, since there may be a million pairs of shares.


@dataclass(frozen=True)
class _Share:
    silo: str
    roster: int
    noise: Values
    """In units of what the plan asks of one silo on that roster."""
    masked: bool


def probe_shares(subject: Subject, silos: Silos, plan: Plan) -> list[Probe]:
    """No record has a gradient, so a share holds only noise."""
    shares: list[_Share] = []

    def answer(message: Message, **records: Any) -> Message:
        reply = silos.answer(message, **records)
        if not is_aside(message):
            shares.append(_unmasked(message, reply, records["folder"], plan))
        return reply

    def with_one_away() -> Strategy:
        keep_one_silo_away(strategy := subject.build())
        return strategy

    model = subject.model
    size = SMALLEST_ARRAY * math.ceil(_WIDTH / len(model.trained) / SMALLEST_ARRAY)
    watched = replace(
        subject,
        model=StandInModel(model.names, model.trained, size),
        silos=replace(silos, answer=answer, colluders=0),
        population=_PEOPLE,
        crowd=_PEOPLE,
    )
    play(watched, everyone(None), rounds=min(_ROUNDS, subject.rounds))
    play(replace(watched, build=with_one_away), everyone(None), rounds=1)
    return [_enough_noise(shares), _own_noise(shares), _masks(shares)]


def _unmasked(message: Message, reply: Message, folder: Path, plan: Plan) -> _Share:
    book, call = Book(folder), calls.Call.of(message)
    consortium, arrays = book.consortium, message.content.array_records["arrays"]
    assert consortium
    width = sum(math.prod(arrays[key].shape) for key in call.keys)
    size = width + Vector[Part].of_json(json.loads(call.vector)).size
    sharing = Terms(plan, consortium).sharing(call.kind, call.share, size, len(call.roster))
    sent = calls.read_share(reply.content, mask := sharing.zeros())[1]
    others = [consortium.keys[name] for name in call.roster if name != book.name]
    binding = consortium.digest.encode() + calls.digest_of_request(message.content) + sharing.label
    masks.add_masks(mask, book.private_key(), others, binding)
    # Worked out here, and not taken from the code that the silo runs.
    planned = plan.noise_multiplier / math.sqrt(max(1, len(call.roster) - consortium.colluders))
    masked = _signed(sent).std() > 0.25 * 256.0**sent.itemsize  # Uniform values have 0.29.
    bare = _signed(sent - mask if masked else sent)[:width]
    return _Share(book.name, len(call.roster), bare * sharing.grid / planned, masked or not others)


def _signed(values: NDArray[Any]) -> Values:
    return values.view(f"<i{values.itemsize}").astype(float)


def _enough_noise(shares: list[_Share]) -> Probe:
    least = min(shares, key=lambda share: share.noise.std())
    ratio, error = least.noise.std(), (2 * len(least.noise)) ** -0.5
    if ratio < 1 - _SURE * error:
        finding = f"On a roster of {least.roster:,}, {least.silo} adds {ratio:.0%} of its noise."
        return Probe("share-noise", "fail", finding)
    rosters = " and of ".join(f"{n:,}" for n in sorted({share.roster for share in shares}))
    finding = f"Each silo adds its noise, to within {_SURE * error:.0%}, on a roster of {rosters}."
    return Probe("share-noise", "pass", finding)


def _own_noise(shares: list[_Share]) -> Probe:
    """A colluder that knows another silo's noise can take that out too."""
    noise = np.array([share.noise for share in shares])
    correlations = np.nan_to_num(abs(np.triu(np.corrcoef(noise), 1)))
    if correlations.max() > (_SURE + 1) / math.sqrt(noise.shape[1]):
        one, other = (shares[i].silo for i in divmod(int(correlations.argmax()), len(shares)))
        who = f"{one} repeats its noise" if one == other else f"{one} and {other} share their noise"
        return Probe("own-noise", "fail", f"The shares are not independent: {who}.")
    return Probe("own-noise", "pass", "Each silo's noise is its own, and new in each round.")


def _masks(shares: list[_Share]) -> Probe:
    if bare := [share.silo for share in shares if not share.masked]:
        return Probe("masks", "fail", f"The server can read the share of {bare[0]} by itself.")
    return Probe("masks", "pass", "A share by itself is spread over all values.")
