"""The code of docs/how-to/recipes.md, as it is written."""

import re

from tests.servers import EXAMPLES

PAGE = (EXAMPLES.parent / "docs/how-to/recipes.md").read_text("utf-8")


def recipes():
    exec("\n".join(re.findall(r"^```python\n(.*?)^```$", PAGE, re.M | re.S)), names := {})
    return names


def load_by_the_table(sent, saved, fresh, folder, **modules):
    """Sends the model `saved` as this row of the table does, and loads it into `fresh`."""
    names = recipes() | modules
    (load,) = re.findall(rf"^\| `{re.escape(sent)}` \| `(.*)` \|$", PAGE, re.M)
    arrays = eval(sent, names | {"model": saved})
    names["np"].savez(folder / "model.npz", **{key: x.numpy() for key, x in arrays.items()})
    eval(load, names | {"model": fresh, "arrays": names["exported"](folder / "model.npz")})
