"""Reads documented.toml, and compares its calls with today's functions."""

import inspect
import pkgutil
import tomllib
from pathlib import Path

DOCUMENTED = tomllib.loads(Path(__file__).with_name("documented.toml").read_text("utf-8"))


def shown_parameters(path):
    shown = eval(f"(lambda {DOCUMENTED['calls'][path]}: None)")
    return list(inspect.signature(shown).parameters.values())


def bind_every_shown_call(path):
    """Raises a TypeError unless the shortest call binds, and the longest by place and by name."""
    function = pkgutil.resolve_name(path)
    now = list(inspect.signature(function).parameters.values())
    now = inspect.Signature([each for each in now if each.name != "self"])
    shown = [each for each in shown_parameters(path) if each.kind is not each.VAR_KEYWORD]
    required = [each for each in shown if each.default is each.empty]
    for given in (required, shown):
        for by_name in (inspect.Parameter.KEYWORD_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD):
            placed = [each.name for each in given if each.kind < by_name]
            bound = now.bind(*placed, **{each.name: 0 for each in given if each.kind >= by_name})
            assert list(bound.arguments)[: len(placed)] == placed, "An argument changed its place."
