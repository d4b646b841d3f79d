"""What Windows and macOS do differently, acted out on Linux."""

import errno
import fcntl
import os
import sys
from pathlib import Path

import pytest

from fl_dpftrl.files import durable
from fl_dpftrl.strategies.storage.public import read_status
from tests.strategies.federation import Nodes, strategy_of, train


@pytest.mark.parametrize("method", ["replace", "read_bytes"])
def test_a_header_that_another_process_has_open_is_waited_for(method, tmp_path, monkeypatch):
    action, calls = getattr(Path, method), []

    def busy_twice(path, *arguments):
        if path.name.startswith("commit.json"):
            calls.append(path)
            if len(calls) % 3:
                raise PermissionError(errno.EACCES, "The file is being used by another process")
        return action(path, *arguments)

    monkeypatch.setattr(Path, method, busy_twice)
    train(strategy_of(state_dir=tmp_path), Nodes(4))
    assert read_status(tmp_path)["finished"]
    assert len(calls) >= 6


def test_a_file_that_cannot_be_deleted_yet_goes_with_a_later_commit(tmp_path, monkeypatch):
    unlink = Path.unlink

    def being_exported(path, **options):
        if path.name == "trained.1.arrays":
            raise PermissionError(errno.EACCES, "The file is being used by another process")
        unlink(path, **options)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "unlink", being_exported)
        train(strategy_of(state_dir=tmp_path), Nodes(4), num_rounds=3)
    assert len(list(tmp_path.glob("trained.*"))) == 2
    train(strategy_of(state_dir=tmp_path), Nodes(4))
    assert [path.name for path in tmp_path.glob("trained.*")] == ["trained.6.arrays"]


@pytest.mark.parametrize("failure", [None, errno.ENOTSUP, errno.EIO])
def test_macos_flushes_the_drives_cache_where_it_can(failure, tmp_path, monkeypatch):
    flushed = []

    def full_sync(descriptor, command):
        flushed.append((command, os.fstat(descriptor).st_ino))
        if failure:
            raise OSError(failure, os.strerror(failure))

    def write():
        with durable.replacing(tmp_path / "file") as file:
            file.write(b"new")

    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", full_sync)
    if failure == errno.EIO:
        with pytest.raises(OSError, match="Input/output"):
            write()
        assert not list(tmp_path.iterdir())
    else:
        write()
        assert flushed == [(51, path.stat().st_ino) for path in (tmp_path / "file", tmp_path)]
