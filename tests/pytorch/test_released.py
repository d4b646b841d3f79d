import pytest

from tests.released.documented import DOCUMENTED, bind_every_shown_call


@pytest.mark.parametrize("path", [path for path in DOCUMENTED["calls"] if "pytorch" in path])
def test_every_documented_call_still_binds(path):
    bind_every_shown_call(path)
