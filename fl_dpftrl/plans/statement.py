"""The printed form of a privacy statement."""

import textwrap
from collections.abc import Mapping
from typing import Any

from fl_dpftrl.privacy.accounting import format_up

TRUSTED_SERVER = {
    "node": "The server is trusted: it sees the updates, or their sum, before it adds the noise.",
    "record": "The server is trusted: it sees each silo's sum of gradients before it adds the "
    "noise, and such a sum can reveal records. The guarantee holds against those who see only the "
    "models.",
}
"""Whom a plan trusts, unless a strategy's collector says otherwise."""


def format_guarantee(s: Mapping[str, Any]) -> str:
    guarantee = f"ε = {format_up(s['epsilon'])} at δ = {s['delta']!r}"
    if s["epsilon"] is None:
        guarantee += ": there is NO privacy guarantee"
    elif s["participation"] == "sampled":
        known = format_up(s["epsilon_if_sample_known"])
        guarantee += f" while the sample stays secret, and ε = {known} if it becomes known"
    else:
        guarantee += (
            f" (Gaussian DP with μ = {format_up(s['mu'])}, zCDP with ρ = {format_up(s['rho'])})"
        )
    return guarantee


def format_statement(statement: Mapping[str, Any]) -> str:
    """The text of a `Plan.statement()`. Privacy figures are rounded up."""
    s = statement
    kind = "exact" if s["sensitivity_is_exact"] else "an upper bound: the true ε may be lower"
    rows = {
        "Guarantee": format_guarantee(s),
        "Unit": s["unit"],
        "Adjacency": s["adjacency"],
        "Rounds": f"{s['rounds']:,}",
        "Participation": _participation(s),
        "Mechanism": f"{s['mechanism']}, with noise multiplier {s['noise_multiplier']:.6g}",
        "Sensitivity": f"{s['sensitivity']:.6g} ({kind})",
        "Error": f"rmse {s['rmse']:.4g} and at most {s['max_error']:.4g} in the running sums, "
        "in clipping norms",
    }
    if s.get("statistics") or s.get("statistics_mu"):
        rows["Statistics"] = (
            f"of everyone, with Gaussian noise at μ = {format_up(s['statistics_mu'])} for all "
            "calls of describe together. This ε includes them"
        )
    if s.get("holdout"):
        rows["Scores"] = (
            f"a keyed hash holds {100 * s['holdout']:g}% out for the whole run. They never train, "
            f"and no others are scored, at μ = {format_up(s['scores_mu'])} for all calls of score "
            "together. This ε holds for both kinds"
        )
    lines = ["Privacy statement"]
    lines += [_hang(f"  {label:<15}", text) for label, text in rows.items()]
    for title, key in (("Assumed", "assumptions"), ("Not covered", "not_covered")):
        lines += [title, *(_hang("  - ", sentence) for sentence in s[key])]
    return "\n".join(lines)


def _participation(statement: Mapping[str, Any]) -> str:
    count, separation = statement["max_participations"], statement["min_separation"]
    if "cohort" in statement:
        return _turns(statement)
    if count == 1:
        return "each node takes part at most once"
    spacing = "a whole multiple of" if statement["participation"] == "cyclic" else "at least"
    rounds = "round" if separation == 1 else "rounds"
    return f"each node takes part at most {count:,} times, {spacing} {separation:,} {rounds} apart"


def _turns(s: Mapping[str, Any]) -> str:
    units, groups = "nodes" if s["unit"].startswith("one node") else "people", s["min_separation"]
    text = f"the {units} fall into {groups:,} groups that take turns, one group a round"
    if groups == 1:
        text = f"all {units} form one group"
    if s["participation"] == "sampled":
        text += (
            f". Each member is sampled with probability {s['sampling_probability']:.6g}, and the "
            f"noise has {s['bands']:,} band{'s' * (s['bands'] > 1)}"
        )
    else:
        text += f". Each person takes part in at most {s['max_participations']:,} of the rounds"
    return f"{text}. Planned for {s['population']:,} {units}, and {s['cohort']:,} a round"


def _hang(label: str, text: str) -> str:
    indent = " " * len(label)
    return textwrap.fill(
        text, 100, initial_indent=label, subsequent_indent=indent, break_on_hyphens=False
    )
