"""Whether a grid leads to a SuperLink, whatever a user has wrapped around it."""

import gc
import inspect
import logging
from collections.abc import Iterator
from typing import Any, cast

from flwr.app import Message, RecordDict
from flwr.serverapp import Grid

from fl_dpftrl.strategies.transport.superlink import SuperLink

log = logging.getLogger("flwr.dpftrl")

_FOUND = "_dpftrl_superlink"


def superlink_behind(grid: Grid) -> SuperLink | None:
    """Where the grid's messages go, or None if they stay in this process. The grid remembers it.

    Raises if the SuperLink's replies could not each count on their own timing.
    """
    own = getattr(grid, "__dict__", {})
    if _FOUND not in own:
        inner = _networked(grid)
        own[_FOUND] = None if inner is None else SuperLink(inner)
    found: SuperLink | None = own[_FOUND]
    return found


def _networked(grid: Grid) -> Grid | None:
    kinds, name = tuple(_networked_kinds(Grid)), type(grid).__name__
    if isinstance(grid, kinds):
        return grid
    if type(grid).__module__.startswith(("flwr.", "fl_dpftrl.")):
        return None
    # A wrapper may keep its grid anywhere, even in a global, so look at all in this process.
    for inner in (*getattr(grid, "__dict__", {}).values(), *gc.get_referrers(*kinds)):
        if issubclass(type(inner), kinds) and _leads_to(grid, inner):
            log.warning(
                "%s wraps a SuperLink's grid. Replies are read from the SuperLink itself, so that "
                "each counts on its own timing, and the wrapper's pull_messages is not called.",
                name,
            )
            return cast(Grid, inner)
    log.info("%s leads to no SuperLink, so it must hold no reply up.", name)
    return None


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
