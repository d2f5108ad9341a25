"""The pickle inside a PyTorch file, read without running any code that it names.

The few names that rebuild tensors give plain records, and every other name gives an inert one,
which only remembers what the pickle tells it. The opcodes are followed by hand: even with its
imports replaced, pickle.Unpickler allocates whatever a memo index asks for, and crashes in hashing
a deep tuple.
"""

import math
import pickle
import pickletools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import IO, Any, NamedTuple

import ml_dtypes
import numpy as np

from afinar import limits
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
_FLOAT8_KINDS = ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")
# Newer types have no storage class: they name their dtype, over a storage of bytes.
_UNTYPED = {
    dtype.name: dtype
    for dtype in (
        *map(np.dtype, ("uint16", "uint32", "uint64")),
        *(np.dtype(getattr(ml_dtypes, f"float8_{kind}")) for kind in _FLOAT8_KINDS),
    )
}
DTYPES = {*_STORAGES.values(), *_UNTYPED.values()}


class Storage(NamedTuple):
    key: str
    dtype: DType
    start: int = 0
    """In elements. Very old files have storages that are slices of others."""


class View(NamedTuple):
    """A tensor, as elements of a storage. Its user checks that they are all there."""

    storage: Storage
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: DType


@dataclass(eq=False, repr=False)
class Inert:
    """Stands for any class or function, an instance of one, or the result of a call."""

    origin: str
    arguments: list[Any] = field(default_factory=list)
    state: Any = None
    items: dict[Any, Any] = field(default_factory=dict)


class Unpickler:
    """Tuples and sets come back as lists, and keys as text, so nothing is ever hashed deeply."""

    def __init__(self, stream: IO[bytes]) -> None:
        self.storages: dict[str, Storage] = {}
        self._stream = stream
        self._stack: list[Any] = []
        self._marks: list[int] = []
        self._memo: dict[int, Any] = {}

    def load(self) -> Any:
        for count, (opcode, argument, _) in enumerate(pickletools.genops(self._stream)):
            limits.VALUES.check(count, "its pickle")
            self._follow(opcode, argument)
        return self._stack.pop()

    def _follow(self, opcode: pickletools.OpcodeInfo, argument: Any) -> None:
        stack = self._stack
        match name := opcode.name:
            case "BINPUT" | "LONG_BINPUT" | "PUT" | "MEMOIZE":
                self._memo[len(self._memo) if argument is None else argument] = stack[-1]
            case "BINGET" | "LONG_BINGET" | "GET":
                stack.append(self._memo[argument])
            case "MARK":
                self._marks.append(len(stack))
            case "PROTO" | "FRAME" | "STOP":
                pass
            case _ if name in _CONSTANTS:
                stack.append(_CONSTANTS[name])
            case _ if opcode.arg and name not in _NOT_LITERALS:
                stack.append(argument)
            case _:
                stack += self._results(name, argument, self._operands(opcode))

    def _operands(self, opcode: pickletools.OpcodeInfo) -> list[Any]:
        """Takes from the stack what an opcode uses, with all that lies above a mark."""
        before = opcode.stack_before
        if pickletools.markobject in before:
            start = self._marks.pop() - before.index(pickletools.markobject)
        else:
            start = len(self._stack) - len(before)
        operands = self._stack[start:]
        del self._stack[start:]
        return operands

    def _results(self, name: str, argument: Any, operands: list[Any]) -> list[Any]:
        match name, operands:
            case "EMPTY_DICT" | "DICT", _:
                return [_with_pairs({}, operands)]
            case _ if name in _SEQUENCES:
                return [operands]
            case "SETITEM" | "SETITEMS", [target, *pairs]:
                _with_pairs(target.items if isinstance(target, Inert) else target, pairs)
                return [target]
            case "APPEND" | "APPENDS" | "ADDITEMS", [list(target), *values]:
                target.extend(values)
                return [target]
            case "APPEND" | "APPENDS" | "ADDITEMS", [Inert() as made, *values]:
                made.items.update(enumerate(values, len(made.items)))
                return [made]
            case "GLOBAL", []:
                return [Inert(argument.replace(" ", "."))]
            case "STACK_GLOBAL", [str(module), str(member)]:
                return [Inert(f"{module:.200}.{member:.200}")]
            case "REDUCE" | "NEWOBJ" | "NEWOBJ_EX", [Inert() as called, list(arguments), *_]:
                return [_call(called, arguments)]
            case "OBJ", [Inert() as called, *arguments]:
                return [_call(called, arguments)]
            case "INST", _:
                return [Inert(argument.replace(" ", "."), operands)]
            case "BUILD", [target, state]:
                if isinstance(target, Inert):
                    target.state = state
                return [target]
            case "BINPERSID", [list(identity)]:
                return [self._persistent(identity)]
            case "DUP", _:
                return operands * 2
            case "POP" | "POP_MARK", _:
                return []
        raise ValueError(f"its pickle has a {name} that makes no sense there")

    def _persistent(self, identity: list[Any]) -> Any:
        if identity[0] == "module":  # the legacy format gives a module's class with its source
            return identity[1]
        _, kind, key, _device, _count, *sliced = identity
        name = kind.origin.rpartition(".")[2]
        if name not in _STORAGES and name != "UntypedStorage":
            raise TypeError(f"it has a {kind.origin}, a type that afinar does not read")
        storage = Storage(as_key(key), _STORAGES.get(name, UINT8))
        self.storages[storage.key] = storage
        return storage._replace(start=sliced[0][1]) if sliced and sliced[0] else storage


