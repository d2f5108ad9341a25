"""Compiled kernels are kept, and a kept one is used only if it is whole and up to date."""

import errno
import importlib
import os
import subprocess
import sys
from pathlib import Path

import numba
import numpy as np
import pytest

from afinar import progress
from afinar.checkpoint import jit, kernel_cache
from afinar.kernels.cpu import attention

SOURCES = {
    "__init__": "",
    "constants": "import numpy as np\nGAIN = 2\nTABLE = np.array([10, 20])",
    "deep": "from afinar.checkpoint.jit import inline\n@inline\ndef plus(x): return x + 100",
    "helpers": """
from afinar.checkpoint.jit import inline
from sample.deep import plus
@inline
def shifted(x): return plus(x) + 1000
""",
    "unrelated": "NAME = 'first'",
    "main": """
import numba
from afinar.checkpoint.jit import deferred, kernel
from sample import helpers, unrelated
from sample.constants import GAIN, TABLE
@kernel
def compute(x): return helpers.shifted(GAIN * x) + TABLE[1]
def _read_past(values):
    for i in numba.prange(len(values)): values[i] = values[i + 1]
read_past = deferred(_read_past, parallel=True)
""",
}


class Sample:
    """A package with a kernel that draws on several of its files."""

    def __init__(self, folder):
        self.folder = folder / "sample"
        self.folder.mkdir()
        for name, text in SOURCES.items():
            (self.folder / f"{name}.py").write_text(text)

    def edit(self, name, old, new):
        (self.folder / f"{name}.py").write_text(SOURCES[name].replace(old, new))

    def files(self):
        return sorted(self.folder.glob("__pycache__/*"))

    def run(self, x=1):
        """As in a new process: the kernel's result, and whether it had to be compiled."""
        kernel_cache._file_digest.cache_clear()
        heard = []
        try:
            with progress.listening(heard.append):
                return importlib.import_module("sample.main").compute(x), bool(heard)
        finally:
            for name in [name for name in sys.modules if name.partition(".")[0] == "sample"]:
                del sys.modules[name]

    def start(self, code, **variables):
        inherited = {key: value for key, value in os.environ.items() if "NUMBA" not in key}
        command = [sys.executable, "-B", "-c", f"from sample.main import *\n{code}"]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        return subprocess.Popen(
            command, cwd=self.folder.parent, env=inherited | variables, text=True, **pipes
        )


@pytest.fixture
def sample(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    return Sample(tmp_path)


def test_a_kernel_is_compiled_once_for_each_signature(sample):
    runs = [sample.run(x) for x in (1, 0.25, 1, 0.25)]
    assert runs == [(1122, True), (1120.5, True), (1122, False), (1120.5, False)]


@pytest.mark.parametrize(
    ("name", "old", "new", "expected"),
    [
        ("main", "GAIN * x", "GAIN - x", (1121, True)),
        ("helpers", "1000", "3000", (3122, True)),
        ("deep", "100", "300", (1322, True)),
        ("constants", "= 2", "= 3", (1123, True)),
        ("constants", "20", "30", (1132, True)),
        ("unrelated", "first", "second", (1122, False)),
    ],
)
def test_it_is_compiled_again_when_anything_that_it_uses_changes(sample, name, old, new, expected):
    sample.run()
    sample.edit(name, old, new)
    assert sample.run() == expected
    assert len(sample.files()) == 1


def test_the_files_behind_an_emitted_loop_count_too(monkeypatch):
    read = set()
    monkeypatch.setattr(kernel_cache, "_file_digest", lambda path: read.add(Path(path).stem))
    list(kernel_cache._ingredients(attention._forward))
    assert read == {"attention", "launch", "softmax", "tiles", "emitting", "dropout", "randomness"}


@pytest.mark.parametrize(
    "damage",
    [lambda old: b"", lambda old: old[:-100], lambda old: old[:1000] + bytes(512) + old[1512:]],
    ids=["empty", "cut short", "a lost sector"],
)
def test_a_damaged_file_is_replaced(sample, damage):
    sample.run()
    [file] = sample.files()
    file.write_bytes(damage(file.read_bytes()))
    assert [sample.run(), sample.run()] == [(1122, True), (1122, False)]


def test_with_a_full_disk_it_runs_uncached_and_never_as_it_was_before(sample, monkeypatch):
    def fill_up(path, content):
        path.touch()
        raise OSError(errno.ENOSPC, "No space left on device")

    sample.run()
    before = sample.files()
    sample.edit("deep", "100", "300")
    monkeypatch.setattr(Path, "write_bytes", fill_up)
    assert [sample.run(), sample.run()] == [(1322, True)] * 2
    assert sample.files() == before


def test_with_no_folder_to_write_in_it_runs_uncached(sample, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "makedirs", refuse)
    assert [sample.run(), sample.run()] == [(1122, True)] * 2


@pytest.mark.slow
def test_processes_that_save_at_the_same_moment_each_leave_the_right_code(sample):
    wait_to_save = """
from afinar.checkpoint.kernel_cache import KernelCache
save = KernelCache.save_overload
KernelCache.save_overload = lambda *given: (input("compiled\\n"), save(*given))
"""
    values = 1, 0.25, 1, 1j
    processes = [sample.start(f"{wait_to_save}\nprint(compute({x}))") for x in values]
    for process in processes:
        assert process.stdout.readline() == "compiled\n"
    for process in processes:
        print(file=process.stdin, flush=True)
    assert [complex(each.communicate()[0]) for each in processes] == [1120 + 2 * x for x in values]
    assert [sample.run(x) for x in values] == [(1120 + 2 * x, False) for x in values]
    assert len(sample.files()) == 3


@pytest.mark.slow
def test_with_checks_on_a_parallel_loop_raises_and_has_a_file_of_its_own(sample):
    code = "import numpy\nread_past(numpy.zeros(5)[:4])"
    assert sample.start(code).communicate() == ("", "")
    [unchecked] = sample.files()
    content = unchecked.read_bytes()
    assert "IndexError" in sample.start(code, NUMBA_BOUNDSCHECK="1").communicate()[1]
    assert (len(sample.files()), unchecked.read_bytes()) == (2, content)


def test_a_kernel_is_listed_until_its_first_call():
    def first(values):
        return values[0]

    compiled = jit.kernel(first)
    assert first in jit.never_called
    assert compiled(np.arange(7, 9)) == 7
    assert first not in jit.never_called
