"""The sum of people's gradients, which no person can move by more than the clipping norm."""

import traceback
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fl_dpftrl.silos.choosing import People, Rows
from fl_dpftrl.silos.computing import slots
from fl_dpftrl.silos.computing.forms import CANCELLATION, TERMS, Dense, Form, library, on_host, only
from fl_dpftrl.silos.computing.sources import Arrays, Source, WrongGradientsError
from fl_dpftrl.silos.protocol import Request

# The margin pays for a draw of this many people, however wrong the plan's population is.
_LEAST_BOUND = 2**20

Measured = tuple[dict[str, Form], NDArray[np.float64]]


class GradientSum:
    """Its public attributes depend on records, and are for the silo's own log."""

    def __init__(self, request: Request, arrays: Arrays) -> None:
        self._request = request
        self._sizes = {key: arrays[key].size for key in request.keys}
        self._longest = request.clipping_norm / (1 + margin(request.most_units))
        self._total: Any = None
        self._norms = [np.zeros(0)]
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
            forms, norms = _measure(source.forms(call), len(call.rows) // each)
            return (forms, norms), np.isfinite(norms)

        calls = slots.together(people, source.width(self._request), measure, self._retry)
        with np.errstate(all="ignore"):
            for some, places, measured in calls:
                if measured := measured or self._apart(source, some):
                    self._clip_and_add(*measured, places, each)
                del measured  # Or two calls' gradients would be held at once.

    @property
    def norms(self) -> NDArray[np.float64]:
        """Of each mean gradient that was added, before clipping, in clipping norms."""
        return np.concatenate(self._norms) / self._request.clipping_norm

    def flat(self) -> NDArray[np.float64]:
        return np.zeros(sum(self._sizes.values())) if self._total is None else on_host(self._total)

    def _apart(self, source: Source, person: People) -> Measured | None:
        sums: dict[str, Any] = {}
        try:
            for call, forms in slots.apart(person, source.chunk_rows, source.forms, self._retry):
                if len(call.rows) == person.rows.size:
                    unbuilt, norms = _measure(dict(forms), 1)
                    if np.isfinite(norms[0]):
                        return unbuilt, norms
                for key in list(forms):
                    sums[key] = sums.get(key, 0) + forms.pop(key).summed()
            built, norms = _measure({key: Dense(x[None]) for key, x in sums.items()}, 1)
        except Exception as error:
            ours = isinstance(error, WrongGradientsError)
            kind = str(error) if ours else f"gradients raised {type(error).__name__}"
            self._fail(kind, traceback.format_exc())
            return None
        if np.isfinite(norms[0]):
            return built, norms
        self._fail("the gradient holds NaN or infinity", "")
        return None

    def _clip_and_add(
        self, forms: dict[str, Form], norms: NDArray[np.float64], places: Rows, each: int
    ) -> None:
        """`forms` and `norms` are of sums over `each` rows. Only those at `places` are added."""
        if len(places) < len(norms):
            norms = norms[places]
            for key in forms:
                forms[key] = only(forms[key], places)
        self._norms.append(norms / each)
        like = next(x for form in forms.values() for x in vars(form).values())
        xp = library(like)
        if self._total is None:
            self._total = xp.zeros(sum(self._sizes.values()), dtype=xp.float64, device=like.device)
        weights = xp.asarray(np.minimum(1 / each, self._longest / norms), device=like.device)
        start = 0
        for key, size in self._sizes.items():
            forms[key].add_to(self._total[start : start + size], weights)
            start += size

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


def _measure(forms: dict[str, Form], people: int) -> Measured:
    # Each form is dropped as soon as it has been widened.
    pooled = {key: forms.pop(key).pooled(people) for key in list(forms)}
    return pooled, np.sqrt(on_host(sum(form.squares() for form in pooled.values())))
