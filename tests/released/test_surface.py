"""What was released stays. 0.1.0.json is `surface.py`'s account of that version.

It holds every name in an `__all__`, the members that the docs name, their arguments, the flags, the
keys that commands print and the keys of a run config. Add to it at a release, and take nothing out.
"""

import json
import re
from pathlib import Path

import pytest

from fl_dpftrl.strategies import DPFTRL
from tests.released import surface

RELEASED = json.loads(Path(__file__).with_name("0.1.0.json").read_text())


def test_every_name_and_argument_stays():
    assert sorted(set(RELEASED["names"]) - set(surface.names())) == []


def test_no_released_function_gains_an_argument_without_a_default():
    now, released = set(surface.names()), set(RELEASED["names"])
    added = [line for line in now - released if re.fullmatch(r"[\w.]+\(\w+\)", line)]
    ours = [line for line in added if line.partition("(")[0] in released]
    assert [line for line in ours if line.replace(")", "=...)") not in now] == []


def test_every_command_and_flag_stays():
    assert sorted(set(RELEASED["flags"]) - set(surface.flags())) == []


@pytest.mark.parametrize(
    "command",
    [
        *["plan", "status"],
        *[pytest.param(name, marks=pytest.mark.slow) for name in ("audit", "theory", "compare")],
    ],
)
def test_every_json_key_stays(command, tmp_path):
    released = {key for key in RELEASED["json_keys"] if key.startswith(f"{command}.")}
    assert released
    assert sorted(released - set(surface.json_keys(command, tmp_path))) == []


@pytest.mark.parametrize("key", RELEASED["run_config_keys"])
def test_every_run_config_key_is_still_read(key):
    with pytest.raises(ValueError, match=f"'dpftrl.{key}' must be"):
        DPFTRL.from_run_config({f"dpftrl.{key}": b"of no type that a key has"})
