"""Values to the blocks of a ggml layout, and back.

With no importance, a plain type gets the same bytes as from ggml's reference code. Otherwise the
scales come from a search of our own.
"""

import functools

import numpy as np

from afinar.checkpoint import Array
from afinar.checkpoint.dtypes import FLOAT16, narrow, widen
from afinar.checkpoint.jit import kernel
from afinar.codecs import ggml_search, runs
from afinar.codecs.ggml_layouts import Layout, Multipliers, get_bytes, pack_plane, put_bytes, unpack_plane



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
    codes = np.empty(values.size, np.uint8)
    _round(values.ravel(), scales, offsets, layout.zero, layout.levels - 1, codes)
    for plane in layout.planes:
        put_bytes(blocks, plane.field, pack_plane(codes, plane))
    return blocks.view(np.uint8)


def decode(layout: Layout, packed: Array) -> Array:
    blocks = packed.view(layout.record)
    codes = np.zeros(len(blocks) * layout.length, np.uint8)
    for plane in layout.planes:
        unpack_plane(get_bytes(blocks, plane.field), plane, codes)
    scales = _fetch(blocks, "d")
    offsets = _fetch(blocks, "m") if layout.has_offset else np.zeros(1, np.float32)
    if layout.multipliers:
        of_scale, of_offset = layout.multipliers.unpack(get_bytes(blocks, "runs"))
        with np.errstate(invalid="ignore"):  # a corrupt block's NaNs are reported by its reader
            scales, offsets = scales[:, None] * of_scale, -offsets[:, None] * of_offset
    return runs.expand(codes, layout.run, scales.ravel(), layout.zero, offsets.ravel())


def _span_extremes(layout: Layout, values: Array, blocks: Array) -> tuple[Array, Array]:
    lowest, highest = runs.extremes(values, layout.run)
    if layout.has_offset:
        scales = (highest - lowest) / np.float32(layout.levels - 1)
        _store(blocks, "d", scales)
        _store(blocks, "m", lowest)
        return scales, lowest
    extreme = np.where(highest > -lowest, highest, lowest)
    undecided = np.flatnonzero(highest == -lowest)  # the reference takes whichever comes first
    tied = values.reshape(-1, layout.run)[undecided]
    extreme[undecided] = tied[np.arange(len(tied)), np.abs(tied).argmax(axis=1)]
    scales = extreme / np.float32(-layout.zero)  # the extreme takes the code with no mirror image
    _store(blocks, "d", scales)
    return scales, np.zeros_like(scales)


def _search_plain(
    layout: Layout, values: Array, importance: Array, blocks: Array
) -> tuple[Array, Array]:
    lanes = ggml_search.lay_out(values, layout.run, importance)
    scales, offsets = ggml_search.fit(lanes, _codes(layout), _trials(layout, thorough=True))
    return _store(blocks, "d", scales), _store(blocks, "m", offsets) if layout.has_offset else offsets


def _search_nested(
    layout: Layout, multipliers: Multipliers, values: Array, importance: Array | None, blocks: Array
) -> tuple[Array, Array]:
    """Fit each run freely, choose each block's units, and round the fits to counts of them."""
    lanes, codes = ggml_search.lay_out(values, layout.run, importance), _codes(layout)
    wanted = np.stack(ggml_search.fit(lanes, codes, _trials(layout, thorough=importance is not None)))
    per_block = layout.length // layout.run
    stakes = None
    if importance is not None:
        stakes = importance.reshape(-1, per_block, layout.run).mean(axis=2) + np.float32(1e-30)
        stakes = np.tile(stakes / stakes.max(axis=1, keepdims=True), (len(values), 1))
    units = np.zeros((2, len(blocks)), np.float32)
    units[0] = _store(blocks, "d", _unit(wanted[0].reshape(-1, per_block), multipliers, stakes))
    if layout.has_offset:
        depths = -wanted[1].reshape(-1, per_block)
        units[1] = -_store(blocks, "m", _unit(depths, multipliers, stakes))
    run_units = np.repeat(units, per_block, axis=1)
    counts = ggml_search.round_multipliers(lanes, codes, wanted, run_units, multipliers.counts)
    as_bytes = counts.astype(np.int8).view(np.uint8).reshape(2, -1, per_block)
    put_bytes(blocks, "runs", multipliers.pack(*as_bytes))
    scales, offsets = counts * run_units
    return scales, offsets


def _unit(wanted: Array, multipliers: Multipliers, stakes: Array | None) -> Array:
    """Each block's unit for `wanted` [block, run]. `stakes` draw it to fit the runs that matter."""
    least, greatest = multipliers.counts[0], multipliers.counts[-1]
    lowest, highest = runs.extremes(wanted.ravel(), wanted.shape[1])
    unit = np.where(highest > -lowest, highest, lowest) / least if least else highest / greatest
    if stakes is None:
        return unit
    counts = np.rint(wanted / unit[:, None]).clip(least, greatest)
    norm = (stakes * counts * counts).sum(axis=1)
    return np.where(norm > 0, (stakes * counts * wanted).sum(axis=1) / norm, unit)


def _store(blocks: Array, field: str, numbers: Array) -> Array:
    """Store a float16 in each block, and return what it now is."""
    halves = narrow(numbers, FLOAT16)[0]
    rounded, not_finite = widen(halves)
    if not_finite:
        raise OverflowError
    blocks[field] = halves
    return rounded


def _fetch(blocks: Array, field: str) -> Array:
    return widen(np.ascontiguousarray(blocks[field]))[0]


def _codes(layout: Layout) -> ggml_search.Codes:
    least, greatest = np.float32(-layout.zero), np.float32(layout.levels - 1 - layout.zero)
    greatest_offset = np.float32(0 if layout.multipliers else np.inf)
    return ggml_search.Codes(least, greatest, layout.has_offset, greatest_offset)


@functools.cache
def _trials(layout: Layout, thorough: bool) -> Array:
    """Where to put a run's extremes: a little beyond the outermost codes, or some way inside.

    The more levels there are, the less it costs to leave some unused for a luckier rounding.
    Uneven importance makes luck count for more, and so is worth a thorough search.
    """
    if layout.has_offset:
        beyond, count = (0.6, 6) if thorough else (0.3, 3)
        insets = np.linspace(-beyond, max(0.4, layout.levels / 22), count)
        ends = [(low, layout.levels - 1 - high) for low in insets for high in insets]
    else:
        beyond, count = (1.0, 24) if thorough else (0.4, 8)
        insets = np.linspace(-beyond, max(0.9, layout.levels / 14), count)
        ends = [(inset - layout.zero, 0) for inset in insets]
    return np.array(ends, np.float32)


@kernel
def _round(values: Array, scales: Array, offsets: Array, zero: int, top: int, codes: Array) -> None:
    length, bias = values.size // scales.size, np.float32(zero + 0.5)
    for index in range(scales.size):
        scale, offset = scales[index], offsets[index]
        inverse = np.float32(1) / scale if abs(scale) > np.float32(1e-38) else np.float32(0)
        run, out = values[index * length : (index + 1) * length], codes[index * length :]
        for i in range(run.size):
            position = (run[i] - offset) * inverse + bias
            out[i] = np.int32(runs.clamped(position, np.float32(0), np.float32(top)))
