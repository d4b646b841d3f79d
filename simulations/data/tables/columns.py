"""From a table's columns to labels, users and features, with a note on every choice made."""

import math
from typing import Any

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from fl_dpftrl.simulations.data.labelled import LabelledRows
from fl_dpftrl.simulations.data.source import DataSource
from fl_dpftrl.simulations.data.tables.arrays import as_numbers
from fl_dpftrl.simulations.data.tables.categories import (
    Codes,
    read_classes,
    read_owners,
    with_users,
)
from fl_dpftrl.simulations.data.tables.features import Blocks, features_of
from fl_dpftrl.simulations.data.tables.kinds import parse_columns
from fl_dpftrl.simulations.data.tables.table import (
    MISSING,
    NO_LABEL,
    RawTable,
    among,
    first,
    listed,
    matches,
    quoted,
)

_LARGEST = 1e30
_TOTAL = r"^((grand|sub)[ -]?)?(totals?|sum|summe|gesamt):?$"


def labelled_rows(table: RawTable, source: DataSource) -> LabelledRows:
    if not table.columns:
        raise ValueError(f"{table.name} is empty.")
    label = table.find(source.label, "label_column")
    user = source.user_column and table.find(source.user_column, "user_column")
    silo = source.silo_column and table.find(source.silo_column, "silo_column")
    for name in (label, user):
        if name and (label, user, silo).count(name) > 1:
            raise ValueError(f"Two of label_column, user_column and silo_column are both {name!r}.")
    unused = {label, user, silo} | {table.find(n, "ignore_columns") for n in source.ignore_columns}
    text = {table.find(name, "text_columns") for name in source.text_columns}
    if not (names := [name for name in table.columns if name not in unused]):
        raise ValueError(f"{table.name} has no column left to use as a feature.")

    table = with_users(table, user) if user else table
    regression = source.task == "regression"
    absent = MISSING if regression else NO_LABEL if source.drop_unlabelled else ("",)
    unlabelled = among(table.text(label), ("",) if label in text else absent)
    if source.drop_unlabelled:
        spelled = listed(sorted(pc.unique(table.text(label).filter(unlabelled)).to_pylist()))
        table = table.without(unlabelled, f"Rows without a label ({spelled})")
    if not len(table):
        raise ValueError(f"{table.name} has no rows.")
    examined = [name for name in ([*names, label] if regression else names) if name not in text]
    numbers, days = _read_numbers(table, examined, source)
    _refuse_totals(table, numbers)
    if not source.drop_unlabelled:
        advice = "Fill it in, or set drop_unlabelled to leave such rows out."
        table.refuse(unlabelled, label, f"the label is missing. {advice}")

    notes, classes = list(table.notes), tuple[str, ...]()
    features = features_of(table, names, numbers, days, source, notes)
    if regression:
        labels = _measurements(table, label, numbers.get(label))
    else:
        labels, classes = read_classes(table, label, label in text, notes)
    users = read_owners(table, user, "user", notes) if user else None
    silos = _read_silos(table, silo, users, notes) if silo else None
    if not user:
        notes.append(
            "No user column was given: each row is protected, not a person who has several."
            if source.silos or silo
            else "No user column was given: a person with rows on several nodes is not covered."
        )
    learned = f"The set of {len(classes):,} classes, the" if classes else "The"
    notes.append(
        f"{learned} columns' types and every count in these notes are read from the data, outside "
        "the guarantee."
    )
    in_test = table.row_numbers > (table.last_training_row or math.inf)
    return LabelledRows(features, labels, classes, users, in_test, tuple(notes), silos)


def _read_numbers(table: RawTable, names: list[str], source: DataSource) -> tuple[Blocks, Blocks]:
    """The columns that are or spell numbers, and those that hold dates."""
    numbers = {name: block for name in names if (block := as_numbers(table, name)) is not None}
    spelled, days = parse_columns(table, [name for name in names if name not in numbers], source)
    numbers |= {name: values[:, None] for name, values in spelled.items()}
    for name, block in numbers.items():
        if block.dtype.kind == "f":
            largest = np.fmax.reduce(np.abs(block).reshape(len(block), -1), axis=1)
            problem = f"a number is infinite, or larger than {_LARGEST:g}."
            table.refuse(largest > np.float64(_LARGEST), name, problem)
    return numbers, days


def _refuse_totals(table: RawTable, numbers: Blocks) -> None:
    """A last row that sums the others would pass for one more user or class."""
    for name, column in table.columns.items() if table.separator else ():
        if column.type == "string" and matches(column[-1:].fill_null(""), _TOTAL)[0]:
            ends = [(np.nansum(block[:-1]), block[-1].sum()) for block in numbers.values()]
            # A spreadsheet rounds the cells and their total separately.
            if any(last and math.isclose(total, last, rel_tol=0.01) for total, last in ends):
                last_row = np.arange(len(table)) == len(table) - 1
                table.refuse(last_row, name, "{} marks a row of totals. Remove it.")


def _measurements(table: RawTable, name: str, values: NDArray[Any] | None) -> NDArray[Any]:
    if values is None:
        raise ValueError(
            f"{table.name}: regression needs one number in each row of {quoted(name)}. For "
            "classes, use --task classification."
        )
    labels = values.astype(np.float32).ravel()
    if labels.min() == labels.max():
        raise ValueError(f"{table.name}: every label is {labels[0]:g}, so none needs predicting.")
    return labels


def _read_silos(table: RawTable, name: str, users: Codes | None, notes: list[str]) -> Codes:
    silos = read_owners(table, name, "silo", notes)
    if users is not None:
        first_rows = np.unique(users, return_index=True)[1][users]
        if (row := first(silos != silos[first_rows])) is not None:
            raise table.error(
                row,
                name,
                f"this person is also in the silo of {table.cell(first_rows[row], name)}. The "
                "guarantee needs a person's records to lie in one silo. Move them there or, if "
                "these are two people, give them different ids.",
            )
    return silos
