"""What a rehearsal found."""

import textwrap
from dataclasses import dataclass
from typing import Literal

from fl_dpftrl.spelling import printable
from fl_dpftrl.strategies.run.operator_log import NOT_COVERED

_ORDER = ("error", "warning", "note")


@dataclass(frozen=True)
class Finding:
    """`text` says what was seen, and what to do about it."""

    level: Literal["error", "warning", "note"]
    text: str


@dataclass(frozen=True, repr=False)
class Rehearsal:
    """Print it. It comes from private data without noise, and is for the operator alone."""

    _asked: int
    _findings: tuple[Finding, ...]

    @property
    def ok(self) -> bool:
        """False if a node failed, or gave a reply that a round would count as zero."""
        return all(finding.level != "error" for finding in self._findings)

    def __str__(self) -> str:
        verdict = "every reply was usable" if self.ok else "NOT OK. Mend the errors before the run"
        lines = [
            f"{NOT_COVERED} Rehearsal with {self._asked:,} nodes: {verdict}.",
            "Nothing was released or spent. This report has no noise, so keep it private.",
        ]
        for finding in sorted(self._findings, key=lambda finding: _ORDER.index(finding.level)):
            label = f"  {finding.level:<9}"
            lines += textwrap.wrap(
                finding.text,
                100,
                initial_indent=label,
                subsequent_indent=" " * len(label),
                break_long_words=False,
                break_on_hyphens=False,
            )
        return printable("\n".join(lines))

    __repr__ = __str__
