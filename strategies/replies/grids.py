"""Whether a grid leads to a SuperLink, whatever a user has wrapped around it."""

import gc
import inspect
import logging
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from flwr.app import Message, RecordDict
from flwr.serverapp import Grid

if TYPE_CHECKING:
    from fl_dpftrl.strategies.replies.superlink import SuperLink

log = logging.getLogger("flwr.dpftrl")

# Its value is the grid of Flower's that a wrapper leads to, or None for a grid in this process.
_FOUND = "_dpftrl_superlink_grid"


def superlink_behind(grid: Grid) -> "SuperLink | None":
    """Where the grid's messages go, or None if they stay in this process.

    Raises if the SuperLink's replies could not each count on their own timing.
    """
    if (inner := _networked(grid)) is None:
        return None
    try:
        from fl_dpftrl.strategies.replies.superlink import SuperLink

        return SuperLink(inner)
    except (ImportError, AttributeError) as error:
        raise RuntimeError(
            "This version of Flower lacks a private name that fl-dpftrl needs, to keep one slow "
            f"node from deciding which other replies count ({error}). Nothing was sent. Install "
            "Flower 1.42, or a newer fl-dpftrl."
        ) from error


def _networked(grid: Grid) -> Grid | None:
    kinds = tuple(_networked_kinds(Grid))
    if isinstance(grid, kinds):
        return grid
    own = getattr(grid, "__dict__", {})
    if (
        _FOUND not in own
        and kinds
        and not type(grid).__module__.startswith(("flwr.", "fl_dpftrl."))
    ):
        # A wrapper may keep its grid anywhere, even in a global, so look at all in this process.
        held = (x for x in (*own.values(), *gc.get_referrers(*kinds)) if issubclass(type(x), kinds))
        own[_FOUND] = next((inner for inner in held if _leads_to(grid, inner)), None)
        if own[_FOUND] is None:
            log.info("%s leads to no SuperLink, so it must hold no reply up.", type(grid).__name__)
        else:
            log.warning(
                "%s wraps a SuperLink's grid. Replies are read from the SuperLink itself, so that "
                "each counts on its own timing, and the wrapper's pull_messages is not called.",
                type(grid).__name__,
            )
    return own.get(_FOUND)


def _networked_kinds(base: Any) -> Iterator[type[Grid]]:
    """Flower's own grids, under any name, except the one of its simulations."""
    for kind in base.__subclasses__():
        flowers = kind.__module__.startswith("flwr.") and not inspect.isabstract(kind)
        if flowers and kind.__name__ != "InMemoryGrid":
            yield kind
        yield from _networked_kinds(kind)


def _leads_to(grid: Grid, inner: Grid) -> bool:
    """A SuperLink takes only the messages of its grid's own run. Its nodes' ids are random."""
    try:
        if inner.run.run_id != Message(RecordDict(), 0, "train").metadata.run_id:
            return False
    except TypeError:  # It has no run yet.
        return False
    ours = set(grid.get_node_ids())
    return not ours or not ours.isdisjoint(inner.get_node_ids())
