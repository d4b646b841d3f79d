"""Finds a model's running means and variances, which nodes average and do not train."""

import re
from collections.abc import Collection, Mapping

from flwr.app import Array

# PyTorch's and Keras's BatchNorm.
_VARIANCE, _MEAN = re.compile("running_var|moving_variance"), re.compile("running_mean|moving_mean")
# Flax's BatchNorm and Keras's Normalization. These are common words, so they need a `mean` too.
_PLAIN_VARIANCE = re.compile(r"(?<![^./])(var|variance)(?=(:\d+)?$)")


def variance_keys(model: Mapping[str, Array]) -> list[str]:
    """By name where there are names, and by place in a numbered list such as Keras's weights."""
    if _numbered(model):
        arrays = list(model.values())
        return [key for place, key in enumerate(model) if _is_variance(arrays, place)]
    return [
        key
        for key, array in model.items()
        if _VARIANCE.search(key) or (_mean_of(model, key) and _may_be_variance(array))
    ]


def statistic_keys(model: Mapping[str, Array], nonnegative: Collection[str]) -> set[str]:
    """The means and variances. This reads no values, so a resumed run finds the same."""
    keys = {key for key in model if _VARIANCE.search(key) or _MEAN.search(key)}
    for key in nonnegative:
        if mean := _mean_of(model, key):
            keys |= {key, mean}
    return keys


def _numbered(model: Mapping[str, Array]) -> bool:
    return all(key.isdigit() for key in model)


def _mean_of(model: Mapping[str, Array], key: str) -> str | None:
    mean = str(int(key) - 1) if key.isdigit() else _PLAIN_VARIANCE.sub("mean", key)
    return mean if mean != key and mean in model and model[mean].shape == model[key].shape else None


def _may_be_variance(array: Array) -> bool:
    values = array.numpy()
    return values.dtype.kind == "f" and bool((values >= 0).all() and values.any())


def _is_variance(arrays: list[Array], place: int) -> bool:
    """BatchNorm ends in three vectors of one length, and Normalization in two and a count."""
    shape, after = arrays[place].shape, arrays[place + 1 : place + 2]
    if place < 1 or arrays[place - 1].shape != shape or not _may_be_variance(arrays[place]):
        return False
    if after and not after[0].shape and after[0].dtype.startswith("int"):
        return True
    if place < 2 or len(shape) != 1 or arrays[place - 2].shape != shape:
        return False
    offset, mean, variance = (array.numpy() for array in arrays[place - 2 : place + 1])
    untrained = not offset.any() and not mean.any()
    last_of_its_shape = not after or after[0].shape != shape
    return bool((variance > 0).all()) and (untrained or last_of_its_shape)
