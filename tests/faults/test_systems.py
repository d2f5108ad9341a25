"""Other systems, as far as hiding what they lack can stand in for them."""

import contextvars
import errno
import ntpath
import os
import sys
from types import SimpleNamespace

import pytest

import afinar
from afinar.storage import atomic
from tests.faults.disks import contents
from tests.support import rows, tiny

fcntl = pytest.importorskip("fcntl")


def fail(number):
    def failing(*_):
        raise OSError(number, os.strerror(number))

    return failing


def macos(patch):
    patch.delattr(os, "posix_fallocate", raising=False)
    patch.delattr(os, "sched_getaffinity", raising=False)


def windows(patch):
    def locking(descriptor, mode, count):
        try:
            fcntl.flock(descriptor, mode)
        except BlockingIOError:
            fail(errno.EACCES)()

    macos(patch)
    for name in ("pread", "preadv", "pwrite", "pwritev"):
        patch.delattr(os, name, raising=False)
    patch.setattr(os, "supports_effective_ids", set())
    patch.setitem(sys.modules, "fcntl", None)
    msvcrt = SimpleNamespace(locking=locking, LK_NBLCK=fcntl.LOCK_EX | fcntl.LOCK_NB)
    patch.setitem(sys.modules, "msvcrt", msvcrt)


def network_share(patch):
    sync = os.fsync
    patch.setattr(fcntl, "flock", fail(errno.ENOLCK))
    patch.setattr(os, "posix_fallocate", fail(errno.EOPNOTSUPP), raising=False)
    patch.setattr(os, "fsync", lambda fd: (fail(errno.EINVAL) if os.path.isdir(fd) else sync)(fd))  # noqa: PTH112
    patch.setattr("shutil.disk_usage", lambda path: SimpleNamespace(total=0, free=0))


@pytest.mark.parametrize("system", [macos, windows, network_share])
def test_the_same_bytes_are_written(base, tmp_path, monkeypatch, system):
    def write(folder):
        for name in ("out", "out", "out.pt"):
            afinar.convert(base, folder / name, force=True)
        return contents(folder)

    expected = write(tmp_path / "here")
    system(monkeypatch)
    assert write(tmp_path / "there") == expected


def test_the_lock_of_windows_keeps_a_second_run_out(tmp_path, monkeypatch):
    windows(monkeypatch)
    with atomic.claim(tmp_path / "out"), pytest.raises(afinar.AfinarError, match="Another run"):
        contextvars.Context().run(atomic.write_bytes, tmp_path / "out", b"")
    assert not contents(tmp_path)


def test_without_locks_the_late_run_neither_disturbs_nor_replaces(tmp_path, monkeypatch):
    def late_run():
        with atomic.staged(tmp_path / "out", force=False) as late:
            late.write_bytes(b"late")
            contextvars.Context().run(atomic.write_bytes, tmp_path / "out", b"first")
            assert late.exists()

    network_share(monkeypatch)
    with pytest.raises(afinar.InputError, match="already exists"):
        late_run()
    assert contents(tmp_path) == {"out": b"first"}


@pytest.mark.parametrize("command", ["train", "extract"])
def test_an_adapter_finds_its_base_on_another_drive(
    command, base, fine_tunes, tmp_path, monkeypatch
):
    monkeypatch.setattr(os.path, "relpath", lambda *_: ntpath.relpath("C:/base", "D:/out"))
    monkeypatch.chdir(base.parent)
    adapter, data = tmp_path / "adapter", rows.uneven(tmp_path / "rows.jsonl", 2)
    if command == "train":
        afinar.train(base.name, data=data, steps=1, rank=2, output=adapter)
    else:
        afinar.extract(fine_tunes[0], base=base.name, rank=2, output=adapter)
    monkeypatch.chdir(tmp_path)
    afinar.convert(adapter, "copy", as_adapter=True)
    norm = "model.norm.weight"
    for name in ("adapter", "copy"):
        assert afinar.load(name)[norm].numpy().tolist() == tiny.weights(base)[norm].tolist()
