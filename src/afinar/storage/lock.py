"""A lock between processes, which the system releases if its holder dies.

Written by hand because the file has to go with the lock: it lies among the user's own.
"""

import errno
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

_TAKEN = (errno.EAGAIN, errno.EACCES)


@contextmanager
def locked(path: Path) -> Iterator[bool]:
    """Raises BlockingIOError if it is taken. Gives False where the file system has no locks."""
    while True:
        with ExitStack() as stack:
            file = stack.enter_context(path.open("ab"))
            is_exclusive = _acquire(file.fileno())
            if not (path.exists() and os.path.samestat(path.stat(), os.fstat(file.fileno()))):
                continue  # its last holder removed it between our opening and our locking
            try:
                yield is_exclusive
            finally:
                try:
                    path.unlink(missing_ok=True)  # while held, so that none can lock it in between
                except OSError:  # Windows removes only a file that nobody has open
                    stack.close()
                    with suppress(OSError):
                        path.unlink()
            return


def _acquire(descriptor: int) -> bool:
    try:
        _lock(descriptor)
    except OSError as error:
        if error.errno in _TAKEN:
            raise BlockingIOError from None
        return False
    return True


def _lock(descriptor: int) -> None:
    try:
        import fcntl
    except ImportError:
        import msvcrt

        windows: Any = msvcrt
        windows.locking(descriptor, windows.LK_NBLCK, 1)
    else:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
