"""Files that have their place in the hub's cache, and have not been downloaded to it.

Readers open such a path like any other, so that a header is read without the weights behind it.
"""

import os
import threading
from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path

_LEAST_AHEAD, _MOST_AHEAD = 1 << 14, 1 << 22
_MOST_IN_PIECES = 1 << 26

_files: dict[Path, "RemoteFile"] = {}
_entries: dict[Path, set[str]] = defaultdict(set)
_asking = threading.Lock()
"""One for all files, since each request changes the client's settings and puts them back."""


class RemoteFile:
    """Read in pieces, until so much has been asked for that downloading it is the better way."""

    def __init__(
        self,
        path: Path,
        size: int,
        piece: Callable[[int, int], bytes | None],
        download: Callable[[], None],
    ) -> None:
        """`piece` takes a start and a stop, and gives None if the server has only whole files."""
        self.path, self.size, self._piece, self._download = path, size, piece, download
        self._head = b""
        self._allowance = max(size // 4, _MOST_IN_PIECES)

    def read(self, start: int, stop: int) -> bytes:
        with _asking:
            if not self.path.exists() and (content := self._from_afar(start, stop)) is not None:
                return content
            self._download()
        with self.path.open("rb") as file:
            file.seek(start)
            return file.read(stop - start)

    def _from_afar(self, start: int, stop: int) -> bytes | None:
        """A header is read in many small steps, so the file's start is kept, and read ahead."""
        known = len(self._head)
        if stop <= known:
            return self._head[start:stop]
        self._allowance -= stop - start
        if stop - start == self.size or self._allowance < 0:
            return None
        if start > known:
            return self._piece(start, stop)
        ahead = min(max(known, _LEAST_AHEAD), _MOST_AHEAD)
        if (more := self._piece(known, min(max(stop, known + ahead), self.size))) is None:
            return None
        self._head += more
        return self._head[start:stop]


def announce(folder: Path, files: Mapping[str, RemoteFile]) -> None:
    """`files` are by their names within `folder`."""
    for name, file in files.items():
        _files[path := folder / name] = file
        while path != folder:
            _entries[path.parent].add(path.name)
            path = path.parent


def find(path: Path) -> RemoteFile | None:
    return _files[path] if path in _files and not os.path.exists(path) else None  # noqa: PTH110


def entries(folder: Path) -> set[str]:
    """The names in a folder of a repository, whether or not they have been downloaded."""
    return _entries.get(folder, set())
