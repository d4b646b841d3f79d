"""Argument checks. Each raises a ValueError that names the argument and its allowed range."""

import math
from collections.abc import Collection
from numbers import Integral, Real


def whole(name: str, value: object, *, at_least: int = 1, at_most: int | None = None) -> int:
    """Return `value` as an int. Booleans and floats are refused."""
    if isinstance(value, Integral) and not isinstance(value, bool):
        number = int(value)
        if number >= at_least and (at_most is None or number <= at_most):
            return number
    allowed = (
        f"of at least {at_least:,}" if at_most is None else f"from {at_least:,} to {at_most:,}"
    )
    raise ValueError(f"{name} must be a whole number {allowed}, and is {value!r}.")


def real(
    name: str,
    value: object,
    *,
    above: float = -math.inf,
    at_least: float = -math.inf,
    below: float = math.inf,
    at_most: float = math.inf,
) -> float:
    """Return `value` as a finite float."""
    if isinstance(value, Real) and not isinstance(value, bool):
        number = float(value)
        if above < number < below and at_least <= number <= at_most:
            return number
    limits = {"above": above, "at least": at_least, "below": below, "at most": at_most}
    allowed = " and".join(f" {word} {x:g}" for word, x in limits.items() if math.isfinite(x))
    raise ValueError(f"{name} must be a finite number{allowed}, and is {value!r}.")


def flag(name: str, value: object) -> bool:
    """Return `value` if it is a boolean. The string "false" would count as true."""
    if isinstance(value, bool):
        return value
    raise ValueError(f"{name} must be True or False, and is {value!r}.")


def choice(name: str, value: object, options: Collection[str]) -> str:
    """Return `value` if it is one of `options`."""
    if isinstance(value, str) and value in options:
        return value
    raise ValueError(f"{name} must be one of {', '.join(options)}, and is {value!r}.")
