"""A guess at what a call of a model costs. It sets a call's width, and so only the speed."""

import math
from collections.abc import Sequence

# All in what one weight of a linear layer costs one row, and fitted to benchmarks/pytorch.
_CALL, _LAYER, _WEIGHT = 4e7, 1e6, 30
# A kernel is applied all over a picture, and a sequence's weights to each of its tokens.
_PIXELS, _TOKENS = 500, 30


def overhead(layers: int, shapes: Sequence[Sequence[int]], reads_sequences: bool) -> float:
    """How many rows take as long as a call without any, given the weights that multiply."""
    sizes = [math.prod(shape) for shape in shapes]
    uses = [
        _PIXELS if axes > 3 else _TOKENS if axes == 3 or reads_sequences else 1
        for axes in map(len, shapes)
    ]
    row = sum(size * times for size, times in zip(sizes, uses, strict=True))
    return (_CALL + _LAYER * layers + _WEIGHT * sum(sizes)) / max(1, row)
