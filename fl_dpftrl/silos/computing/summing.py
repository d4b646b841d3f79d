"""The sum of people's gradients, which no person can move by more than the clipping norm."""

import traceback
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fl_dpftrl.parts.contract import Units
from fl_dpftrl.parts.norms import Balance
from fl_dpftrl.silos.choosing import People, Rows
from fl_dpftrl.silos.computing import slots
from fl_dpftrl.silos.computing.forms import (
    CANCELLATION,
    SHARE,
    TERMS,
    Dense,
    Forms,
    library,
    on_host,
    only,
)
from fl_dpftrl.silos.computing.sources import Arrays, Source, WrongSetupError
from fl_dpftrl.silos.protocol import Request

# The margin pays for a draw of this many people, however wrong the plan's population is.
_LEAST_BOUND = 2**20


class Measured(NamedTuple):
    """Of each person's sum over their rows: its forms, its norm, and the sum of their shares.

    The norm is that with the bias scaled, and the forms are as they came.
    """

    forms: Forms
    norms: NDArray[np.float64]
    shares: NDArray[np.float64] | None
    balances: NDArray[np.float64]


class GradientSum:
    """Its public attributes depend on records, and are for the silo's own log."""

    def __init__(self, request: Request, arrays: Arrays, balance: Balance | None = None) -> None:
        self._request, self._bias = request, balance and balance.bias
        self._bias_scale = balance.scale if balance else 1.0
        self._sizes = {key: arrays[key].size for key in request.keys}
        self._longest = request.clipping_norm / (1 + margin(request.most_units))
        self._total: Any = None
        self._norms, self._balances = [np.zeros(0)], [np.zeros(0)]
        self.people = self.failed = 0
        self.first_failure: tuple[str, str] | None = None
        """Its kind, which quotes no record, and its traceback."""
        self.first_retry = ""

    def add(self, source: Source, people: People) -> None:
        """Clip and add each person's mean gradient, a call at a time."""
        count, each = people.rows.shape
        self.people += count

        # Norms are taken at the call's own shape too, since their rounding scales the gradient.
        def measure(call: slots.Call) -> tuple[Measured, slots.Mask]:
            measured = self._measure(source.forms(call), len(call.rows) // each)
            return measured, np.isfinite(measured.norms)

        calls = slots.together(people, source.width(self._request), measure, self._retry)
        with np.errstate(all="ignore"):
            for some, places, measured in calls:
                if measured:
                    self._clip_and_add(measured, places, each)
                elif measured := self._apart(source, some):
                    self._clip_and_add(measured, 0 * places, each)
                del measured  # Or two calls' gradients would be held at once.

    @property
    def norms(self) -> NDArray[np.float64]:
        """Of each mean gradient that was added, before clipping, over the norm that it may have."""
        return np.concatenate(self._norms) / self._request.clipping_norm

    @property
    def units(self) -> Units:
        return replace(Units.of_updates(self.norms), balances=np.concatenate(self._balances))

    def is_below(self, least: float) -> bool:
        """Whether every gradient is shorter than `least`, and than that share of the norm."""
        return bool((self.norms * max(1, self._request.clipping_norm) < least).all())

    def flat(self) -> NDArray[np.float64]:
        return np.zeros(sum(self._sizes.values())) if self._total is None else on_host(self._total)

    def _apart(self, source: Source, person: People) -> Measured | None:
        sums: dict[str | None, Any] = {}
        try:
            for call, forms in slots.apart(person, source.chunk_rows, source.forms, self._retry):
                if len(call.rows) == person.rows.size:
                    unbuilt = self._measure(dict(forms), 1)
                    if np.isfinite(unbuilt.norms[0]):
                        return unbuilt
                for key in list(forms):
                    sums[key] = sums.get(key, 0) + forms.pop(key).summed()
            built = self._measure({key: Dense(x[None]) for key, x in sums.items()}, 1)
        except Exception as error:
            ours = isinstance(error, WrongSetupError)
            kind = str(error) if ours else f"gradients raised {type(error).__name__}"
            self._fail(kind, traceback.format_exc())
            return None
        if np.isfinite(built.norms[0]):
            return built
        self._fail("the gradient holds NaN or infinity", "")
        return None

    def _clip_and_add(self, measured: Measured, places: Rows, each: int) -> None:
        """Only the people at `places` are added. Each has `each` rows."""
        forms, norms, shares = measured.forms, measured.norms[places], np.ones(len(places))
        if len(places) < len(measured.norms):
            for key in forms:
                forms[key] = only(forms[key], places)
        if measured.shares is not None:  # Whatever an adapter says, nobody gets more than the norm.
            shares = np.nan_to_num(measured.shares[places] / each).clip(0, 1)
        self._norms.append(np.where(shares > 0, norms / each / shares, 0))
        self._balances.append(measured.balances[places])
        longest = np.where(norms > 0, shares * self._longest / norms, np.inf)
        like = next(x for form in forms.values() for x in vars(form).values())
        xp = library(like)
        if self._total is None:
            self._total = xp.zeros(sum(self._sizes.values()), dtype=xp.float64, device=like.device)
        weights = xp.asarray(np.minimum(1 / each, longest), device=like.device)
        start = 0
        for key, size in self._sizes.items():
            own = weights * self._bias_scale if key == self._bias else weights
            forms[key].add_to(self._total[start : start + size], own)
            start += size

    def _measure(self, forms: Forms, people: int) -> Measured:
        # Each form is dropped as soon as it has been widened.
        pooled = {key: forms.pop(key).pooled(people) for key in list(forms)}
        shares = on_host(pooled.pop(SHARE).dense())[:, 0] if SHARE in pooled else None
        squares = {key: form.squares() for key, form in pooled.items()}
        bias = on_host(squares.pop(self._bias)) if self._bias in squares else 0.0
        others = on_host(sum(squares.values())) if squares else np.zeros(people)
        norms = np.sqrt(others + bias * self._bias_scale**2)
        return Measured(pooled, norms, shares, np.sqrt(others / bias))

    def _retry(self, error: Exception) -> None:
        is_a_branch = isinstance(error, slots.RowsDisagreeError) and not error.args
        if not self.first_retry and not is_a_branch:
            self.first_retry = "".join(traceback.format_exception(error))

    def _fail(self, kind: str, details: str) -> None:
        self.failed += 1
        self.first_failure = self.first_failure or (kind, details)


def margin(most_units: int) -> float:
    """How much shorter than the clipping norm a gradient must be, relatively, to pay for rounding.

    With u = 2⁻⁵³ and n people, adding them up in any order is off by under n²·u / 2 norms, and
    multiplying out `Outer` forms by under 2·n·TERMS·CANCELLATION·u. That holds for the sum with a
    person and for the sum without. The last term covers the person's own norm and weight, and the
    server's projection and sum over silos.
    """
    n = max(most_units, _LEAST_BOUND)
    return 1.01 * (n * n + 4 * n * TERMS * CANCELLATION) * 2.0**-53 + 2.0**-15
