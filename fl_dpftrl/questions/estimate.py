"""A noisy number with its interval, and tables of such numbers."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

from fl_dpftrl import checks
from fl_dpftrl.spelling import printable

Z = 1.959964
"""A 95% interval reaches this many standard deviations to each side."""
INTERVALS = "In brackets are 95% intervals for the privacy noise. New people may differ by more."


@dataclass(frozen=True)
class Estimate:
    """A number that was released with noise.

    Attributes
    ----------
    value
        The best guess.
    low, high
        A 95% interval for what the same people would have given without noise.
    """

    value: float
    low: float
    high: float

    @classmethod
    def within(
        cls, value: float, low: float, high: float, limits: tuple[float, float] = (0, 1)
    ) -> Self:
        """Cut to what is possible, with an interval that holds the value."""
        ends = (value, min(low, value), max(high, value))
        return cls(*(float(min(max(x, limits[0]), limits[1])) for x in ends))

    def minus(self, other: "Estimate") -> "Estimate":
        """The difference from an estimate whose noise is independent."""
        value = self.value - other.value
        below = math.hypot(self.value - self.low, other.high - other.value)
        above = math.hypot(self.high - self.value, other.value - other.low)
        return Estimate(value, value - below, value + above)

    def as_json(self) -> dict[str, float]:
        return {"value": self.value, "low": self.low, "high": self.high}

    @classmethod
    def of_json(cls, fields: Any) -> Self:
        return cls(*(checks.real(key, fields[key]) for key in ("value", "low", "high")))

    def __float__(self) -> float:
        return self.value

    def __str__(self) -> str:
        """With the digits that the interval's width supports."""
        size = max(abs(self.low), abs(self.high))
        if size >= 1e9 or 0 < size < 1e-5:
            return format(self, ".3g")
        step = max(min(self.high - self.low, abs(self.value) or math.inf), size / 1e4) or 1
        return format(self, f",.{min(max(1 - math.floor(math.log10(step)), 0), 8)}f")

    def __format__(self, style: str) -> str:
        if not style:
            return str(self)
        return f"{self.value:{style}} ({self.low:{style}} to {self.high:{style}})"


@dataclass(frozen=True)
class Table:
    """What is printed, and what the model card shows."""

    header: tuple[str, ...]
    rows: Sequence[tuple[str, ...]]

    def __str__(self) -> str:
        lines = [[visible(cell) for cell in row] for row in (self.header, *self.rows)]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def visible(text: str) -> str:
    """With line breaks, terminal codes and the like spelled out, so that a name stays a name."""
    return "".join(x if x.isprintable() else x.encode("unicode_escape").decode() for x in text)


def page(heading: str, tables: Iterable[Table], notes: Iterable[str]) -> str:
    remarks = "\n".join(map(visible, (INTERVALS, *notes)))
    return printable("\n\n".join([visible(heading), *map(str, tables), remarks]))


def listed(names: Sequence[str]) -> str:
    """Some names for a sentence."""
    shown = [repr(name) for name in names[:8]]
    if len(names) > len(shown):
        shown.append(f"{len(names) - len(shown):,} more")
    return " and ".join(filter(None, [", ".join(shown[:-1]), shown[-1]]))