_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}
_NOT_LITERALS = ("GLOBAL", "INST", "PERSID", "EXT1", "EXT2", "EXT4")
_SEQUENCES = {
    *("EMPTY_LIST", "EMPTY_TUPLE", "EMPTY_SET", "LIST", "FROZENSET"),
    *("TUPLE", "TUPLE1", "TUPLE2", "TUPLE3"),
}


def as_key(value: Any) -> str:
    """A key as part of a name. Any object can be one, and most have nothing to be called by."""
    if isinstance(value, list):
        return ".".join("?" if isinstance(part, list) else as_key(part) for part in value[:8])
    return value.encode(errors="replace").decode() if isinstance(value, str) else _spelt(value)


def _spelt(value: Any) -> str:
    return str(value) if isinstance(value, int | float | None) else "?"


def _with_pairs(target: dict[Any, Any], flat: list[Any]) -> dict[Any, Any]:
    for key, value in zip(flat[::2], flat[1::2], strict=True):
        name = as_key(key)
        is_taken = name in target and not isinstance(key, str)  # by another key that reads alike
        target[f"{name}{len(target)}" if is_taken else name] = value
    return target


def _call(called: Inert, arguments: list[Any]) -> Any:
    if rebuild := _REBUILDERS.get(called.origin):
        return rebuild(*arguments)
    return Inert(called.origin, arguments)


def _view(storage: Storage, offset: int, shape: Any, strides: Any, *rest: Any) -> View:
    if not isinstance(storage, Storage):
        raise TypeError("it has a tensor without a storage")
    if any(rest[2:]):
        raise TypeError("it has a tensor with a pending negation or conjugation")
    limits.check_shape(shape, "a tensor")
    numbers = (storage.start, offset, *strides)
    if len(shape) != len(strides) or not all(type(n) is int and 0 <= n < 2**63 for n in numbers):
        raise ValueError("a tensor's strides or offset are invalid")
    return View(storage, storage.start + offset, tuple(shape), tuple(strides), storage.dtype)


def _untyped_view(*arguments: Any) -> View:
    name = arguments[6].origin.removeprefix("torch.")
    if name not in _UNTYPED:
        raise TypeError(f"it has a {name} tensor, a type that afinar does not read")
    return _view(*arguments[:6], *arguments[7:])._replace(dtype=_UNTYPED[name])


def _ordered_dict(pairs: Any = ()) -> dict[Any, Any]:
    """Python 2 gives the items as an argument."""
    return _with_pairs({}, [part for key, value in pairs for part in (key, value)])


_REBUILDERS: dict[str, Callable[..., Any]] = {
    "torch._utils._rebuild_tensor": _view,
    "torch._utils._rebuild_tensor_v2": _view,
    "torch._utils._rebuild_tensor_v3": _untyped_view,
    "torch._utils._rebuild_parameter": lambda data, *_: data,
    "torch._utils._rebuild_parameter_with_state": lambda data, *_: data,
    "torch._tensor._rebuild_from_type_v2": lambda build, _, arguments, __: _call(build, arguments),
    "collections.OrderedDict": _ordered_dict,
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
