"""Ten times the work, against a tenth of it, on one core."""

from collections.abc import Callable, Iterator
from functools import partial

from benchmarks.harness import Row, in_turn, one_core, ratio, seconds, timed
from benchmarks.server import Server, models, ours

# "About ten times": the smaller run has more of its data in the processor's cache.
MOST = 12


def run() -> Iterator[Row]:
    with one_core():
        yield _growth("100 M parameters, 10 replies", _by_parameters, 100_000_000)
        yield _growth("a cohort of 1,000, 400,000 parameters", _by_cohort, 1000)
        yield _growth("1,000 rounds, 10 replies of 8,000 parameters", _by_rounds, 1000)


def _growth(work: str, prepare: Callable[[int], Callable[[], float]], size: int) -> Row:
    whole, tenth = in_turn(prepare(size), prepare(size // 10), repeats=3)
    growth, text = ratio(whole, tenth)
    return Row(work, seconds(whole), seconds(tenth), text, f"≤ {MOST}×", growth <= MOST)


def _by_parameters(size: int) -> Callable[[], float]:
    return Server(ours(10), 10, models(5, size)).round


def _by_cohort(cohort: int) -> Callable[[], float]:
    """At this size both cohorts use the compiled loops and a float64 sum."""
    return Server(ours(cohort), cohort, models(cohort, 400_000)).round


def _by_rounds(rounds: int) -> Callable[[], float]:
    replies = models(10, 8000)

    def whole_run() -> float:
        strategy = ours(10, rounds)
        server = Server(strategy, 10, replies)
        return timed(partial(strategy.start, server.grid, server.arrays))

    return whole_run
