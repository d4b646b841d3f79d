"""A server that sends each silo whatever a test wants, and keeps all that comes back."""

from dataclasses import replace
from unittest.mock import patch

import numpy as np

from fl_dpftrl.files.checked import digest_of
from fl_dpftrl.plans import plan_file
from fl_dpftrl.silos import answer
from fl_dpftrl.silos.consortium.calls import Call
from fl_dpftrl.silos.consortium.shares import Sharing
from fl_dpftrl.silos.consortium.terms import Terms
from fl_dpftrl.silos.folder.book import Book
from tests.consortium.members import flat_loss, plan_of
from tests.silos.asking import message_with

RUN = "a" * 32


class Liar:
    """The silos' folders lie in `path`, under their names. `records` are arguments of `answer`."""

    def __init__(self, path, plan=None, size=4000, run=RUN, **records):
        self.path, self.plan, self.run, self.nonces = path, plan or plan_of(), run, {}
        self.plan_text, self.model = plan_file.dumps(self.plan), {"w": np.zeros(size)}
        self.records = {"ids": ["ann"], "gradients": flat_loss} | records

    def book(self, name="s0"):
        return Book(self.path / name)

    def message(self, name, call, model=None, config=None):
        """The call gets the digests that this silo wants to see, unless it has some."""
        digests = self.book(name).consortium.digest + digest_of(self.plan_text)
        entries = replace(call, terms=call.terms or digests).entries()
        return message_with(model or self.model, entries | (config or {}))

    def send(self, name, call, model=None, config=None, **records):
        message = self.message(name, call, model, config)
        return answer(message, folder=self.path / name, **self.records | records).content

    def greeting(self, **changes):
        fields = {"plan": self.plan_text, "challenge": bytes([9] + 31 * [0])}
        return self.call(1, (), **fields | changes)

    def greet(self, *names):
        for name in names:
            self.nonces[name] = self.send(name, self.greeting())["dpftrl-silo"]["nonce"]
        return self

    def call(self, server_round, roster=("s0",), **changes):
        nonces = tuple(self.nonces.get(name, "") for name in roster)
        call = Call("round", self.run, server_round, "", keys=tuple(self.model))
        return replace(call, **{"roster": tuple(roster), "nonces": nonces} | changes)

    def share(self, name, call, *arguments, **options):
        data = self.send(name, call, *arguments, **options)["arrays"]["share"].data
        return np.frombuffer(data, self.sharing(call, name).dtype)

    def colluding(self, name, call):
        """That silo's masks alone, with no sum and no noise."""
        with patch.object(Sharing, "encode", lambda sharing, *_: sharing.zeros()):
            return self.share(name, call)

    def sharing(self, call, name="s0"):
        terms = Terms(self.plan, self.book(name).consortium)
        return terms.sharing(call.kind, call.share, self.size, len(call.roster))

    @property
    def size(self):
        return sum(x.size for x in self.model.values())

    def read(self, call, *shares, name="s0"):
        """What the shares add up to, whether or not their masks have cancelled."""
        steps = np.sum(shares, axis=0, dtype=shares[0].dtype)[: self.size]
        return steps.view(f"<i{steps.itemsize}") * self.sharing(call, name).grid

    def alone(self, number, name="s0", **options):
        call = self.call(number, [name])
        return self.read(call, self.share(name, call, **options), name=name)


def is_masked(*shares):
    """Whether their sum is spread evenly over the whole range, as no noise would spread it."""
    total = np.sum(shares, axis=0, dtype=shares[0].dtype)
    counts = np.bincount(total.view(np.uint8)[total.itemsize - 1 :: total.itemsize] >> 5, None, 8)
    return counts.min() > 0.7 * counts.mean()
