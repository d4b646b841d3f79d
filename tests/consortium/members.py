"""Silos with real folders, which answer in this process."""

from dataclasses import replace

import numpy as np
from flwr.app import Error, Message

from fl_dpftrl import make_plan
from fl_dpftrl.mechanisms.blt import BufferedToeplitz
from fl_dpftrl.silos import answer
from fl_dpftrl.silos.folder.book import Book
from fl_dpftrl.silos.folder.membership import Consortium
from fl_dpftrl.silos.folder.report import report_of
from fl_dpftrl.strategies import SiloDPFTRL
from tests.strategies.federation import Nodes

PEOPLE = 20


def plan_of(rounds=6, silos=3, people=PEOPLE, **options):
    """By default everyone takes part in every round."""
    sizes = {"rounds": rounds, "population": silos * people, "cohort": silos * people}
    defaults = {"epsilon": 2.0, "delta": 1e-5, "mechanism": "independent"}
    return make_plan(unit="record", **sizes | defaults | options)


def correlated(**options):
    """With everyone in every round, the best C is nearly I. This one needs its state."""
    matrix = BufferedToeplitz(6, np.array([0.9, 0.5]), np.array([0.3, 0.2]))
    return replace(
        plan_of(mechanism="blt", participation="cyclic", **options), factorization=matrix
    )


def toward_one(arrays, rows):
    """Each person has the loss ‖w − 1‖² / 2."""
    return {key: np.stack([x - 1] * len(rows)) for key, x in arrays.items()}


def flat_loss(arrays, rows):
    return {key: np.zeros((len(rows), *x.shape)) for key, x in arrays.items()}


class Members(Nodes):
    """Silo "s0" is node 10, and so on. A silo's error becomes a reply, as on a SuperNode."""

    def __init__(self, path, count=3, colluders=1, limit=8.0, people=PEOPLE, **arguments):
        super().__init__(count, self.reply)
        self.folders = {10 + n: path / f"s{n}" for n in range(count)}
        self.people, self.arguments = people, {"gradients": toward_one} | arguments
        books = [Book.create(folder, folder.name, limit, 1e-3) for folder in self.folders.values()]
        self.file = path / "consortium.toml"
        self.file.write_text("\n".join([f"colluders = {colluders}", "[silos]"]))
        self.file.write_text("\n".join([self.file.read_text(), *(book.line for book in books)]))
        for book in books:
            book.join(Consortium.load(self.file))

    def reply(self, message):
        folder = self.folders[message.metadata.dst_node_id]
        ids = [f"{folder.name}-{n}" for n in range(self.people)]
        try:
            return answer(message, ids=ids, folder=folder, **self.arguments)
        except (ValueError, OSError) as error:
            return Message(Error(2, str(error)), reply_to=message)

    def strategy(self, plan=None, **options):
        plan = plan or plan_of(silos=len(self.folders), people=self.people)
        defaults = {"clipping_norm": 1.0, "cohort_timeout": 0, "full_cohort_timeout": 0}
        defaults["safeguards"] = False  # So few people would not be let train.
        return SiloDPFTRL(plan, consortium=self.file, **defaults | options)

    def reports(self):
        return [report_of(folder) for folder in self.folders.values()]

    def spent(self):
        return [report["epsilon_spent"] for report in self.reports()]


def is_greeting(message):
    return bool(message.content["config"].get("dpftrl-silo.plan"))


def round_asked(message):
    """The round that a message asks a share of, or None."""
    config = message.content["config"]
    is_round = config["dpftrl-silo.kind"] == "round" and not is_greeting(message)
    return config["server-round"] if is_round else None
