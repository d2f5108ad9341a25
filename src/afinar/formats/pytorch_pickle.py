"""The pickle inside a PyTorch file, read without running any code that it names.

Nothing that a pickle asks for is imported. The few names that rebuild tensors give plain records,
and every other name gives an inert object, which only remembers what the pickle tells it.
"""

import math
import pickle
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import IO, Any, NamedTuple

import ml_dtypes
import numpy as np

from afinar.checkpoint import DType, Tensor
from afinar.checkpoint.dtypes import BFLOAT16, UINT8

_STORAGES: dict[str, DType] = {
    "BFloat16Storage": BFLOAT16,
    "BoolStorage": np.dtype(np.bool_),
    "ByteStorage": UINT8,
    "CharStorage": np.dtype(np.int8),
    "ComplexDoubleStorage": np.dtype(np.complex128),
    "ComplexFloatStorage": np.dtype(np.complex64),
    "DoubleStorage": np.dtype(np.float64),
    "FloatStorage": np.dtype(np.float32),
    "HalfStorage": np.dtype(np.float16),
    "IntStorage": np.dtype(np.int32),
    "LongStorage": np.dtype(np.int64),
    "ShortStorage": np.dtype(np.int16),
}
_STORAGE_NAMES = {dtype: name for name, dtype in _STORAGES.items()}
# Newer types have no storage class: they name their dtype, over a storage of bytes.
_UNTYPED = {
    dtype.name: dtype
    for dtype in map(
        np.dtype, ("uint16", "uint32", "uint64", ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2)
    )
}
DTYPES = {*_STORAGES.values(), *_UNTYPED.values()}


class Storage(NamedTuple):
    key: str
    dtype: DType
    start: int = 0
    """In elements. Very old files have storages that are slices of others."""


class View(NamedTuple):
    """A tensor, as elements of a storage. It comes from the file, so its user checks it."""

    storage: Storage
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: DType


class Inert:
    """Stands for an instance of any class, or the result of any call."""

    origin = ""
    arguments: tuple[Any, ...]
    state: Any
    items: dict[Any, Any]

    def __new__(cls, *arguments: Any, **_: Any) -> "Inert":
        self = super().__new__(cls)
        self.arguments, self.state, self.items = arguments, None, {}
        return self

    def __call__(self, *arguments: Any) -> "Inert":
        return type(self)(*arguments)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.items[key] = value

    def append(self, value: Any) -> None:
        self.items[len(self.items)] = value

    add = append


class Unpickler(pickle.Unpickler):
    def __init__(self, stream: IO[bytes]) -> None:
        super().__init__(stream, encoding="utf-8", errors="replace")
        self.storages: dict[str, Storage] = {}

    def find_class(self, module: str, name: str) -> Any:
        # A pickle can set attributes of what it is given, so nothing that is returned is shared.
        origin = f"{module}.{name}"
        if origin == "collections.OrderedDict":
            return OrderedDict
        if rebuild := _REBUILDERS.get(origin):
            return lambda *arguments: rebuild(*arguments)
        return type("Inert", (Inert,), {"origin": origin})

    def persistent_load(self, identity: Any) -> Any:
        if identity[0] == "module":  # the legacy format gives a module's class with its source
            return identity[1]
        _, kind, key, _device, _count, *sliced = identity
        name = kind.origin.rpartition(".")[2]
        if name not in _STORAGES and name != "UntypedStorage":
            raise TypeError(f"it has a {kind.origin}, a type that afinar does not read")
        storage = self.storages[str(key)] = Storage(str(key), _STORAGES.get(name, UINT8))
        return storage._replace(start=sliced[0][1]) if sliced and sliced[0] else storage


def _view(storage: Storage, offset: int, shape: Any, strides: Any, *rest: Any) -> View:
    if any(rest[2:]):
        raise TypeError("it has a tensor with a pending negation or conjugation")
    return View(storage, storage.start + offset, tuple(shape), tuple(strides), storage.dtype)


def _untyped_view(*arguments: Any) -> View:
    name = arguments[6].origin.removeprefix("torch.")
    if name not in _UNTYPED:
        raise TypeError(f"it has a {name} tensor, a type that afinar does not read")
    return _view(*arguments[:6], *arguments[7:])._replace(dtype=_UNTYPED[name])


def _subclass_instance(build: Callable[..., Any], _class: Any, arguments: Any, _state: Any) -> Any:
    return build(*arguments)


_REBUILDERS: dict[str, Callable[..., Any]] = {
    "torch._utils._rebuild_tensor": _view,
    "torch._utils._rebuild_tensor_v2": _view,
    "torch._utils._rebuild_tensor_v3": _untyped_view,
    "torch._utils._rebuild_parameter": lambda data, *_: data,
    "torch._utils._rebuild_parameter_with_state": lambda data, *_: data,
    "torch._tensor._rebuild_from_type_v2": _subclass_instance,
}


def dump(tensors: Mapping[str, tuple[str, Tensor]]) -> bytes:
    """The pickle of a state dict, from each name's storage key and tensor.

    Opcodes are joined by hand, since the pickle module will name only what it can import.
    """
    items = b"".join(_plain(name) + _rebuilding(*stored) for name, stored in tensors.items())
    state_dict = pickle.EMPTY_DICT + pickle.MARK + items + pickle.SETITEMS
    return pickle.PROTO + b"\x02" + state_dict + pickle.STOP


def _rebuilding(key: str, tensor: Tensor) -> bytes:
    if typed := _STORAGE_NAMES.get(tensor.dtype):
        kind, count = _global("torch", typed), tensor.size
        function, dtype = "_rebuild_tensor_v2", b""
    else:
        kind, count = _global("torch.storage", "UntypedStorage"), tensor.nbytes
        function, dtype = "_rebuild_tensor_v3", _global("torch", tensor.dtype.name)
    storage = (
        _tuple(_plain("storage"), kind, _plain(key), _plain("cpu"), _plain(count))
        + pickle.BINPERSID
    )
    layout = _plain(0), _plain(tensor.shape), _plain(row_major_strides(tensor.shape))
    hooks = _global("collections", "OrderedDict") + pickle.EMPTY_TUPLE + pickle.REDUCE
    arguments = _tuple(storage, *layout, pickle.NEWFALSE, hooks, dtype)
    return _global("torch._utils", function) + arguments + pickle.REDUCE


def row_major_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def _plain(value: str | int | tuple[int, ...]) -> bytes:
    if isinstance(value, str):
        return pickle.BINUNICODE + len(value.encode()).to_bytes(4, "little") + value.encode()
    if isinstance(value, tuple):
        return _tuple(*map(_plain, value))
    return pickle.dumps(int(value), 2)[2:-1]


def _tuple(*items: bytes) -> bytes:
    return pickle.MARK + b"".join(items) + pickle.TUPLE


def _global(module: str, name: str) -> bytes:
    return pickle.GLOBAL + f"{module}\n{name}\n".encode()
