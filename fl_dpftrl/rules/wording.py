"""What each rule says in a privacy statement, for each unit."""

from typing import Any

from fl_dpftrl.privacy.accounting import format_up

_UNIT = {
    "node": "one node (a Flower SuperNode), with all of its data, over the whole run",
    "record": "one person, over the whole run: all the records that share an id inside one silo, "
    "such as a patient's records in one hospital",
}
_ADJACENCY = {
    "node": "zero-out: the node's updates are replaced by zeros, as if each of its replies had "
    "gone missing. Replacing its data with other data costs ",
    "record": "zero-out: the person's gradients are replaced by zeros, as if the silo had never "
    "held their records. Replacing their records with other records costs ",
}
_NOISE = "The noise is secret and never reused, and the plan is run once."
_ASSUMED = {
    "node": (
        "One node moves a round's sum by at most one clipping norm, and the divisor is fixed.",
        _NOISE,
    ),
    "record": (
        "Each silo is trusted with its own records. It clips each person's gradient, so that one "
        "person moves a round's sum by at most one clipping norm. The divisor is fixed.",
        "A person has one id, which never changes, and all of their records lie in one silo.",
        "A record's gradient depends on that record and the model alone. Scaling, class weights "
        "or a vocabulary fitted on a silo's own table break this: use public constants.",
        "Whether a silo answers in time does not depend on one person's records.",
        _NOISE,
    ),
}
_TUNING = "Tuning on private data, and any other run on the same data."
_STOPPING = (
    "A smaller ε for a run that was stopped because of what its models showed: quote the plan's ε."
)
_NOT_COVERED = {
    "node": (
        "Whether a node was online.",
        _TUNING,
        "One person behind several nodes, and a node that comes back under a new identity.",
        _STOPPING,
    ),
    "record": (
        "A silo as a whole: whether it took part, about how many records it holds, and what is "
        "true of its people in general.",
        "A person who has records in several silos or under several ids. Each counts as another "
        "person, so the ε for all of them together is larger.",
        "The population, which is taken as public. A wrong one changes the step size, and never ε.",
        _TUNING,
        _STOPPING,
    ),
}
_GROUPS = {
    "node": "A node stays in one group, set by a keyed hash of its identity, whoever else comes or "
    "goes. ",
    "record": "A person stays in one group, set by a keyed hash of their id, whoever else comes or "
    "goes. ",
}
_COINS = (
    "Each member of the round's group is drawn on a fresh coin of its own. The sample is never "
    "capped or filled up."
)
_PRESENCE = " Whether a node is online does not depend on whether it was drawn before."
_SECRET = {
    "node": "Which nodes were drawn in a round, and how many, stays secret from everyone who sees "
    "the models, the other nodes included. Only the server and its operator may know. Network "
    "traffic, a round's duration, Flower's logs and database, and the objects that Flower shares "
    "between messages can betray the sample.",
    "record": "Which people a silo drew in a round, and how many, stays secret from everyone "
    "outside that silo who sees the models, the other silos included. A round's duration, network "
    "traffic, the silo's logs, and Flower's logs, database and shared objects can betray the "
    "sample.",
}
_UNAMPLIFIED = "No amplification by sampling is claimed."


def counted(mu: float) -> dict[str, Any]:
    rule = "The server enforces the participation rule, and counts a node when it is sent a message"
    return _entries("node", mu, f"{rule}. {_UNAMPLIFIED}")


def grouped(mu: float) -> dict[str, Any]:
    return _entries("record", mu, _GROUPS["record"] + _UNAMPLIFIED)


def sampled(unit: str, epsilon_if_known: float) -> dict[str, Any]:
    known = f"If the sample becomes known, only ε = {format_up(epsilon_if_known)} still holds."
    drawing = _GROUPS[unit] + _COINS + (_PRESENCE if unit == "node" else "")
    entries = _entries(unit, None, drawing, f"{_SECRET[unit]} {known}")
    return entries | {"epsilon_if_sample_known": epsilon_if_known}


def _entries(unit: str, mu: float | None, *of_the_rule: str) -> dict[str, Any]:
    replacing = "2ε, at a δ that is 1 + e^ε times as large" if mu is None else "twice the μ"
    return {
        "unit": _UNIT[unit],
        "adjacency": _ADJACENCY[unit] + replacing,
        "mu": mu,
        "rho": None if mu is None else mu * mu / 2,
        "assumptions": [*of_the_rule, *_ASSUMED[unit]],
        "not_covered": list(_NOT_COVERED[unit]),
    }
