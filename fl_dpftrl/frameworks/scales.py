"""Whether a model gives logits or probabilities, from its operations and never from its values.

A logit can lie between 0 and 1 too, and a look at several rows would let one decide for another.
"""

from collections.abc import Collection

from fl_dpftrl import checks
from fl_dpftrl.silos.computing.predicting import Scale

# The names of PyTorch and of TensorFlow, in lower case and without underscores.
_SQUASH = frozenset({"sigmoid", "expit", "specialexpit", "hardsigmoid", "softmax", "softmin"})
# These may well be a sigmoid or a softmax that is written out.
_OPAQUE = frozenset({"exp", "logsigmoid", "partitionedcall", "statefulpartitionedcall"})
_KEEP = """
    view reshape squeeze unsqueeze expanddims flatten t transpose permute contiguous clone detach
    identity ensureshape stopgradient to cast float double getitem select stridedslice slice
    gatherv2 cat concat concatv2 stack pack clamp clip clipbyvalue minimum maximum dropout
    mean add addv2 div truediv realdiv rsub sub
"""
_KEEPING = frozenset(_KEEP.split())


def stated(outputs: str | None) -> Scale | None:
    if outputs is None:
        return None
    choice = checks.choice("outputs", outputs, ("logits", "probabilities"))
    return "logits" if choice == "logits" else "probabilities"


def after(operation: str, inputs: Collection[Scale]) -> Scale:
    """The scale of a result, given that of each floating-point tensor that went into it.

    Features and weights count as logits, so a layer with weights gives logits again.
    """
    name = operation.replace("_", "").lower()
    if name in _SQUASH:
        return "probabilities"
    if name in _OPAQUE:
        return "unknown"
    if not inputs or "logits" in inputs or name == "logsoftmax":
        return "logits"
    return "probabilities" if name in _KEEPING and "unknown" not in inputs else "unknown"
