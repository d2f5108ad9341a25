"""Writing parts of a kernel in LLVM's own language, where Numba's vectoriser falls short."""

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

    def __init__(self, context: Any, build: Any, kind: Any, value: Any) -> None:
        array = context.make_array(kind)(context, build, value)
        self.build, self.data = build, array.data
        self.shape = cgutils.unpack_tuple(build, array.shape)
        self.strides = cgutils.unpack_tuple(build, array.strides)

    def address(self, kind: Any, *index: Any, skip: int = 0) -> Any:
        """Of the element at `index`, or of the one that is `skip` 32-bit words further on."""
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

    def generate(context: Any, build: Any, signature: Any, packed: Any) -> None:
        arguments = zip(signature.args[0], cgutils.unpack_tuple(build, packed[0]), strict=True)
        emit(
            build,
            *(
                View(context, build, kind, value) if isinstance(kind, numba.types.Array) else value
                for kind, value in arguments
            ),
        )

    def declare(_: Any, *kinds: Any) -> Any:
        return numba.void(numba.types.StarArgTuple.from_types(kinds)), generate

    return intrinsic(declare)


def targets(*features: str) -> bool:
    """Whether kernels are compiled for any of these features, which key Numba's cache too."""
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
    build.store(build.atomic_rmw("add", taken.address(I64), I64(1), "monotonic"), turn.address(I64))
