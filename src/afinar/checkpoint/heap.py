"""Keeping freed memory for reuse.

glibc hands large freed blocks back to the kernel, and touching them again costs a page fault for
every 4 KiB: more than the arithmetic on them. With other allocators these calls do nothing.
"""

import ctypes
import functools
import platform
from collections.abc import Iterator
from contextlib import contextmanager

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LARGEST_HEAP_BLOCK = 32 << 20  # the most that glibc's own adaptive threshold reaches
_IDLE_HEAP = 2 * _LARGEST_HEAP_BLOCK


@functools.cache
def keep_tile_buffers() -> None:
    """Serve tile-sized arrays from the heap, which then acts as each thread's buffer pool."""
    if libc := _glibc():
        libc.mallopt(_M_MMAP_THRESHOLD, _LARGEST_HEAP_BLOCK)
        libc.mallopt(_M_TRIM_THRESHOLD, _IDLE_HEAP)


@contextmanager
def keeping_freed_memory() -> Iterator[None]:
    """Give nothing back until the block ends: each training step reuses the last one's pages."""
    keep_tile_buffers()
    libc = _glibc()
    if libc:
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
    try:
        yield
    finally:
        if libc:
            libc.mallopt(_M_TRIM_THRESHOLD, _IDLE_HEAP)
            libc.malloc_trim(0)


@contextmanager
def returning_freed_memory() -> Iterator[None]:
    """The opposite, for when memory matters more than time: large blocks that come and go among
    longer-lived ones would leave the heap full of holes."""
    keep_tile_buffers()
    libc = _glibc()
    if libc:
        libc.mallopt(_M_MMAP_THRESHOLD, 1 << 19)
        libc.malloc_trim(0)
    try:
        yield
    finally:
        if libc:
            libc.mallopt(_M_MMAP_THRESHOLD, _LARGEST_HEAP_BLOCK)


def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
