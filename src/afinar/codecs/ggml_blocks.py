"""Values to the blocks of a ggml layout, and back.

With no importance, a plain type gets the same bytes as from ggml's reference code. Otherwise the
scales come from a search of our own.
"""

import functools

import numpy as np

from afinar.checkpoint import Array
from afinar.checkpoint.jit import kernel
from afinar.codecs import ggml_search, runs
from afinar.codecs.ggml_layouts import Layout, Multipliers, pack_plane, unpack_plane

_CHUNK = 16  # the shortest run: a loop of fixed length vectorises without a remainder


def encode(layout: Layout, values: Array, importance: Array | None) -> Array:
    """The blocks of a float32 matrix. Raises OverflowError if a scale exceeds float16."""
    blocks = np.empty(values.size // layout.length, layout.record)
    with np.errstate(all="ignore"):
        if layout.multipliers:
            scales, offsets = _search_nested(layout, layout.multipliers, values, importance, blocks)
        elif importance is None:
            scales, offsets = _span_extremes(layout, values.ravel(), blocks)
        else:
            scales, offsets = _search_plain(layout, values, importance, blocks)
    if not all(np.isfinite(blocks[name]).all() for name in "dm"[: 1 + layout.has_offset]):
        raise OverflowError
    codes = np.empty(values.size, np.uint8)
    _round(values.ravel(), scales, offsets, layout.zero, layout.levels - 1, codes)
    for plane in layout.planes:
        blocks[plane.field] = pack_plane(codes, plane).reshape(len(blocks), -1)
    return blocks.view(np.uint8)


def decode(layout: Layout, packed: Array) -> Array:
    blocks = packed.view(layout.record)
    codes = np.zeros(len(blocks) * layout.length, np.uint8)
    for plane in layout.planes:
        unpack_plane(blocks[plane.field], plane, codes)
    scales = blocks["d"].astype(np.float32)
    offsets = blocks["m"].astype(np.float32) if layout.has_offset else np.zeros(1, np.float32)
    if layout.multipliers:
        of_scale, of_offset = layout.multipliers.unpack(blocks["runs"])
        with np.errstate(invalid="ignore"):  # a corrupt block's NaNs are reported by its reader
            scales, offsets = scales[:, None] * of_scale, -offsets[:, None] * of_offset
    return runs.expand(codes, layout.run, scales.ravel(), layout.zero, offsets.ravel())


def _span_extremes(layout: Layout, values: Array, blocks: Array) -> tuple[Array, Array]:
    lowest, highest = runs.extremes(values, layout.run)
    if layout.has_offset:
        scales = (highest - lowest) / np.float32(layout.levels - 1)
        blocks["d"], blocks["m"] = scales, lowest
        return scales, lowest
    extreme = np.where(highest > -lowest, highest, lowest)
    undecided = np.flatnonzero(highest == -lowest)  # the reference takes whichever comes first
    tied = values.reshape(-1, layout.run)[undecided]
    extreme[undecided] = tied[np.arange(len(tied)), np.abs(tied).argmax(axis=1)]
    blocks["d"] = scales = extreme / np.float32(-layout.zero)  # the code with no mirror image
    return scales, np.zeros_like(scales)


def _search_plain(
    layout: Layout, values: Array, importance: Array, blocks: Array
) -> tuple[Array, Array]:
    lanes = ggml_search.lay_out(values, layout.run, importance)
    found = ggml_search.fit(lanes, _codes(layout), _trials(layout))
    scales, offsets = (part.astype(np.float16).astype(np.float32) for part in found)
    blocks["d"] = scales
    if layout.has_offset:
        blocks["m"] = offsets
    return scales, offsets


def _search_nested(
    layout: Layout, multipliers: Multipliers, values: Array, importance: Array | None, blocks: Array
) -> tuple[Array, Array]:
    """Fit each run freely, then round its multipliers in whichever directions hurt least."""
    lanes, codes = ggml_search.lay_out(values, layout.run, importance), _codes(layout)
    scales, offsets = ggml_search.fit(lanes, codes, _trials(layout))
    per_block = layout.length // layout.run
    stakes = None
    if importance is not None:
        stakes = importance.reshape(-1, per_block, layout.run).mean(axis=2) + np.float32(1e-30)
        stakes = np.tile(stakes / stakes.max(axis=1, keepdims=True), (len(values), 1))
    blocks["d"], of_scale, scales = _neighbours(scales.reshape(-1, per_block), multipliers, stakes)
    if layout.has_offset:
        depths = -offsets.reshape(-1, per_block)
        blocks["m"], of_offset, depths = _neighbours(depths, multipliers, stakes)
        of_scale, scales = of_scale[[0, 0, 1, 1]], scales[[0, 0, 1, 1]]
        of_offset, offsets = of_offset[[0, 1, 0, 1]], -depths[[0, 1, 0, 1]]
    else:
        of_offset, offsets = of_scale, np.zeros_like(scales)
    best = ggml_search.choose(lanes, codes, scales, offsets) * lanes.runs + np.arange(lanes.runs)
    blocks["runs"] = multipliers.pack(
        of_scale.take(best).reshape(-1, per_block), of_offset.take(best).reshape(-1, per_block)
    )
    return scales.take(best), offsets.take(best)


def _neighbours(
    wanted: Array, multipliers: Multipliers, stakes: Array | None
) -> tuple[Array, Array, Array]:
    """Each block's float16 unit; and [2, run], the multipliers around `wanted` and their values.

    `wanted` is [block, run], as is `stakes`, which draws the unit to fit the runs that matter.
    """
    lowest, highest = runs.extremes(wanted.ravel(), wanted.shape[1])
    if multipliers.least:
        unit = np.where(highest > -lowest, highest, lowest) / np.float32(multipliers.least)
    else:
        unit = highest / np.float32(multipliers.greatest)

    def bounded(counts: Array) -> Array:  # fmax also turns the NaN of 0 / 0 into a number
        return np.asarray(np.fmin(np.fmax(counts, multipliers.least), multipliers.greatest))

    if stakes is not None:
        counts = bounded(np.rint(wanted / unit[:, None]))
        norm = np.vecdot(stakes * counts, counts)
        unit = np.where(norm > 0, np.vecdot(stakes * counts, wanted) / norm, unit)
    unit = unit.astype(np.float16)
    units = np.repeat(unit.astype(np.float32), wanted.shape[1])
    below = np.floor(wanted.ravel() / units)
    around = bounded(np.stack([below, below + 1]))
    return unit, around.astype(np.int8).view(np.uint8), around * units


def _codes(layout: Layout) -> ggml_search.Codes:
    least, greatest = np.float32(-layout.zero), np.float32(layout.levels - 1 - layout.zero)
    greatest_offset = np.float32(0 if layout.multipliers else np.inf)
    return ggml_search.Codes(least, greatest, layout.has_offset, greatest_offset)


@functools.cache
def _trials(layout: Layout) -> Array:
    """Where to put a run's extremes: a little inside the outermost codes, or a little beyond."""
    if layout.has_offset:
        top = layout.levels - 1
        ends = [(low, top + high) for low in (-0.4, 0, 0.4) for high in (-0.4, 0, 0.4)]
    else:
        ends = [(shift - layout.zero, 0) for shift in np.linspace(-0.9, 0.9, 9)]
    return np.array(ends, np.float32)


@kernel
def _round(values: Array, scales: Array, offsets: Array, zero: int, top: int, codes: Array) -> None:
    length, bias = values.size // scales.size, np.float32(zero + 0.5)
    for index in range(scales.size):
        scale, offset = scales[index], offsets[index]
        inverse = np.float32(1) / scale if abs(scale) > np.float32(1e-38) else np.float32(0)
        for start in range(index * length, (index + 1) * length, _CHUNK):
            x, out = values[start:], codes[start:]
            for i in range(_CHUNK):
                position = (x[i] - offset) * inverse + bias
                position = position if position > np.float32(0) else np.float32(0)
                out[i] = np.int32(position if position < np.float32(top) else np.float32(top))
