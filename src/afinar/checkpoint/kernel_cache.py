"""Compiled kernels on disk, in the folder that Numba chooses.

Numba's own cache watches only the file that holds a kernel, and trusts whatever it reads. Its
files are numbered in an index, so two processes can give one number to different code.

Here each variant of a kernel has one file, which is replaced whole. It begins with a digest of the
kernel's sources and of the rest of the file. A stale file and a damaged one both fail to match it.
"""

import functools
import hashlib
import inspect
import pickle
import sys
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numba
import numpy as np
from numba.core import caching, config, serialize
from numba.core.runtime.nrt import rtsys

_DIGEST_BYTES = hashlib.sha256().digest_size


class KernelCache(caching.NullCache):
    """Raises RuntimeError if no folder is writable, and OSError if a source is unreadable."""

    def __init__(self, function: Callable[..., Any], options: Mapping[str, Any]) -> None:
        self._numba = caching.CompileResultCacheImpl(function)
        self._name = f"{Path(inspect.getfile(function)).stem}.{function.__name__}"
        flags = {key: sorted(on) if isinstance(on, set) else on for key, on in options.items()}
        self._stamp = repr((numba.__version__, flags, *_ingredients(function))).encode()

    def load_overload(self, signature: Any, context: Any) -> Any:
        # Compiled code needs only the runtime. Numba's own cache loads its whole library of
        # implementations here, and SciPy with it, which takes half a second.
        rtsys.initialize(context)
        try:
            content = self._path(signature, context.codegen()).read_bytes()
        except OSError:
            return None
        digest, payload = content[:_DIGEST_BYTES], content[_DIGEST_BYTES:]
        if digest != self._digest(payload):
            return None
        return self._numba.rebuild(context, pickle.loads(payload))

    def save_overload(self, signature: Any, compiled: Any) -> None:
        if not self._numba.check_cachable(compiled):
            return
        payload = serialize.dumps(self._numba.reduce(compiled))
        path = self._path(signature, compiled.codegen)
        draft = path.with_suffix(f".{uuid.uuid4().hex[:16]}")
        with suppress(OSError):  # such as a full disk, which costs only the next run's time
            try:
                draft.write_bytes(self._digest(payload) + payload)
                draft.replace(path)
            finally:
                draft.unlink(missing_ok=True)

    def has_any(self) -> bool:
        folder = Path(self._numba.locator.get_cache_path())
        contents = (path.read_bytes() for path in folder.glob(f"{self._name}-*.kernel"))
        return any(each[:_DIGEST_BYTES] == self._digest(each[_DIGEST_BYTES:]) for each in contents)

    def _path(self, signature: Any, codegen: Any) -> Path:
        """Variants lie side by side: for each signature, processor, Python and way to compile."""
        settings = vars(config)["BOUNDSCHECK"], vars(config)["OPT"], sys.implementation.cache_tag
        variant = hashlib.sha256(repr((signature, codegen.magic_tuple(), settings)).encode())
        name = f"{self._name}-{variant.hexdigest()[:16]}.kernel"
        return Path(self._numba.locator.get_cache_path(), name)

    def _digest(self, payload: bytes) -> bytes:
        return hashlib.sha256(self._stamp + payload).digest()


def _ingredients(kernel: Callable[..., Any]) -> Iterator[object]:
    """All that a kernel's machine code can follow from, found by following the names that it uses.

    A function or a class of ours counts with its whole file. A constant counts with its value,
    since it does not know which file it came from.
    """
    packages = {"afinar", kernel.__module__.partition(".")[0]}
    pending: list[Any] = [kernel]
    seen: set[object] = set()

    def is_ours(module: str) -> bool:
        return module.partition(".")[0] in packages

    while pending:
        match value := inspect.unwrap(pending.pop()):
            case int() | float() | str() | bytes() | np.generic() | np.dtype() | None:
                yield value
            case np.ndarray():
                yield value.dtype, value.shape, value.tobytes()
            case tuple() | list():
                pending += value
            case dict():
                pending += value.items()
            case CodeType():  # in case its file has changed since it was imported
                yield value.co_code, value.co_names
                pending += value.co_consts
            case type() if is_ours(value.__module__) and value not in seen:
                seen.add(value)
                yield _file_digest(sys.modules[value.__module__].__file__)
                pending += filter(inspect.isfunction, vars(value).values())
            case FunctionType() if is_ours(value.__module__) and value not in seen:
                seen.add(value)
                yield _file_digest(sys.modules[value.__module__].__file__)
                pending += value.__code__, value.__defaults__, value.__kwdefaults__
                pending += (cell.cell_contents for cell in value.__closure__ or ())
                pending += _named(_names(value.__code__), value.__globals__, is_ours)


def _names(code: CodeType) -> list[str]:
    """The globals and attributes that some code uses, with those of the functions inside it."""
    inner = (name for each in filter(inspect.iscode, code.co_consts) for name in _names(each))
    return [*code.co_names, *inner]


def _named(
    names: list[str], namespace: Mapping[str, Any], is_ours: Callable[[str], bool]
) -> Iterator[Any]:
    """What the names stand for there, and in any module of ours that one of them stands for."""
    for name in filter(namespace.__contains__, names):
        yield (value := namespace[name])
        if isinstance(value, ModuleType) and is_ours(value.__name__):
            yield from _named([other for other in names if other != name], vars(value), is_ours)


@functools.cache
def _file_digest(path: str) -> bytes:
    return hashlib.sha256(Path(path).read_bytes()).digest()
