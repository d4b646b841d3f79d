"""Which people a round takes, and which of their rows. One person never changes another's odds."""

import hashlib
import itertools
from collections.abc import Collection, Iterator, Mapping, Set
from dataclasses import dataclass
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from fl_dpftrl.aggregation.randomness import derive, sample
from fl_dpftrl.rules.ids import first_spelling, names_of, rounded_among, short_float_type, values_of
from fl_dpftrl.rules.turns import Holdout, Turns
from fl_dpftrl.silos.own_log import NOT_COVERED, log
from fl_dpftrl.silos.protocol import Request

Rows: TypeAlias = NDArray[np.int64]

_ROUNDED = (
    "floats that may stand for several people each: fractions, float32, values of 2**53 or more, "
    "or text such as 1.23457E+15. One missing id makes pandas turn a column of integers into "
    "floats. Read the ids from their source as text, in pandas with dtype=str."
)
_TWICE = (
    "people of this round also have rows in another group, under another spelling of their id. "
    "Version 0.1 began this run so, and ε holds for each spelling by itself. To count such a "
    "person once from now on, give all their rows one of the spellings that they have."
)


def check_ids(ids: Collection[Any], request: Request) -> None:
    """Refuse what is wrong with the column. In a consortium, that is only ever its type."""
    listed = hasattr(ids, "to_pylist") or isinstance(ids, Collection)
    if (
        not listed
        or isinstance(ids, str | bytes | Set | Mapping)
        or len(getattr(ids, "shape", [0])) != 1
    ):
        raise ValueError("ids must be a list, array or Series with one id for each row.")
    if request.grouped and (isinstance(ids, range) or type(ids).__name__ == "RangeIndex"):
        raise ValueError(
            f"ids is a {type(ids).__name__}, which gives the rows' positions. This plan puts "
            "people in groups by their id, so removing one row would move everyone after it "
            "to another, and break the guarantee. Give a column of permanent ids. If "
            "there is none, number the rows once, as with table['id'] = range(len(table)), "
            "save the table with that column, and give ids=table['id'] from then on."
        )
    if kind := short_float_type(ids):
        raise ValueError(
            f"ids has the type {kind}, whose few digits can give several people one id. Read "
            "them from their source as text or integers: converting now brings no digit back."
        )
    values = values_of(ids)
    if rounded := rounded_among(values):
        log.error("%s %d rows are left out. Their ids are %s", NOT_COVERED, len(rounded), _ROUNDED)
        # Only a trusted server gives a key to seal the reply to, and only it may learn this.
        # Different ids are counted, so that one person's odd id never stops the others.
        if request.reply_key and len(set(rounded)) > len({*names_of(values)} - {None}):
            raise ValueError(f"Most ids are {_ROUNDED}")


@dataclass(frozen=True)
class Table:
    """Who owns each row. Within one call, a person is known by the number of their first row.

    `ids` are the rows' names, and `grouped_by` is what is hashed to find their groups.
    """

    ids: list[Any]
    grouped_by: list[Any]
    owners: Rows
    people: Rows
    rows_without_id: int

    @classmethod
    def of(cls, ids: Collection[Any], request: Request) -> Self:
        """For ids that `check_ids` has accepted."""
        values = values_of(ids)
        names = names_of(values)
        grouped_by: list[Any] = names
        persons: list[Any] = names
        if request.first_spellings and request.groups > 1:
            # An id that moved to another group could take part again too soon. So each row stays
            # in its group, and a person's spellings count once where they share the round.
            grouped_by = [first_spelling(x) or b"" for x in values]
            turns, turn = Turns(request.groups, request.probability), np.zeros(len(names), bool)
            turn[turns.members(request.server_round, grouped_by, request.group_key)] = True
            persons = [name and (name, now) for name, now in zip(names, turn.tolist(), strict=True)]
            if twice := len({*persons}) - len({*names}):
                log.warning("%s %d %s", NOT_COVERED, twice, _TWICE)
        first: dict[object, int] = {None: -1}
        owners = np.fromiter(
            map(first.setdefault, persons, itertools.count()), np.int64, len(names)
        )
        people = np.flatnonzero(owners == np.arange(len(owners)))
        return cls(names, grouped_by, owners, people, int((owners < 0).sum()))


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
    people, ids = table.people, table.grouped_by
    if turns.groups > 1:
        ids = ids if len(people) == len(ids) else [ids[person] for person in people.tolist()]
        people = people[turns.members(request.server_round, ids, request.group_key)]
    ids = [table.ids[person] for person in people.tolist()]
    if request.holdout or scoring:
        members = np.flatnonzero(
            Holdout(request.holdout, request.holdout_key).holds(ids) == scoring
        )
        people, ids = people[members], [ids[member] for member in members.tolist()]
    # BLAKE2 after a secret prefix is a keyed hash, and four times as quick as an HMAC.
    hashes = b"".join([hashlib.blake2s(key + name).digest() for name in ids])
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
