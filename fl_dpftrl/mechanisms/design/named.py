"""How each named mechanism is designed."""

from collections.abc import Callable

from fl_dpftrl.mechanisms.contract import Mechanism
from fl_dpftrl.mechanisms.design import banded, banded_inverse, blt, dense
from fl_dpftrl.mechanisms.design.objective import Problem
from fl_dpftrl.mechanisms.independent import Independent
from fl_dpftrl.mechanisms.prefix import Prefix
from fl_dpftrl.mechanisms.tree import Tree


def _tree(problem: Problem, honaker: bool) -> Tree:
    period = min(problem.restart_every or problem.rounds, problem.rounds)
    return Tree(problem.rounds, period, honaker)


DESIGNS: dict[str, Callable[[Problem], Mechanism]] = {
    "independent": lambda problem: Independent(problem.rounds),
    "prefix": lambda problem: Prefix(problem.rounds),
    "tree-plain": lambda problem: _tree(problem, honaker=False),
    "tree": lambda problem: _tree(problem, honaker=True),
    "blt": blt.design,
    "banded": banded.design,
    "banded-inverse": banded_inverse.design,
    "dense": dense.design,
}
