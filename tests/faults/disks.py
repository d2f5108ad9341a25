"""Watching the disk, and making it misbehave."""

import ctypes
import os
import sys
from contextlib import contextmanager

import pytest

_CHANGES = ("mkdir", "rmdir", "unlink", "rename", "replace", "pwrite", "fsync")


def contents(folder):
    """Each file's bytes, and None for each folder, by relative path."""
    return {
        path.relative_to(folder).as_posix(): None if path.is_dir() else path.read_bytes()
        for path in folder.rglob("*")
    }


def restore(state, folder):
    folder.mkdir()
    for name, content in sorted(state.items()):
        if content is None:
            (folder / name).mkdir()
        else:
            (folder / name).write_bytes(content)
    return folder


def under(state, *names):
    return {path: content for path, content in state.items() if path.split("/")[0] in names}


@contextmanager
def before_calls(hook, names=_CHANGES):
    """Has `hook(name, *arguments)` called before each of these functions of `os`."""

    def hooked(name, real):
        def call(*arguments, **settings):
            hook(name, *arguments)
            return real(*arguments, **settings)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for name in filter(lambda name: hasattr(os, name), names):
            patch.setattr(os, name, hooked(name, getattr(os, name)))
        yield


@contextmanager
def as_a_kill_would_leave(folder):
    """Collects the folder's state before each change to it. A kill leaves that, and no lock."""
    states = []

    def note(name, *_):
        if name == "pwrite":  # every tile is one, and the states between are all alike
            writes.append(name)
            if len(writes) != 3:
                return
        if (state := contents(folder)) not in states:
            states.append(state)

    writes = []
    with before_calls(note):
        yield states


@contextmanager
def read_only(folder):
    """Root ignores permissions by a capability, which this thread does without meanwhile."""
    if os.name == "nt" or (os.geteuid() == 0 and sys.platform != "linux"):
        pytest.skip("permissions do not bind here")
    folder.chmod(0o555)
    try:
        with _without_override():
            with pytest.raises(PermissionError):
                (folder / "proof").touch()
            yield
    finally:
        folder.chmod(0o755)


@contextmanager
def _without_override():
    if os.geteuid():
        yield
        return
    libc = ctypes.CDLL(None)
    header, sets = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()  # see capset(2)
    assert libc.capget(header, sets) == 0
    effective, dac_override = sets[0], 1 << 1
    sets[0] &= ~dac_override
    assert libc.capset(header, sets) == 0
    try:
        yield
    finally:
        sets[0] = effective
        assert libc.capset(header, sets) == 0
