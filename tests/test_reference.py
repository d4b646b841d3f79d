"""The generated reference is current, and the examples in its docstrings run."""

import doctest
import re
from importlib import import_module
from pathlib import Path

import pytest

from docsite import reference

PACKAGE = Path(__file__).parents[1] / "fl_dpftrl"
SOURCES = {*PACKAGE.rglob("*.py"), *PACKAGE.glob("s*/**/*.py")}  # The second follows the symlinks.
WITH_EXAMPLES = sorted(
    ".".join(file.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")
    for file in SOURCES
    if ">>> " in file.read_text("utf-8")
)


def test_the_reference_pages_are_what_make_docs_writes():
    for name, text in reference.pages().items():
        assert (reference.FOLDER / name).read_text("utf-8") == text, "Run `make docs`."


def test_a_default_is_shown_by_its_value_and_not_by_a_constants_name():
    assert not re.findall(r"\w=[A-Z_]{2,}\b", (reference.FOLDER / "api.md").read_text("utf-8"))


def test_examples_are_looked_for_behind_the_symlinks_too():
    assert {"fl_dpftrl.strategies.dpftrl", "fl_dpftrl.simulations"} <= set(WITH_EXAMPLES)


@pytest.mark.parametrize("name", [name for name in WITH_EXAMPLES if "torch" not in name])
def test_the_examples_in_a_docstring_run(name):
    result = doctest.testmod(import_module(name))
    assert result.attempted
    assert not result.failed
