import re
from pathlib import Path

from fl_dpftrl import flower_private

PUBLIC = """app client.mod clientapp clientapp.typing common server server.client_proxy
    server.strategy server.workflow serverapp serverapp.strategy simulation"""


def test_flower_has_every_name_in_the_table():
    assert all(getattr(flower_private, name) is not None for name in flower_private._HOMES)


def test_no_other_file_imports_a_private_module_of_flower():
    root = Path(__file__).parents[1]
    files = [
        f for top in ("fl_dpftrl", "strategies", "simulations") for f in (root / top).rglob("*.py")
    ]
    used = {
        m
        for f in files
        for m in re.findall(r"^\s*(?:from|import) flwr\.([\w.]+)", f.read_text(), re.M)
    }
    assert {"app"} <= used <= set(PUBLIC.split())
