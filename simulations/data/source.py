"""Where a simulation's data comes from, and how to read it."""

import os
from dataclasses import dataclass, field, fields
from functools import partial
from typing import Any

from fl_dpftrl.checks import choice, flag, real, whole
from fl_dpftrl.simulations.data import limits


def setting(default: Any, help: str, check: Any, **bounds: Any) -> Any:
    """A field that is also an option of the command. `check(name, value)` gives its value."""
    return field(default=default, metadata={"help": help, "check": partial(check, **bounds)})


def text(name: str, value: object) -> str:
    if isinstance(value, str) and value.strip():
        return value
    raise ValueError(f"{name} must be text that is not empty, and is {value!r}.")


def _columns(name: str, value: object) -> tuple[str, ...]:
    if not isinstance(value, list | tuple):
        raise ValueError(f"{name} must be a list of column names, and is {value!r}.")
    return tuple(text(name, each) for each in value)


def one_of(*options: str) -> Any:
    return partial(choice, options=options)


_nodes = partial(whole, at_most=limits.NODES)


@dataclass(frozen=True)
class DataSource:
    """What `load_federation` loads, in JSON values that docs/reference/data.md explains."""

    data: str = setting(
        "mnist-5k",
        "mnist-5k, fashion-mnist, a table's file, a folder of IDX files or flwr:NAME.",
        text,
    )
    label_column: str | None = setting(None, "The column to predict. By default 'label'.", text)
    user_column: str | None = setting(None, "The column that says whose row it is.", text)
    partition: str = setting(
        "iid", "How rows are dealt to nodes or silos: iid or dirichlet.", one_of("iid", "dirichlet")
    )
    population: int | None = setting(
        None, "The number of nodes. By default the data's own.", _nodes
    )
    dirichlet_alpha: float = setting(
        0.5, "The smaller, the fewer classes a node sees.", real, at_least=1e-3, at_most=1e6
    )
    test_fraction: float = setting(
        0.2, "The share held out, if the data has no test split.", real, above=0, below=1
    )
    scaling: str = setting(
        "standard", "For numeric columns: standard, log or none.", one_of("standard", "log", "none")
    )
    text_columns: tuple[str, ...] = setting((), "A column to read as text.", _columns)
    text_features: int = setting(
        512, "The width of the hashed text features.", whole, at_most=2**16
    )
    ignore_columns: tuple[str, ...] = setting((), "A column to leave out.", _columns)
    encoding: str = setting("utf-8", "The encoding of a text file.", text)
    decimal: str | None = setting(None, "The decimal mark, where the numbers leave it open.", text)
    subset: str | None = setting(None, "The subset of a Flower Datasets source.", text)
    task: str = setting(
        "classification",
        "classification, or regression to predict a number.",
        one_of("classification", "regression"),
    )
    silos: int | None = setting(None, "Deal the records to this many silos.", _nodes)
    silo_column: str | None = setting(None, "The column with each row's silo.", text)
    sheet: str | None = setting(None, "The sheet of a workbook that has several.", text)
    column_names: tuple[str, ...] = setting(
        (), "The columns' names, for a file without a header.", _columns
    )
    no_header: bool = setting(False, "The file has no header, and its columns are 1, 2, 3...", flag)
    date_order: str | None = setting(
        None, "dmy, mdy or ymd, where the dates leave it open.", one_of("dmy", "mdy", "ymd")
    )
    drop_unlabelled: bool = setting(False, "Leave out the rows that have no label.", flag)

    def __post_init__(self) -> None:
        if isinstance(self.data, os.PathLike):
            object.__setattr__(self, "data", os.fspath(self.data))
        for each in fields(self):
            value = getattr(self, each.name)
            if value is not None or each.default is not None:
                object.__setattr__(self, each.name, each.metadata["check"](each.name, value))
        if "," in "".join(self.column_names):  # On the command line, commas part the names.
            raise ValueError(f"A name in column_names holds a comma: {self.column_names!r}.")
        if self.decimal not in (None, ".", ","):
            raise ValueError(f"decimal must be '.' or ',', and is {self.decimal!r}.")
        if self.silos and self.silo_column:
            raise ValueError("silos and silo_column both say what the silos are. Give only one.")
        if self.partition != "iid" and not self.silos and (self.silo_column or self.user_column):
            option = "silo_column" if self.silo_column else "user_column"
            raise ValueError(
                f"{option} says which node holds a row, so partition does not apply. "
                "Give only one of them."
            )

    @property
    def label(self) -> str:
        return self.label_column or "label"

    def refuse(self, *options: str, because: str = "") -> None:
        """Raise if one of these options is set, which would otherwise be ignored."""
        for name in options:
            if getattr(self, name) != getattr(DataSource, name):
                raise ValueError(f"{name} does not apply to {self.data}{because}.")
