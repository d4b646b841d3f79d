"""Which people a round takes, and which of their rows. One person never changes another's odds."""

import itertools
import operator
from collections.abc import Collection, Iterator, Mapping, Set
from dataclasses import dataclass
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from fl_dpftrl.aggregation.randomness import keystream
from fl_dpftrl.rules.turns import Turns
from fl_dpftrl.silos.protocol import Request

Rows: TypeAlias = NDArray[np.int64]

# One missing id makes pandas turn a column of integers into floats, which are exact below this.
# A larger number is therefore no id in either type, or that one record would remove the others.
_EXACT = 2**53


@dataclass(frozen=True)
class Table:
    """Who owns each row. Within one call, a person is known by the number of their first row."""

    ids: list[Any]
    owners: Rows
    people: Rows
    rows_without_id: int

    @classmethod
    def of(cls, ids: Collection[Any]) -> Self:
        listed = isinstance(ids, Collection) and not isinstance(ids, str | bytes | Set | Mapping)
        if not listed or getattr(ids, "ndim", 1) != 1:
            raise ValueError("ids must be a list, array or Series with one id for each row.")
        names: list[Any] = ids.tolist() if hasattr(ids, "tolist") else list(ids)
        kinds = set(map(type, names))
        if not (kinds == {str} or (kinds == {int} and max(map(abs, names)) < _EXACT)):
            names = [_name(value) for value in names]
        first: dict[object, int] = {None: -1}
        owners = np.fromiter(map(first.setdefault, names, itertools.count()), np.int64, len(names))
        people = np.flatnonzero(owners == np.arange(len(owners)))
        return cls(names, owners, people, int((owners < 0).sum()))


def draw(table: Table, request: Request, key: bytes) -> Rows:
    """The people whose own coin comes up, and whose group has this round."""
    turns = Turns(request.groups, request.probability)
    lucky = table.people[turns.draw(key, len(table.people))]
    if request.groups == 1:
        return lucky
    ids = [table.ids[person] for person in lucky.tolist()]
    return lucky[turns.members(request.server_round, ids, request.group_key)]


def rows_of(table: Table, people: Rows, most: int, key: bytes) -> Iterator[Rows]:
    """Tables of row numbers with one line for each person: all their rows, or `most` at random.

    People with equally many rows share a table.
    """
    rows = np.flatnonzero(np.isin(table.owners, people))
    if len(rows) > len(people):
        # Each row has a random number of its own, which is compared only within its person.
        rows = rows[np.lexsort((keystream(key, len(rows)), table.owners[rows]))]
    starts = np.flatnonzero(np.diff(table.owners[rows], prepend=-1))
    counts = np.minimum(np.diff(starts, append=len(rows)), most)
    for count in np.unique(counts):
        yield rows[starts[counts == count, None] + np.arange(count)]


def _name(value: Any) -> str | None:
    """An id as text, or None. Raising would let one record silence its silo."""
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, float | np.floating):
        return _name(int(value)) if value.is_integer() else None
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    try:
        number = operator.index(value)
    except (TypeError, ValueError):
        return None
    return None if isinstance(value, bool) or abs(number) >= _EXACT else str(number)
