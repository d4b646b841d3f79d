import ast
from pathlib import Path

import pytest

import fl_dpftrl.frameworks

FILES = sorted(Path(fl_dpftrl.frameworks.__file__).parent.glob("*/**/*.py"))


def private_names(path):
    """Imports and attributes with a leading underscore that the file does not define itself."""
    used, own = set(), {"_checked"}
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            names = [getattr(node, "module", ""), *(alias.name for alias in node.names)]
            used.update(".".join(names).split("."))
        elif isinstance(node, ast.Attribute):
            (own if getattr(node.value, "id", "") == "self" else used).add(node.attr)
        elif isinstance(node, ast.FunctionDef):
            own.add(node.name)
    return {x for x in used - own if x == "src" or (x[:1] == "_" and x[-2:] != "__")}


@pytest.mark.parametrize("path", FILES, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_a_framework_s_private_names_stand_in_one_file(path):
    assert bool(private_names(path)) == (path.name == "private.py")
