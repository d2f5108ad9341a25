"""NormalFloat4 (Dettmers et al., "QLoRA", 2023), laid out as bitsandbytes lays it out.

A block of the flattened values is divided by its largest magnitude, and each value takes the
nearest of 16 levels. Double quantization stores those scales as a byte each: their mean is taken
off, and every 256 of them get a scale of their own. Each part is a column.
"""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from afinar.checkpoint import Array, DType, Encoding, Tensor
from afinar.checkpoint.dtypes import FLOAT32, UINT8
from afinar.checkpoint.jit import kernel
from afinar.checkpoint.scheduler import once
from afinar.codecs import flat, runs
from afinar.codecs.error import Observer

CODES, SCALES, NESTED_SCALES, OFFSET = "codes", "scales", "nested_scales", "offset"

BLOCK_SIZES = (32, 64, 128, 256, 512, 1024, 2048, 4096)
DEFAULT_BLOCK_SIZE = 64
NESTED_BLOCK = 256

LEVELS = np.array(
    [
        *(-1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0.0),
        *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
    ],
    np.float32,
)
"""Quantiles of the normal distribution, scaled to reach -1 and 1, with an exact zero."""

_MAGNITUDES = [
    10.0 ** (decade - 6) * (0.1 + 0.9 * (step + 0.5) / 2**decade)
    for decade in range(7)
    for step in range(2**decade)
]
NESTED_LEVELS = np.sort([0, 1, *_MAGNITUDES, *np.negative(_MAGNITUDES)]).astype(np.float32)
"""Seven decades below 1, each with half as many evenly spaced levels as the one above."""

_NAME = re.compile(r"nf4-g(\d+)(-dq)?")
_BOUNDS = (LEVELS[:-1] + LEVELS[1:]) / 2
_NESTED_BOUNDS = (NESTED_LEVELS[:-1] + NESTED_LEVELS[1:]) / 2


@dataclass(frozen=True)
class Nf4:
    block_size: int = DEFAULT_BLOCK_SIZE
    double: bool = True

    @property
    def name(self) -> str:
        return f"nf4-g{self.block_size}{'-dq' if self.double else ''}"

    @staticmethod
    def named(name: str) -> "Nf4 | None":
        match = _NAME.fullmatch(name)
        return (
            Nf4(int(match[1]), bool(match[2])) if match and int(match[1]) in BLOCK_SIZES else None
        )


