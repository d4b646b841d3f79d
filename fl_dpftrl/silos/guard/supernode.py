"""Runs Flower's own SuperNode in this process, behind the gate."""

import os
import shutil
import sysconfig
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fl_dpftrl import flower_private as flower
from fl_dpftrl.files.lock import FolderLock
from fl_dpftrl.silos.answering import OWN_FOLDER
from fl_dpftrl.silos.folder.book import Book
from fl_dpftrl.silos.guard.gate import Gate, Line
from fl_dpftrl.silos.own_log import log


def run_supernode(folder: Path, arguments: Sequence[str]) -> None:
    """`arguments` are those of `flower-supernode`."""
    book = Book(folder := folder.resolve())
    config = flower.supernode_config(arguments)
    _check(config)
    config.node_config["dpftrl-folder"] = str(folder)
    try:
        lock = FolderLock(home := folder / "flower")
    except RuntimeError:
        raise ValueError(f"A SuperNode already runs on {folder}. Stop that one first.") from None
    # Flower runs whatever it finds installed under an app's name, without checking it again.
    if (home / "apps").exists():
        shutil.rmtree(home / "apps")
    os.environ |= {"FLWR_HOME": str(home), OWN_FOLDER: str(folder)}
    # Flower starts its other programs by name.
    os.environ["PATH"] = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
    hashes = ", ".join(book.entries["approved"]) or "none so far"
    log.info("Silo %r runs only the apps that it has approved: %s.", book.name, hashes)
    try:
        flower.run_supernode(config, lambda line: Gate(folder, Line(*line)).line)
    finally:
        lock.release()


def _check(config: Any) -> None:
    if config.runtime_dependency_install:
        raise ValueError(
            "--allow-runtime-dependency-installation would run packages that no approval covers. "
            "Install the app's dependencies yourself."
        )
    if config.isolation != "subprocess":
        raise ValueError(
            "With --isolation process, another program runs the app, and may install packages or "
            "reuse old code. Leave it out. For isolation, run this whole command in a container."
        )
    if config.trusted_entities:
        raise ValueError("Leave out --trusted-entities: the silo's own approvals take its place.")
