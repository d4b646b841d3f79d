"""What a strategy adds to its plan's privacy statement."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from fl_dpftrl.plans.statement import TRUSTED_SERVER
from fl_dpftrl.silos.consortium.wording import IN_EVERY_SILO
from fl_dpftrl.strategies.run.settings import Settings, parts_of
from fl_dpftrl.strategies.run.state import Released
from fl_dpftrl.strategies.selection.contract import Selection

OPERATOR_LOG = (
    "The operator's log and error messages. Our lines that count or quote replies are marked, and "
    "Flower's own, such as 'received 9 results and 1 failures', are not."
)
SHARED_RECORDS = (
    "What nodes learn from the SuperLink, which stores equal records once and tells an uploading "
    "node which it has already. A node can so test whether another sent the very same record, "
    "such as a count of examples or an unchanged model. Keep exact counts out of replies."
)
STOPS_FOR_REPLIES = (
    "Whether the run stopped for min_usable_replies, which it has used. A stop reveals that few "
    "replies were usable, and a released round that enough were. ε holds only if a node's data "
    "does not decide whether its reply is usable and on time."
)
STRANGERS = (
    "Only {:.0%} of the nodes that this run remembers are connected, beside nodes that it does not "
    "know. If those are the same nodes under new ids, they would escape the participation rule, "
    "and ε would not hold. That is so in every new Flower simulation, and after a restart without "
    "SuperNode authentication. Reconnect the earlier nodes with their keys. Or export the model, "
    "train on with a second plan in another state_dir, and add the two up with total_epsilon. If "
    "the new nodes really hold other people's data, pass allow_new_nodes=True."
)
NEW_NODES = (
    "The run was resumed with allow_new_nodes while most of its earlier nodes were away. None of "
    "those has come back under a new identity, which would escape the participation rule."
)
BEFORE_THE_GRID = (
    "What the last digits of the models up to round {} show. Version 0.1 released those, without "
    "rounding noisy values to a grid, and in silos without fixed slots for rows."
)
SEEDED_SILO = (
    "A silo answered with a seed, which is for simulations only. Whoever knows or guesses that "
    "seed knows who was drawn there, and ε does NOT hold against them."
)
STOPS_IGNORE_THE_SAMPLE = (
    "Whether an attempt at a round is given up, by a crash, a refused push or your own loop, does "
    "not depend on who was drawn, or on how many."
)
OWN_TIMING = (
    "Whether a reply counts does not depend on another node's timing. On a SuperLink, the strategy "
    "sees to that, except for an upload that ends in the moments after the timeout in which it "
    "checks the unread replies. That check takes longer when those are many or large."
)
_OWN_PARTS = {
    "watch": "The run may stop on a noised count of who contributes. That takes about 1% of ρ, "
    "inside this ε.",
    "choices": "The run finds its own settings from noised norms and sums, inside this ε.",
}


@dataclass(frozen=True)
class Caveats:
    """What follows from the way that a strategy gets its replies."""

    trust: str
    assumptions: tuple[str, ...]
    not_covered: tuple[str, ...] = ()
    adjacency: str | None = None
    server_is_trusted: bool = True


IN_PROCESS = "A grid that leads to no SuperLink is taken to hold no reply up for another."

MESSAGE_API = Caveats(
    TRUSTED_SERVER["node"],
    (
        f"{OWN_TIMING} {IN_PROCESS} So is the grid's own send_and_receive, if your loop calls that "
        "and not the strategy's: there, one slow upload can decide which other replies count.",
    ),
)
SILOS = Caveats(
    TRUSTED_SERVER["record"],
    (
        *IN_EVERY_SILO,
        *MESSAGE_API.assumptions,
    ),
    (
        "Whoever can read the running ServerApp's memory, or change its requests on the way, as on "
        "a connection without TLS. The silos' replies hold no noise yet.",
    ),
)
OLDER_API = Caveats(
    TRUSTED_SERVER["node"],
    (
        "Whether a reply counts does not depend on another node's timing. Flower's own loop "
        "collects the replies, and one slow upload can hold it up until another node's reply has "
        "expired or that node has gone offline.",
    ),
)
SECURE_AGGREGATION = Caveats(
    TRUSTED_SERVER["node"],
    (
        "Under secure aggregation the server sees only each round's sum, before the noise, and "
        "cannot clip. The bound on each update rests on the clients: all of them run "
        "secagg_dpftrl_mod unchanged, and follow the protocol.",
        "Dropouts and aborts do not depend on the nodes' data, and so neither does the timing of "
        "a node's replies. One node that drops out can abort a round for all.",
        f"{OWN_TIMING} {IN_PROCESS}",
    ),
    ("What the server learns. Hiding single updates from it is up to Flower's SecAgg+.",),
    "zero-out: the node's updates are replaced by zeros, and it still takes part in every stage of "
    "SecAgg+. Replacing its data with other data costs twice the μ",
)


def statement_of(
    settings: Settings, caveats: Caveats, selection: Selection, released: Released
) -> dict[str, Any]:
    statement = (plan := released.plan).statement()
    assumed = [caveats.trust, *statement["assumptions"][1:], *caveats.assumptions]
    for part in parts_of(plan, settings.fixed(plan)):
        assumed.append(f"{part.words}. That takes {100 * part.share:.3g}% of ρ, inside this ε.")
    assumed += [words for note, words in _OWN_PARTS.items() if note in released.notes]
    if selection.secret:
        assumed.append(STOPS_IGNORE_THE_SAMPLE)
    chosen = {
        "Clients' training metrics: they are released without noise.": (
            settings.release_client_metrics
        ),
        "Federated evaluation: its metrics are released without noise.": settings.fraction_evaluate,
        "This run has a seed. Whoever knows the seed can remove the noise.": (
            settings.seed is not None and caveats.server_is_trusted
        ),
        STOPS_FOR_REPLIES: settings.min_usable_replies and caveats.server_is_trusted,
    }
    uncovered = [*caveats.not_covered, *filter(chosen.get, chosen)]
    uncovered += [SHARED_RECORDS, OPERATOR_LOG] if caveats.server_is_trusted else []
    return statement | {
        "server_is_trusted": caveats.server_is_trusted,
        "adjacency": caveats.adjacency or statement["adjacency"],
        "assumptions": assumed,
        "not_covered": statement["not_covered"] + uncovered,
    }


def with_remarks(
    statement: Mapping[str, Any], remarks: Mapping[str, Iterable[str]]
) -> dict[str, Any]:
    """With the sentences that a run's history has added."""
    return {**statement} | {
        kind: list(dict.fromkeys([*statement[kind], *more])) for kind, more in remarks.items()
    }
