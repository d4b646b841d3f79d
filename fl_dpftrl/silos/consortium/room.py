"""Whether a silo's machine can hold a run. The server hears the answer, and may ask for free."""

import os
import shutil
import sys
from pathlib import Path

from rich.filesize import decimal

_SPARE_BYTES = 1 << 20


def check_disk(folder: Path, needed: int) -> None:
    """Only three binary digits count, or a server could watch the silo's table or log grow."""
    disk, needed = shutil.disk_usage(folder), needed + _SPARE_BYTES
    dropped = max(disk.free.bit_length() - 3, 0)
    if disk.total and disk.free >> dropped << dropped < needed:
        raise ValueError(f"it needs {decimal(needed)} of disk, and has too little to spare.")


def check_memory(needed: int) -> None:
    """Against all that the machine has, since what is free depends on the silo's table."""
    if sys.platform != "win32" and needed > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE"):
        raise ValueError(
            f"it needs {decimal(needed)} of memory, which is more than it has. Train fewer values, "
            'or use fewer bands or mechanism="blt".'
        )
