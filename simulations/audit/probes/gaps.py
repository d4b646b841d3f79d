"""A probe of floating point: do the values that a model can take depend on one unit's update?

Noise with few digits cannot reach every weight, and which weights it reaches depends on the sum.
In each run a coin decides whether a target's update is changed by a trace, so faint that the noise
hides it in all the runs together. An observer bets on the coin, by which earlier runs released
exactly the same values.

Bets on a fair coin win `_ODDS` times their stake with a chance of at most 1 / `_ODDS` (Ville's
inequality). That holds whatever is done with the noisy sum, so it needs neither a linear optimiser
nor independent coordinates.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from scipy import special

from fl_dpftrl.simulations.audit.report import Probe, Verdict
from fl_dpftrl.simulations.audit.trials.play import StoppedError, play
from fl_dpftrl.simulations.audit.trials.stand_in import SMALLEST_ARRAY, StandInModel, Values
from fl_dpftrl.simulations.audit.trials.subject import Reply, Subject

_ODDS = 2e6
_MOST_RUNS, _WIDEST = 100, 1 << 17
# In standard deviations of the noise, on each value. That is many steps of a float32, and over all
# runs and values it is μ < 0.06, which takes a false alarm from 1 / _ODDS to under 7e-7.
_TRACE = 2.0**-16
_WORK = 1 << 23  # The values in all the replies of one run.
_MOST_PUSHING = 256
_TRIES = 24
_RUNS_FOR_A_TRACE = 20
_STRETCHES = 16
_NEARLY_ALL = 0.9  # Even on a grid, the tails keep giving new values.


def probe_gaps(subject: Subject, rng: np.random.Generator) -> Probe:
    try:
        verdict, finding = _bet_on_coins(_Trial.of(subject), rng)
    except StoppedError as error:
        verdict, finding = "inconclusive", f"A run on a wider model failed. {error.quoted}"
    return Probe("rounding-gaps", verdict, finding)


def _bet_on_coins(trial: "_Trial", rng: np.random.Generator) -> tuple[Verdict, str]:
    if not (found := _calibrate(trial)):
        return "inconclusive", "There is too little noise to hide any change of an update."
    lean, trace, example = found
    leans = [lean, lean * (1 - trace)]
    observer, log_winnings, right = _Observer(example), [0.0], 0
    for run in range(1, _MOST_RUNS + 1):
        coin = int(rng.integers(2))
        values = np.unique(trial.release(lean, leans[coin]))
        matches = observer.matches(values)
        if np.mean(matches[1 - coin] > 0) >= _NEARLY_ALL:
            return "pass", "Different updates lead to the same values, as they do on a grid."
        bet = observer.log_odds(values, matches) * (1 if coin else -1)
        log_winnings.append(log_winnings[-1] + math.log(2 * special.expit(bet)))
        right += bet > 0
        if log_winnings[-1] >= math.log(_ODDS):
            return "fail", (
                "The model's last digits show a change of one update that is far below the noise. "
                f"They gave it away in {right} of {run} runs."
            )
        observer.learn(values, matches, coin)
        if run % _RUNS_FOR_A_TRACE == 0 and log_winnings[-1] < log_winnings[-10] + 1:
            # Two sums may happen to leave nearly the same gaps, so try another.
            leans[1] = lean * (1 - trace * rng.uniform(0.5, 1))
            observer.forget_heads()
    return "inconclusive", "The values lie on no coarse grid, and may have gaps too fine to see."


@dataclass(frozen=True)
class _Trial:
    """Runs to the first step of a wide model, in which `pushing` units raise every value alike.

    The push carries the noise's coarse outer values to near zero, where floats are fine enough to
    show the gaps between them. Without it, noise that is scaled by a power of two shows none.
    """

    subject: Subject
    pushing: int

    @classmethod
    def of(cls, subject: Subject) -> "_Trial":
        cohort, model = subject.cohort, subject.model
        usually_asked = cohort - 3 * math.sqrt(cohort) if subject.turns else cohort
        pushing = min(max(int(usually_asked), 1), _MOST_PUSHING)
        replies = cohort if subject.silos or subject.absent is not None else pushing
        # A mechanism may keep a copy of the model for each round.
        work = max(replies * (subject.first_step + 1), subject.rounds // 8)
        width = min(_WIDEST, _WORK // work)
        size = SMALLEST_ARRAY * max(width // len(model.names) // SMALLEST_ARRAY, 1)
        return cls(replace(subject, model=StandInModel(model.names, model.trained, size)), pushing)

    def release(self, lean: float, target_lean: float) -> Values:
        """The step of all values but the first. The target is the first unit that is asked."""
        subject = self.subject
        usual, target = self._reply(lean), self._reply(target_lean)

        def answer(t: int, place: int, node: int) -> Reply | None:
            if t < subject.first_step or place >= self.pushing:
                return subject.absent
            return usual if place else target

        for _ in range(_TRIES):
            run = play(subject, answer, rounds=subject.first_step + 1)
            if len(run.asked[-1]) >= self.pushing:
                return np.asarray(run.changes[-1, 1:])
        raise StoppedError(f"The strategy kept asking fewer than {self.pushing:,}.")

    def _reply(self, lean: float) -> Reply:
        """The other values have `lean` times the norm of the first. Clipping keeps that ratio."""
        width = self.subject.model.width
        update = np.full(width, lean / math.sqrt(width - 1))
        update[0] = 1
        return Reply(update * self.subject.size / math.hypot(1, lean))


def _calibrate(trial: _Trial) -> tuple[float, float, Values] | None:
    """A lean whose push is within the noise, the share of it that makes a trace, and a release.

    The push is measured by ranks, which an optimiser such as Adam leaves as they are.
    """
    still, lean = np.sort(trial.release(0, 0)), 2.0
    if not still[0] < still[-1]:
        return None
    error = math.sqrt(2 / len(still))
    for _ in range(_TRIES):
        pushed = np.sort(trial.release(lean, lean))
        ranks = (still.searchsorted(pushed) + still.searchsorted(pushed, "right")) / 2
        above = np.clip(ranks.mean() / len(still), 1e-4, 1 - 1e-4)
        push = math.sqrt(2) * abs(special.ndtri(above))  # In standard deviations of the noise.
        if push <= 1:
            return lean, _TRACE * trial.pushing / (push + 5 * error), pushed
        lean /= max(push, 1.5) ** 2
    return None


class _Observer:
    """Remembers the values that followed tails (0) and heads (1), and how telling a match is.

    It learns that for each stretch of values apart, since an optimiser may flatten most of them.
    """

    def __init__(self, sorted_example: Values) -> None:
        self._edges = sorted_example[np.arange(1, _STRETCHES) * len(sorted_example) // _STRETCHES]
        self._seen, self._runs = [np.empty(0), np.empty(0)], np.zeros(2)
        # The matches, and the pairs of runs: first with the same coin, then with different ones.
        self._matched, self._pairs = np.zeros((2, _STRETCHES)), np.ones((2, 1))

    def matches(self, values: Values) -> NDArray[np.intp]:
        """For each side of the coin and each value, the number of earlier runs that released it."""
        return np.array(
            [seen.searchsorted(values, "right") - seen.searchsorted(values) for seen in self._seen]
        )

    def log_odds(self, values: Values, matches: NDArray[np.intp]) -> float:
        """Of heads, taking matches to be Poisson. Poor odds lose bets, and raise no alarm."""
        matched = self._matched + 2 * self._pairs / self._pairs.mean()
        same, different = np.log(matched / self._pairs)
        telling = np.maximum(same - different - 1.5 * np.sqrt((1 / matched).sum(axis=0)), 0)
        tails, heads = self._by_stretch(values, matches)
        excess = 2 * (heads * self._runs[0] - tails * self._runs[1]) / max(self._runs.sum(), 1)
        return float(np.clip(telling @ excess, -3, 3))

    def learn(self, values: Values, matches: NDArray[np.intp], coin: int) -> None:
        sides = [coin, 1 - coin]
        self._matched += self._by_stretch(values, matches)[sides]
        self._pairs += self._runs[sides, None]
        self._seen[coin] = np.sort(np.append(self._seen[coin], values), kind="stable")
        self._runs[coin] += 1

    def forget_heads(self) -> None:
        self._seen[1], self._runs[1] = np.empty(0), 0
        self._matched[1], self._pairs[1] = 0, 1

    def _by_stretch(self, values: Values, matches: NDArray[np.intp]) -> Values:
        stretch = self._edges.searchsorted(values)
        return np.array([np.bincount(stretch, side, _STRETCHES) for side in matches])
