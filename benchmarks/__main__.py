"""Run the named benchmarks, or all of them, and print one Markdown table for each.

A benchmark is a module of this package with a function `run()` that yields `Row`s. The first line
of its docstring is the title of its table.
"""

import argparse
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor

from benchmarks.harness import report

NAMES = (
    "rounds",
    "memory",
    "noise",
    "planning",
    "simulation",
    "apps",
    "scaling",
    "population",
    "loading",
    "operation",
    "crashes",
    "silo_ids",
    "questions",
    "consortium.cost",
    "consortium.kills",
)
# These run only when named: docs/explanation/performance.md puts PyTorch on the path.
WITH_PYTORCH = (
    "pytorch.silo_step",
    "pytorch.silo_layers",
    "pytorch.silo_accuracy",
    "pytorch.silo_survival",
    "pytorch.tied_weights",
    "settings.comparison",
)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(NAMES + WITH_PYTORCH))
    names = parser.parse_args().names or NAMES
    if unknown := set(names) - set(NAMES + WITH_PYTORCH):
        parser.error(f"no benchmark is named {', '.join(sorted(unknown))}")
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", FLWR_TELEMETRY_ENABLED="0")
    # A fresh process for each, so that none inherits another's heap, threads or imports.
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        met = list(pool.map(report, names))
    sys.exit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
