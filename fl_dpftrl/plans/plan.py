"""A guarantee as users meet it: with its errors, its statement and its file."""

import json
import math
import os
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fl_dpftrl.plans import plan_file
from fl_dpftrl.plans.guarantee import Guarantee
from fl_dpftrl.plans.statement import TRUSTED_SERVER, format_statement
from fl_dpftrl.spelling import printable

MAX_MATRIX_ROUNDS = 16_384


@dataclass(frozen=True, eq=False, repr=False)
class Plan(Guarantee):
    """The noise of a whole run, and its guarantee. Made by `make_plan` or `Plan.load`.

    A plan stores no ε and no sensitivity. It derives both from the matrix that makes the noise.
    Printed, it is a privacy statement.

    Attributes
    ----------
    mechanism : str
        The chosen mechanism's name, or "matrix" for your own.
    noise_multiplier : float
        The standard deviation of the independent draws, in clipping norms.
    delta : float
        The δ that goes with `epsilon`.
    """

    @property
    def unit(self) -> str:
        """What the guarantee hides: "node", or "record" for one person in a silo."""
        return self.rule.unit

    @property
    def participation(self) -> str:
        """The rule: "separated", "cyclic" or "sampled"."""
        return self.rule.name

    @property
    def population(self) -> int | None:
        """The units that the plan was made for, if it was told."""
        return self.rule.population

    @property
    def cohort(self) -> int | None:
        """The units that it expects in a round, which is the divisor of the sum."""
        return self.rule.cohort

    @property
    def statistics(self) -> float:
        """About the share of the budget, in μ², that `describe` may spend."""
        return float(self.arguments.get("statistics", 0.0))

    @property
    def holdout(self) -> float:
        """The share of the units that never train, and that `score` asks."""
        return self.rule.holdout

    @property
    def min_separation(self) -> int:
        """The least difference between two rounds of one unit."""
        return self.rule.limits.min_separation

    @property
    def max_participations(self) -> int:
        """The most rounds that one unit takes part in."""
        return self.rule.limits.max_participations

    @cached_property
    def rmse(self) -> float:
        """The root mean square, over the rounds, of the noise in a running sum."""
        return self.noise_multiplier * math.sqrt(self._row_errors.mean())

    @cached_property
    def max_error(self) -> float:
        """The largest standard deviation of the noise in a running sum, in clipping norms."""
        return self.noise_multiplier * math.sqrt(self._row_errors.max())

    @property
    def arguments(self) -> dict[str, Any]:
        """What `make_plan` was asked for, normalised, so that equal calls give equal values."""
        return dict(json.loads(self._arguments))

    def noising_matrix(self) -> NDArray[np.float64]:
        """M, unscaled: round t adds `noise_multiplier` × clipping norm × (row t of M)·Z."""
        if self.rounds > MAX_MATRIX_ROUNDS:
            raise ValueError(
                f"noising_matrix() is limited to {MAX_MATRIX_ROUNDS:,} rounds, and this plan has "
                f"{self.rounds:,}. Training does not need the matrix."
            )
        return self.factorization.noising_matrix()

    def statement(self) -> dict[str, Any]:
        """The privacy statement, ready for `json.dumps`. An infinite ε, μ or ρ is None."""
        exact = self.factorization.sensitivity(self.rule.limits, self.rounds).exact
        mus = self._statistics_mu, math.hypot(self._statistics_mu, self._scores_mu)
        entries: dict[str, Any] = {
            "epsilon": self.epsilon,
            "delta": self.delta,
            "rounds": self.rounds,
            "participation": self.rule.name,
            "min_separation": self.min_separation,
            "max_participations": self.max_participations,
            "mechanism": self.mechanism,
            "noise_multiplier": self.noise_multiplier,
            "sensitivity": self.sensitivity,
            "sensitivity_is_exact": exact,
            "rmse": self.rmse,
            "max_error": self.max_error,
            **self.rule.words(self.factorization, self.noise_multiplier, self.delta, *mus),
        }
        if self._statistics_mu or self.holdout:
            entries |= {"statistics": self.statistics, "holdout": self.holdout}
            entries |= {"statistics_mu": self._statistics_mu, "scores_mu": self._scores_mu}
        entries["assumptions"].insert(0, TRUSTED_SERVER[self.unit])
        return {name: None if value == math.inf else value for name, value in entries.items()}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the plan as JSON. A Flower app bundle takes the file if its name ends in .json."""
        Path(path).write_bytes(plan_file.dumps(self))

    @staticmethod
    def load(path: str | os.PathLike[str]) -> "Plan":
        """Read a saved plan, and compute its sensitivity and ε again from its matrix.

        Raises a ValueError that names the file if it is damaged, edited or of a newer format.
        """
        with open(path, "rb") as file:
            return plan_file.loads(file.read(plan_file.MAX_BYTES + 1), os.fspath(path), Plan)

    def __str__(self) -> str:
        return printable(format_statement(self.statement()))

    def __repr__(self) -> str:
        shown = ["mechanism", "rounds", "min_separation", "max_participations", "epsilon", "delta"]
        if self.cohort is not None:
            shown += ["unit", "participation", "population", "cohort"]
        return f"Plan({', '.join(f'{name}={getattr(self, name)!r}' for name in shown)})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Plan) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    @property
    def _identity(self) -> tuple[object, ...]:
        matrix: Any = self.factorization
        parts = (np.asarray(getattr(matrix, field.name)).tobytes() for field in fields(matrix))
        noise = self.noise_multiplier, self._statistics_mu, self._scores_mu
        return (self.mechanism, *noise, self.delta, self.rule, *parts)

    @cached_property
    def _row_errors(self) -> NDArray[np.float64]:
        return self.factorization.row_errors()
