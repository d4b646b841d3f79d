"""The optimal factorization, for one participation or for cyclic participation.

It minimises the error tr(W·X⁻¹·Wᵀ) over X = CᵀC, for the objective's workload W. A node's rounds
all lie in one group: a residue class, or a single round. X is kept diagonal within each group, so
its sensitivity is 1 if the k largest entries of each group's diagonal sum to 1. The steps follow
from the Lagrangian, with a positive definite multiplier V that has one block for each group:

1. tr(W·X⁻¹·Wᵀ) + tr(V·X) has the derivative V − X⁻¹·WᵀW·X⁻¹, which is zero where X·V·X = WᵀW.
   With W·V·Wᵀ = Q·S²·Qᵀ, that is solved by X = Wᵀ·Q·S⁻¹·Qᵀ·W, and both terms are then ΣS.
2. Scaling X trades one term for the other, so their product is at least (ΣS)² for every X. An X of
   sensitivity 1 has tr(V·X) ≤ `_price`, and so an error of at least (ΣS)² / price.
3. Where X has the block B and should have the diagonal D, V's block moves to D⁻¹·B·V·B·D⁻¹, which
   leaves it alone once B = D. This is a fixed-point iteration, with no proof that it converges.
4. Each X is repaired to have the blocks D, and the best so far is kept. The search stops when that
   is within a small gap of the bound of step 2.

Sources: the problem and a fixed-point search for one participation are from Denisov and others
(2022, arXiv:2202.08312). Choquette-Choo and others (2023, arXiv:2211.06530) extend the dual of
steps 1 and 2 to cyclic participation, and their code keeps X diagonal within a group. The update
of whole blocks in step 3 and the repair in step 4 are derived here.
"""

import numpy as np
from numpy.typing import NDArray

from fl_dpftrl.mechanisms.contract import Doubles
from fl_dpftrl.mechanisms.design.objective import Problem
from fl_dpftrl.mechanisms.matrix import Matrix, invert
from fl_dpftrl.privacy.participation import Participation

MAX_ROUNDS = 1024
_GAP = 5e-5  # in squared error, to the lower bound


def fits(limits: Participation) -> bool:
    return limits.cyclic or limits.max_participations == 1


def design(problem: Problem) -> Matrix:
    n, limits, objective = problem.rounds, problem.limits, problem.objective
    if not fits(limits):
        raise ValueError(
            'mechanism="dense" with several participations needs participation="cyclic". '
            'Otherwise use mechanism="banded".'
        )
    if n > MAX_ROUNDS:
        raise ValueError(
            f'mechanism="dense" is limited to {MAX_ROUNDS:,} rounds, and rounds is {n:,}. '
            'Use mechanism="banded" or "blt".'
        )
    k = limits.max_participations
    groups = _groups(n, limits.min_separation if k > 1 else n)
    roots = [np.tile(np.eye(g.shape[1]), (len(g), 1, 1)) for g in groups]  # V = R·Rᵀ
    workload, weights = objective.apply(np.eye(n)), np.ones(n)
    best, least = np.eye(n), np.inf
    for _ in range(150 if n <= 256 else 40):
        weighted = np.sqrt(weights / weights.sum())[:, None] * workload
        # Steps 1 and 2. Q and S are from the SVD of W·R, and X = FᵀF with F = S^(−1/2)·Qᵀ·W.
        vectors, values = _left_singular(_times_blocks(weighted, groups, roots))
        factor = (vectors / np.sqrt(values)).T @ weighted
        lower_bound = values.sum() ** 2 / sum(_price(root, k) for root in roots)

        # Steps 3 and 4.
        moves = [_move(factor.T[g], root, k) for g, root in zip(groups, roots, strict=True)]
        roots = [root for root, _ in moves]
        matrix = _triangular(_times_blocks(factor, groups, [repair for _, repair in moves]))
        errors = np.sum(objective.apply(invert(matrix)) ** 2, axis=1)
        if objective.reduce(errors) < least:
            best, least = matrix, objective.reduce(errors)
        if least <= lower_bound * (1 + _GAP):
            break
        if objective.kind == "max":  # The largest error is the worst weighted mean.
            weights = np.maximum(weights / weights.max() * (errors / errors.max()) ** 2, 1e-3)
    return Matrix(best / np.linalg.norm(best, axis=0).max())


