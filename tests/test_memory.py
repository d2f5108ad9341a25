"""The memory that a process may use."""

import os
import subprocess
import sys

import pytest

from afinar import InputError, memory

GB = 10**9
linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


@pytest.mark.parametrize(
    ("membership", "limits"),
    [
        ("0::/slurm/job/step", {"slurm/job/step/memory.max": "max", "slurm/job/memory.max": 3000}),
        ("0::/pod/box", {"pod/box/memory.max": 3000, "pod/memory.max": 9000}),
        ("0::/", {"memory.max": 3000}),
        (
            "5:cpu:/other\n4:memory:/job/step\n0::/",
            {
                "memory/job/step/memory.limit_in_bytes": 2**63 - 4096,
                "memory/job/memory.limit_in_bytes": 3000,
                "memory/other/memory.limit_in_bytes": 10,
            },
        ),
        # Docker shows the host's path, and mounts only the container's own group.
        ("4:memory:/docker/abc", {"memory/memory.limit_in_bytes": 3000}),
    ],
)
def test_the_tightest_cgroup_at_any_level_is_the_limit(tmp_path, monkeypatch, membership, limits):
    files = {f"sys/fs/cgroup/{name}": limit for name, limit in limits.items()}
    for name, content in {**files, "proc/self/cgroup": membership}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(memory, "_ROOT", tmp_path)
    assert memory.memory_limit(processes=2).nbytes == 1500
    memory.memory_limit().require(3000, "Running it", "")
    with pytest.raises(InputError) as caught:
        memory.memory_limit().require(32 * GB, "Running it", "Use less.")
    assert str(caught.value) == (
        "Running it needs about 32.0 GB of memory, and this container or job is limited to "
        "3.0 kB. Use less."
    )


@linux
def test_with_no_cgroup_the_machine_is_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "_ROOT", tmp_path)
    expected = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    assert memory.memory_limit() == (expected, "this machine has")


@linux
@pytest.mark.parametrize("flag", ["-v", "-d"])
def test_a_ulimit_leaves_what_can_really_be_allocated(flag):
    script = """
import mmap
from afinar.memory import memory_limit
nbytes, source = memory_limit()
mmap.mmap(-1, nbytes - 2**21, mmap.MAP_PRIVATE).close()
try:
    mmap.mmap(-1, nbytes + 2**21, mmap.MAP_PRIVATE)
except OSError:
    print(source)
"""
    command = ["sh", "-c", f'ulimit {flag} 300000 && exec "$0" -c "$1"', sys.executable, script]
    assert subprocess.check_output(command, text=True) == f"ulimit {flag} leaves\n"


@pytest.mark.parametrize(
    "words",
    [
        "MPS backend out of memory (MPS allocated: 17.9 GB, max allowed: 18.1 GB)",
        "CUDA out of memory. Tried to allocate 2.00 GiB",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
    ],
)
def test_a_gpu_that_runs_out_is_named(words, base, cli, monkeypatch, tmp_path):
    def fail(*_):
        raise RuntimeError(words)

    monkeypatch.setattr("afinar.nn.network.Network.hidden", fail)
    (tmp_path / "rows.jsonl").write_text('{"prompt": "red", "completion": "blue"}')
    data = "--data", tmp_path / "rows.jsonl"
    assert "ran out of memory. Give a --max" in cli("train", base, *data, "-o", tmp_path / "a").err
    assert "the GPU ran out of memory" in cli("eval", base, *data).err
