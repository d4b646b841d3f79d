"""Tells how far a study has come: with bars on a terminal, and otherwise in lines."""

import logging
import time

from rich.progress import Progress

from fl_dpftrl.simulations.studies.contenders import Contender
from fl_dpftrl.simulations.studies.settings import Study
from fl_dpftrl.spelling import printable

_SECONDS_BETWEEN_LINES = 30


class Ticker:
    """Where `progress` is disabled, as it is under `run_study`, the lines go to the log."""

    def __init__(self, progress: Progress, study: Study, contenders: list[Contender]) -> None:
        self._progress, self._study = progress, study
        self._total = study.rounds * (study.tune + study.seeds)
        self._tasks = {
            each.key: progress.add_task(each.label, total=self._total) for each in contenders
        }
        self._runs = 0
        self._said_at = time.monotonic()
        parts = f"{study.tune:,} to tune and " if study.tune else ""
        self._say(
            f"This study makes {'up to ' if study.tune else ''}{_count(study.runs, 'run')} of "
            f"{_count(study.rounds, 'round')}: {_count(len(contenders), 'row')}, with {parts}"
            f"{_count(study.seeds, 'seed')}."
        )

    def begin(self, contender: Contender) -> None:
        self._runs, self._round = self._runs + 1, 0
        self._contender = contender

    def advance(self, rounds: int = 1) -> None:
        self._round += rounds
        self._progress.advance(self._tasks[self._contender.key], rounds)
        if time.monotonic() - self._said_at > _SECONDS_BETWEEN_LINES:
            self._line(f"round {self._round:,}")

    def end(self, outcome: str) -> None:
        self._progress.advance(self._tasks[self._contender.key], self._study.rounds - self._round)
        self._line(outcome)

    def complete(self, contender: Contender) -> None:
        self._progress.update(self._tasks[contender.key], completed=self._total)

    def _line(self, news: str) -> None:
        if self._progress.disable or not self._progress.console.is_terminal:
            self._say(
                f"Run {self._runs:,} of {self._study.runs:,}: {self._contender.label}, {news}"
            )

    def _say(self, line: str) -> None:
        self._said_at = time.monotonic()
        if self._progress.disable:
            logging.getLogger("fl_dpftrl.simulations").info("%s", line)
        else:
            self._progress.console.print(printable(line), soft_wrap=True)


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
