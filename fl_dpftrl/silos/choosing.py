"""Which people a round takes, and which of their rows. One person never changes another's odds."""

import hashlib
import itertools
import operator
from collections.abc import Collection, Iterator, Mapping, Set
from dataclasses import dataclass
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from fl_dpftrl.aggregation.randomness import derive, sample
from fl_dpftrl.rules.turns import Holdout, Turns, spelled
from fl_dpftrl.silos.protocol import Request

Rows: TypeAlias = NDArray[np.int64]

# One missing id makes pandas turn a column of integers into floats, which are exact below this.
# A larger number is therefore no id in either type, or that one record would remove the others.
_EXACT = 2**53


def check_ids(ids: Collection[Any], grouped: bool) -> None:
    """Refuse what is wrong whatever the ids are. `grouped` is whether the plan hashes them."""
    listed = isinstance(ids, Collection) and not isinstance(ids, str | bytes | Set | Mapping)
    if not listed or getattr(ids, "ndim", 1) != 1:
        raise ValueError("ids must be a list, array or Series with one id for each row.")
    if grouped and (isinstance(ids, range) or type(ids).__name__ == "RangeIndex"):
        raise ValueError(
            f"ids is a {type(ids).__name__}, which gives the rows' positions. This plan puts "
            "people in groups by their id, so removing one row would move everyone after it "
            "to another, and break the guarantee. Give a column of permanent ids. If "
            "there is none, number the rows once, as with table['id'] = range(len(table)), "
            "save the table with that column, and give ids=table['id'] from then on."
        )


@dataclass(frozen=True)
class Table:
    """Who owns each row. Within one call, a person is known by the number of their first row."""

    ids: list[Any]
    owners: Rows
    people: Rows
    rows_without_id: int

    @classmethod
    def of(cls, ids: Collection[Any], grouped: bool) -> Self:
        check_ids(ids, grouped)
        names: list[Any] = ids.tolist() if hasattr(ids, "tolist") else list(ids)
        kinds = set(map(type, names))
        if not (kinds == {str} or (kinds == {int} and max(map(abs, names)) < _EXACT)):
            names = [_name(value) for value in names]
        first: dict[object, int] = {None: -1}
        owners = np.fromiter(map(first.setdefault, names, itertools.count()), np.int64, len(names))
        people = np.flatnonzero(owners == np.arange(len(owners)))
        return cls(names, owners, people, int((owners < 0).sum()))


@dataclass(frozen=True)
class People:
    """People with equally many rows, one line for each. A row's tag is a secret random number."""

    rows: Rows
    tags: Rows

    def __getitem__(self, chosen: Any) -> "People":
        return People(self.rows[chosen], self.tags[chosen])


def draw(table: Table, request: Request, key: bytes) -> tuple[Rows, Rows]:
    """The people whose group has this round and whose own coin comes up, and a secret of each.

    Both come from `key` and the person's id alone, so that they are the same whoever else is in the
    table. `key` must be secret, and new in each attempt. Scores take all who are held out.
    """
    scoring = request.kind == "scores"
    turns = Turns(1, 1.0) if scoring else Turns(request.groups, request.probability)
    people, everyone = table.people, len(table.people) == len(table.ids)
    ids = table.ids if everyone else [table.ids[person] for person in people.tolist()]
    if turns.groups > 1:
        members = turns.members(request.server_round, ids, request.group_key)
        people, ids = people[members], [ids[member] for member in members.tolist()]
    if request.holdout or scoring:
        members = np.flatnonzero(
            Holdout(request.holdout, request.holdout_key).holds(ids) == scoring
        )
        people, ids = people[members], [ids[member] for member in members.tolist()]
    # BLAKE2 after a secret prefix is a keyed hash, and four times as quick as an HMAC.
    hashes = b"".join([hashlib.blake2s(key + name).digest() for name in spelled(ids)])
    coins, secrets, *_ = np.frombuffer(hashes, "<u8").reshape(-1, 4).T
    # The chance is rounded down, to 53 bits.
    lucky = coins >> 11 < int(turns.probability * 2**53)
    return people[lucky], (secrets[lucky] >> 2).astype(np.int64)


def rows_of(table: Table, people: Rows, secrets: Rows, most: int, key: bytes) -> Iterator[People]:
    """All the rows of each of `people`, who are in order, or `most` of them at random."""
    rows = np.flatnonzero(np.isin(table.owners, people))
    rows = rows[np.argsort(table.owners[rows], kind="stable")]
    starts = np.flatnonzero(np.diff(table.owners[rows], prepend=-1))
    counts = np.diff(starts, append=len(rows))
    for many in np.flatnonzero(counts > most):
        picked = sample(derive(key, secrets[many]), counts[many], most)
        rows[starts[many] + np.arange(most)] = rows[starts[many] + picked]
    counts = np.minimum(counts, most)
    for count in np.unique(counts):
        alike, each = counts == count, np.arange(count)
        yield People(rows[starts[alike, None] + each], secrets[alike, None] + each)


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
