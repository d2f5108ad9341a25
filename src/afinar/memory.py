"""How much memory this process may use, so that work which cannot fit is refused before it starts.

These are limits, and not what is free just now: the same command gets the same answer each time.
"""

import errno
import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from afinar.errors import InputError
from afinar.wording import size

_ROOT = Path("/")
_EXHAUSTED = re.compile(
    "can't allocate memory|not enough memory|bad_alloc|Allocation failed"
    "|can't start new thread|failed to map segment"
)
"""How torch, Numba, a thread and an import each say it."""

_GPU_EXHAUSTED = re.compile(
    "(CUDA|CUDA error:|HIP|MPS backend) out of memory|STATUS_ALLOC_FAILED|Invalid buffer size"
)


class MemoryLimit(NamedTuple):
    nbytes: int
    source: str
    """What sets it, as words that the amount can follow: "this machine has"."""

    def __str__(self) -> str:
        return f"{self.source} {size(self.nbytes)}"

    def require(self, needed: int, what: str, remedy: str) -> None:
        """`what` is the subject of a sentence, such as "Calibrating my-model"."""
        if needed > self.nbytes:
            raise InputError(f"{what} needs about {size(needed)} of memory, and {self}. {remedy}")


def memory_limit(processes: int = 1) -> MemoryLimit:
    """The tightest limit on one of `processes` that share this machine and its cgroups."""
    shared = min([_machine(), *_cgroups()])
    return min([shared._replace(nbytes=shared.nbytes // processes), *_ulimits()])


def is_exhaustion(error: BaseException) -> bool:
    """Whether an error means that the host's memory ran out."""
    is_typed = isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM
    return is_typed or bool(_EXHAUSTED.search(str(error)))


def is_gpu_exhaustion(error: BaseException) -> bool:
    """CUDA's allocator has a type for it, which its libraries and MPS do not use."""
    return isinstance(error, RuntimeError) and bool(_GPU_EXHAUSTED.search(str(error)))


def _machine() -> MemoryLimit:
    nbytes = sys.maxsize
    if hasattr(os, "sysconf"):
        nbytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return MemoryLimit(nbytes, "this machine has")


def _cgroups() -> Iterator[MemoryLimit]:
    """Slurm, systemd and Kubernetes often set the limit on a group above the process's own."""
    for line in _text("proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            mount, file = "sys/fs/cgroup", "memory.max"
        elif "memory" in controllers.split(","):  # version 1
            mount, file = "sys/fs/cgroup/memory", "memory.limit_in_bytes"
        else:
            continue
        group = PurePosixPath(path)
        for level in (group, *group.parents):
            if (limit := _text(f"{mount}{level}/{file}").strip()).isdecimal():  # or it is "max"
                yield MemoryLimit(int(limit), "this container or job is limited to")


def _ulimits() -> Iterator[MemoryLimit]:
    """Only Linux enforces them. They count what is mapped, and torch alone maps gigabytes."""
    if sys.platform != "linux":
        return
    import resource

    mapped = dict(re.findall(r"(\w+):\s+(\d+) kB", _text("proc/self/status")))
    for flag, kind, field in (
        ("-v", resource.RLIMIT_AS, "VmSize"),
        ("-d", resource.RLIMIT_DATA, "VmData"),
    ):
        limit, _ = resource.getrlimit(kind)
        if limit != resource.RLIM_INFINITY:
            left = max(0, limit - 1024 * int(mapped.get(field, 0)))
            yield MemoryLimit(left, f"ulimit {flag} leaves")


def _text(path: str) -> str:
    with suppress(OSError):
        return (_ROOT / path).read_text(errors="replace")
    return ""