def _groups(n: int, period: int) -> list[NDArray[np.int64]]:
    """The residue classes, as the rows of at most two arrays: the longer ones and the shorter."""
    cycles, longer = divmod(n, period)
    rounds = np.arange(period)[:, None] + period * np.arange(cycles + 1)
    return [stack for stack in (rounds[:longer], rounds[longer:, :-1]) if stack.size]


def _times_blocks(
    matrix: Doubles, groups: list[NDArray[np.int64]], blocks: list[Doubles]
) -> Doubles:
    """`matrix` times the block-diagonal matrix that has these blocks on these groups of rounds."""
    product = np.empty_like(matrix)
    for group, block in zip(groups, blocks, strict=True):
        product.T[group] = block.mT @ matrix.T[group]
    return product


def _left_singular(matrix: Doubles) -> tuple[Doubles, Doubles]:
    """Vectors and values. Going by the square is quicker, but loses the smallest values."""
    squares, vectors = np.linalg.eigh(matrix @ matrix.T)
    if squares[0] > 1e-14 * squares[-1]:
        return vectors, np.sqrt(squares)
    vectors, values, _ = np.linalg.svd(matrix)
    return vectors, np.maximum(values, 1e-15 * values[0])


def _price(roots: Doubles, k: int) -> float:
    """The largest tr(V·X) over the X of sensitivity 1.

    It is linear in X's diagonal, so it is largest at a corner: in each group, one entry is 1, or
    all are 1/k.
    """
    diagonal = np.sum(roots**2, axis=2)
    return float(np.maximum(diagonal.max(axis=1), diagonal.sum(axis=1) / k).sum())


def _move(columns: Doubles, roots: Doubles, k: int) -> tuple[Doubles, Doubles]:
    """The next R, and the blocks that make these columns orthogonal and of sensitivity 1.

    The next R is D⁻¹·B·R. D is chosen so that the next tr(V·D), the sum over the rows of
    ‖row of B·R‖² / D, is least. The repair is B^(−1/2)·D^(1/2), which turns the block B into D.
    """
    blocks = columns @ columns.mT
    demand = blocks @ roots
    squared_norms = _share(np.linalg.norm(demand, axis=2), k)
    values, vectors = np.linalg.eigh(blocks)
    inverse_root = vectors / np.sqrt(values)[:, None, :] @ vectors.mT
    return demand / squared_norms[:, :, None], inverse_root * np.sqrt(squared_norms)[:, None, :]


def _share(demand: Doubles, k: int) -> Doubles:
    """The d that minimises Σ demand² / d in each row, with its k largest entries summing to 1.

    If every entry counts, a Lagrange multiplier makes d proportional to the demand.
    """
    if k < demand.shape[1]:
        # All but the k − 1 largest cost no more than the k-th, so they share one level.
        # Entries that share a level and fill j of the k places act as one demand, √(Σ demand² / j).
        tails = np.cumsum(np.sort(demand, axis=1) ** 2, axis=1)[:, -k:]
        level = np.sqrt(np.min(tails / np.arange(1, k + 1), axis=1, keepdims=True))
        demand = np.maximum(demand, level)
    return np.asarray(demand / np.sort(demand, axis=1)[:, -k:].sum(axis=1, keepdims=True))


def _triangular(factor: Doubles) -> Doubles:
    """The lower-triangular C with CᵀC = FᵀF: a Cholesky factor, with the rounds reversed."""
    gram = factor.T @ factor
    return np.ascontiguousarray(np.linalg.cholesky(gram[::-1, ::-1]).T[::-1, ::-1], np.float64)
