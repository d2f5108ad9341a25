"""Writing parts of a kernel in LLVM's own language, where Numba's vectoriser falls short.

Numba's bounds checks cannot see such a loop. So it begins by declaring what it `needs` of each
array, and that is checked wherever Numba's own checks are on.
"""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import numba
from llvmlite import ir
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic

K = TypeVar("K")

I32, I64 = ir.IntType(32), ir.IntType(64)


class View:
    """Emits the loads and stores of one array."""

    def __init__(self, name: str, context: Any, build: Any, kind: Any, value: Any) -> None:
        array = context.make_array(kind)(context, build, value)
        self.build, self.data = build, array.data
        self.shape = cgutils.unpack_tuple(build, array.shape)
        self.strides = cgutils.unpack_tuple(build, array.strides)
        self._name, self._context, self._kind, self._declared = name, context, kind, False

    def needs(self, dtype: Any, *shape: Any, multiple: int = 1, contiguous: int = 1) -> None:
        """Declare the part of the array that the loop touches, which starts at its first element.

        The array has at least this `shape`, whose last size is a multiple of `multiple`. Along its
        last `contiguous` axes, that part has no gaps.
        """
        if (self._kind.dtype, self._kind.ndim) != (dtype, len(shape)):
            raise TypeError(f"{self._name} must be {len(shape)}-d {dtype}, and is {self._kind}")
        self._declared = True
        if not self._context.enable_boundscheck:
            return
        build, compare = self.build, self.build.icmp_signed
        sizes = [I64(size) if isinstance(size, int) else size for size in shape]
        for axis, size in enumerate(sizes):
            self._refuse(compare("<", self.shape[axis], size), f"is too short along axis {axis}")
        left_over = build.srem(sizes[-1], I64(multiple))
        self._refuse(
            compare("!=", left_over, I64(0)), f"has a width that {multiple} does not divide"
        )
        has_elements = compare(">", functools.reduce(build.mul, sizes), I64(0))
        packed = I64(dtype.bitwidth // 8)
        for axis in reversed(range(len(sizes) - contiguous, len(sizes))):
            steps = build.and_(has_elements, compare(">", sizes[axis], I64(1)))
            has_gaps = build.and_(steps, compare("!=", self.strides[axis], packed))
            self._refuse(has_gaps, f"is not contiguous along axis {axis}")
            packed = build.mul(packed, sizes[axis])

    def _refuse(self, condition: Any, fault: str) -> None:
        with cgutils.if_unlikely(self.build, condition):
            message = f"{self._name} {fault}"
            self._context.call_conv.return_user_exc(self.build, IndexError, (message,))

    def address(self, kind: Any, *index: Any, skip: int = 0) -> Any:
        """Of the element at `index`, or of the one that is `skip` 32-bit words further on."""
        assert self._declared, f"declare what {self._name} `needs` before using it"
        place = self.build.bitcast(self.data, cgutils.voidptr_t)
        for number, stride in zip(index, self.strides, strict=False):
            place = self.build.gep(place, [self.build.mul(number, stride)])
        return self.build.bitcast(self.build.gep(place, [I64(4 * skip)]), kind.as_pointer())

    def vector(self, kind: Any, *index: Any, skip: int = 0) -> Any:
        return self.build.load(self.address(kind, *index, skip=skip), align=4)

    def repeated(self, kind: Any, *index: Any, skip: int = 0) -> Any:
        value = self.build.load(self.address(kind.element, *index, skip=skip))
        return repeated(self.build, value, kind)


def emitted(emit: Callable[..., None]) -> Any:
    """Make `emit(build, *arguments)` a function that kernels can call. Arrays arrive as views."""
    _, *names = inspect.signature(emit).parameters

    def generate(context: Any, build: Any, signature: Any, packed: Any) -> None:
        def argument(name: str, kind: Any, value: Any) -> Any:
            if isinstance(kind, numba.types.Array):
                return View(f"{emit.__name__}'s {name}", context, build, kind, value)
            return value

        values = cgutils.unpack_tuple(build, packed[0])
        emit(
            build, *(argument(*each) for each in zip(names, signature.args[0], values, strict=True))
        )

    def declare(_: Any, *kinds: Any) -> Any:
        return numba.void(numba.types.StarArgTuple.from_types(kinds)), generate

    return intrinsic(declare)


def targets(*features: str) -> bool:
    """Whether kernels are compiled for any of these features, which key their cache too."""
    _, _, listed = cpu_target.target_context.codegen().magic_tuple()
    return any(f"+{feature}" in listed.split(",") for feature in features)


def call(build: Any, name: str, returns: Any, *arguments: Any) -> Any:
    kind = ir.FunctionType(returns, [argument.type for argument in arguments])
    return build.call(cgutils.get_or_insert_function(build.module, kind, name), arguments)


@contextmanager
def loop(build: Any, stop: Any, step: int) -> Iterator[Any]:
    count = build.sdiv(build.add(stop, I64(step - 1)), I64(step))
    with cgutils.for_range(build, count) as counter:
        yield build.mul(counter.index, I64(step))


def carried(
    build: Any, start: dict[K, Any], stop: Any, step: int, advance: Callable[..., dict[K, Any]]
) -> dict[K, Any]:
    """A loop that keeps values in registers. `advance(values, index)` gives the next ones."""
    slots = {place: cgutils.alloca_once(build, value.type) for place, value in start.items()}

    def keep(values: dict[K, Any]) -> None:
        for place, value in values.items():
            build.store(value, slots[place])

    keep(start)
    with loop(build, stop, step) as index:
        keep(advance({place: build.load(slot) for place, slot in slots.items()}, index))
    return {place: build.load(slot) for place, slot in slots.items()}


def repeated(build: Any, value: Any, kind: Any) -> Any:
    one = build.insert_element(kind(None), value, I32(0))
    return build.shuffle_vector(one, one, ir.VectorType(I32, kind.count)(None))


@emitted
def claim(build: Any, taken: View, turn: View) -> None:
    """Count one more in `taken`, which threads share, and put its former value in `turn`."""
    taken.needs(numba.int64, 1)
    turn.needs(numba.int64, 1)
    build.store(build.atomic_rmw("add", taken.address(I64), I64(1), "monotonic"), turn.address(I64))