def part_sizes(shape: tuple[int, ...], scheme: Nf4) -> dict[str, tuple[int, DType]]:
    """Each part's length and dtype."""
    size = math.prod(shape)
    blocks = -(-size // scheme.block_size)
    nested = {NESTED_SCALES: (-(-blocks // NESTED_BLOCK), FLOAT32), OFFSET: (1, FLOAT32)}
    return {
        CODES: (-(-size // 2), UINT8),
        SCALES: (blocks, UINT8 if scheme.double else FLOAT32),
        **(nested if scheme.double else {}),
    }


def encode(tensor: Tensor, scheme: Nf4, observe: Observer | None = None) -> Tensor:
    length, source = scheme.block_size, flat.values(tensor)
    sizes = part_sizes(tensor.shape, scheme)

    def exact_scales(first: int, last: int) -> Array:
        return _magnitudes(source(first * length, last * length), length)

    @once
    def nesting() -> tuple[Array, Array]:
        """The scales' mean, and the scale of each 256 of them."""
        count = sizes[SCALES][0]
        scales = flat.tensor_of((count,), FLOAT32, tensor.label, exact_scales, length).numpy()
        offset = scales.mean(dtype=np.float64, keepdims=True).astype(np.float32)
        return offset, _magnitudes(scales - offset, NESTED_BLOCK)

    def stored_scales(first: int, exact: Array) -> tuple[Array, Array]:
        """The scales from block `first` on, as they are stored and as they decode."""
        if not scheme.double:
            return exact, exact
        offset, nested = nesting()
        nested = nested[np.arange(first, first + exact.size) // NESTED_BLOCK]
        shares = (exact - offset) / np.maximum(nested, np.float32(1e-38))
        codes = np.searchsorted(_NESTED_BOUNDS, shares).astype(np.uint8)
        return codes, NESTED_LEVELS[codes] * nested + offset

    def coded(start: int, stop: int, decoded: bool) -> Array:
        blocks = flat.covering(start, stop, length)
        values, skipped = source(blocks.start * length, blocks.stop * length), start % length
        scales, packed = _magnitudes(values, length), np.empty(-(-values.size // 2), np.uint8)
        _encode(np.pad(values, (0, 1)) if values.size % 2 else values, length, scales, packed)
        if observe or decoded:
            restored = _restore(packed, length, stored_scales(blocks.start, scales)[1], LEVELS)
            if observe:
                observe(start - skipped, values, restored[: values.size])
            if decoded:
                return restored[skipped:][: stop - start]
        return packed[skipped // 2 :][: (stop - start) // 2]

    spans: dict[str, tuple[flat.Span, float]] = {
        CODES: (lambda start, stop: coded(2 * start, 2 * stop, decoded=False), 2),
        SCALES: (lambda first, last: stored_scales(first, exact_scales(first, last))[0], length),
        NESTED_SCALES: (lambda first, last: nesting()[1][first:last], 1),
        OFFSET: (lambda first, last: nesting()[0], 1),
    }
    parts = {
        name: flat.tensor_of((count, 1), dtype, tensor.label, *spans[name])
        for name, (count, dtype) in sizes.items()
    }
    result = flat.tensor_of(tensor.shape, tensor.dtype, tensor.label, partial(coded, decoded=True))
    return replace(result, encoding=Encoding(scheme.name, parts))


def decode(
    parts: Mapping[str, Tensor],
    shape: tuple[int, ...],
    dtype: DType,
    scheme: Nf4,
    levels: Array = LEVELS,
    nested_levels: Array = NESTED_LEVELS,
) -> Tensor:
    """The tensor that `parts` encode. They must be of the sizes that `part_sizes` gives."""
    length = scheme.block_size
    read = {name: flat.elements(part) for name, part in parts.items()}

    @np.errstate(all="ignore")  # a corrupt scale decodes to NaN or infinity
    def restore(start: int, stop: int) -> Array:
        blocks = flat.covering(start, stop, length)
        scales = read[SCALES](blocks.start, blocks.stop)
        if scheme.double:
            groups = np.arange(blocks.start, blocks.stop) // NESTED_BLOCK
            nested = read[NESTED_SCALES](int(groups[0]), int(groups[-1]) + 1)[groups - groups[0]]
            scales = nested_levels[scales] * nested + read[OFFSET](0, 1)
        packed = read[CODES](blocks.start * length // 2, blocks.stop * length // 2)
        return _restore(packed, length, scales, levels)[start % length :][: stop - start]

    result = flat.tensor_of(shape, dtype, parts[CODES].label, restore)
    return replace(result, encoding=Encoding(scheme.name, parts))


def codes_and_scales(tensor: Tensor, scheme: Nf4) -> tuple[Array, Array]:
    """An encoded tensor's packed codes, and each block's scale as float32."""
    assert tensor.encoding
    parts = {name: part.numpy().ravel() for name, part in tensor.encoding.parts.items()}
    scales = parts[SCALES]
    if scheme.double:
        nested = parts[NESTED_SCALES].repeat(NESTED_BLOCK)[: scales.size]
        scales = NESTED_LEVELS[scales] * nested + parts[OFFSET]
    return parts[CODES], scales


def _magnitudes(values: Array, length: int) -> Array:
    lowest, highest = runs.extremes(values, length)
    return np.asarray(np.maximum(np.abs(lowest), np.abs(highest)))


def _restore(packed: Array, length: int, scales: Array, levels: Array) -> Array:
    values = np.empty(2 * packed.size, np.float32)
    _decode(packed, length // 2, scales, levels, values)
    return values


@kernel
def _encode(values: Array, length: int, scales: Array, packed: Array) -> None:
    """The first of each two values takes the high half of their byte."""
    codes = np.empty(values.size, np.uint8)
    for index in range(scales.size):
        block, out = values[index * length : (index + 1) * length], codes[index * length :]
        inverse = np.float32(1) / max(scales[index], np.float32(1e-38))
        for i in range(block.size):
            share, code = block[i] * inverse, np.int32(0)
            for bound in range(15):
                code = np.int32(code + (share > _BOUNDS[bound]))
            out[i] = code
    for i in range(packed.size):
        packed[i] = (codes[2 * i] << 4) | codes[2 * i + 1]


@kernel
def _decode(packed: Array, block_bytes: int, scales: Array, levels: Array, values: Array) -> None:
    for index in range(scales.size):
        start, scale = index * block_bytes, scales[index]
        block, out = packed[start : start + block_bytes], values[2 * start :]
        for i in range(block.size):
            out[2 * i], out[2 * i + 1] = (
                scale * levels[block[i] >> 4],
                scale * levels[block[i] & 15],
            )
