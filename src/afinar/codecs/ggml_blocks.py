"""Values to the blocks of a ggml layout, and back.

A plain type gets the same bytes as from ggml's reference code. The scales come from a search of our
own for a K type, with an importance, for a pruned row that has offsets, or on request.
"""

import functools

import numpy as np

from afinar.checkpoint import Array
from afinar.checkpoint.dtypes import FLOAT16, narrow, widen
from afinar.checkpoint.jit import kernel
from afinar.codecs import ggml_search, runs
from afinar.codecs.ggml_layouts import (
    Layout,
    Multipliers,
    get_bytes,
    pack_plane,
    put_bytes,
    unpack_plane,
)
from afinar.codecs.ggml_search import Codes
from afinar.codecs.ggml_tables import nearest_codes, rounded_to_half

PRUNED_SHARE = 0.25
"""A row with this share of zeros keeps them exactly. Ordinary rows do better with free offsets."""

_UNUSED_COUNTS = (0, 0.5, 1, 1.5, 2, 3)
"""How far short of the largest multiplier to stop, for a unit that float16 may hold better."""

_TABLE_REACHES = (0.92, 1.0, 1.08)
"""Where to put a run's extreme value, as a share of a table's outermost level."""


def encode(layout: Layout, search: bool, values: Array, importance: Array | None) -> Array:
    """The blocks of a float32 matrix. Raises OverflowError if a scale exceeds float16."""
    if layout.has_offset and (pruned := _is_pruned(values)).any():
        blocks = np.empty((len(values), values.shape[1] // layout.length), layout.record)
        for rows, pinned in ((pruned, True), (~pruned, False)):
            if rows.any():
                found = _encode(layout, search or pinned, pinned, values[rows], importance)
                blocks[rows] = found.reshape(-1, blocks.shape[1])
        return blocks.view(np.uint8)
    return _encode(layout, search, False, values, importance).view(np.uint8)


def _is_pruned(values: Array) -> Array:
    zeros = np.empty(len(values), np.int64)
    _count_zeros(values, zeros)
    return np.asarray((zeros >= PRUNED_SHARE * values.shape[1]) & (zeros < values.shape[1]))


def _encode(
    layout: Layout, search: bool, pinned: bool, values: Array, importance: Array | None
) -> Array:
    """`pinned` ties each offset to its scale, so that the middle code is exactly zero."""
    blocks = np.empty(values.size // layout.length, layout.record)
    with np.errstate(all="ignore"):
        if search or layout.multipliers or importance is not None:
            scales, offsets = _search(layout, pinned, values, importance, blocks)
        else:
            scales, offsets = _span_extremes(layout, values.ravel(), blocks)
    if layout.table:
        codes = nearest_codes(values.reshape(-1, layout.run), scales, layout.table()).ravel()
    else:
        codes = np.empty(values.size, np.uint8)
        _round(values.ravel(), scales, offsets, layout.zero, layout.levels - 1, codes)
    put_codes(layout, blocks, codes)
    return blocks


def put_codes(layout: Layout, packed: Array, codes: Array) -> None:
    for plane in layout.planes:
        put_bytes(packed.view(layout.record), plane.field, pack_plane(codes, plane))


def decode(layout: Layout, packed: Array) -> Array:
    blocks = packed.view(layout.record)
    scales, offsets = _stored_terms(layout, blocks)
    return runs.expand(_stored_codes(layout, blocks), layout.run, scales, layout.zero, offsets)


def unpack(layout: Layout, packed: Array) -> tuple[Array, Array]:
    """The codes and scales of a layout that has a table."""
    blocks = packed.ravel().view(layout.record)
    return _stored_codes(layout, blocks), _stored_terms(layout, blocks)[0]


def terms(layout: Layout, packed: Array) -> tuple[Array, Array]:
    scales, offsets = _stored_terms(layout, packed.view(layout.record))
    return scales, offsets if layout.has_offset else -layout.zero * scales


def _stored_codes(layout: Layout, blocks: Array) -> Array:
    codes = np.zeros(len(blocks) * layout.length, np.uint8)
    for plane in layout.planes:
        unpack_plane(get_bytes(blocks, plane.field), plane, codes)
    return codes


def _stored_terms(layout: Layout, blocks: Array) -> tuple[Array, Array]:
    scales = _fetch(blocks, "d")
    offsets = _fetch(blocks, "m") if layout.has_offset else np.zeros(1, np.float32)
    if layout.multipliers:
        of_scale, of_offset = layout.multipliers.unpack(get_bytes(blocks, "runs"))
        with np.errstate(invalid="ignore"):  # a corrupt block's NaNs are reported by its reader
            scales, offsets = scales[:, None] * of_scale, -offsets[:, None] * of_offset
    return scales.ravel(), offsets.ravel()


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


def _search(
    layout: Layout, pinned: bool, values: Array, importance: Array | None, blocks: Array
) -> tuple[Array, Array]:
    """Fit each run freely. A K type then rounds the fits to counts of each block's units."""
    codes = _codes(layout, pinned)
    lanes = ggml_search.lay_out(values, layout.run, importance, codes.has_offset)
    wanted = np.stack(
        ggml_search.fit(lanes, codes, _trials(layout, pinned, importance is not None))
    )
    if pinned:
        wanted[0] = np.abs(wanted[0])
    middle = np.float32(layout.levels // 2)
    if not (multipliers := layout.multipliers):
        scales = _store(blocks, "d", wanted[0])
        offsets = -middle * scales if pinned else wanted[1]
        return scales, _store(blocks, "m", offsets) if layout.has_offset else offsets

    by_block = wanted.reshape(2, len(blocks), -1)
    stakes = None if importance is None else _stakes(importance, layout, len(values))
    units = np.zeros((2, len(blocks)), np.float32)
    units[0] = _store(blocks, "d", _unit(by_block[0], multipliers, stakes))
    if layout.has_offset:
        depth = middle * units[0] if pinned else _unit(-by_block[1], multipliers, stakes)
        units[1] = -_store(blocks, "m", depth)
    run_units = np.repeat(units, by_block.shape[2], axis=1)
    counts = ggml_search.round_multipliers(lanes, codes, wanted, run_units, multipliers.counts)
    if pinned:
        counts[1] = counts[0]
    as_bytes = counts.astype(np.int8).view(np.uint8).reshape(by_block.shape)
    put_bytes(blocks, "runs", multipliers.pack(*as_bytes))
    scales, offsets = counts * run_units
    return scales, offsets


def _stakes(importance: Array, layout: Layout, height: int) -> Array:
    """[block, run]: each run's importance, as a share of the greatest in its block."""
    by_run = importance.reshape(-1, layout.length // layout.run, layout.run).mean(axis=2) + 1e-30
    return np.tile(by_run / by_run.max(axis=1, keepdims=True), (height, 1))


def _unit(wanted: Array, multipliers: Multipliers, stakes: Array | None) -> Array:
    """Each block's unit for `wanted` [block, run]: the finest, or what fits `stakes` best."""
    least, greatest = multipliers.counts[0], multipliers.counts[-1]
    lowest, highest = runs.extremes(wanted.ravel(), wanted.shape[1])
    finest = np.where(highest > -lowest, highest, lowest) / least if least else highest / greatest
    if stakes is None:
        return finest
    best, least_loss, reach = finest.copy(), np.full(finest.size, np.inf), -least or greatest
    for unused in _UNUSED_COUNTS:
        counts = np.rint(wanted / finest[:, None] * (1 - unused / reach)).clip(least, greatest)
        weighted = stakes * counts
        fitted = np.einsum("br,br->b", weighted, wanted) / np.einsum("br,br->b", weighted, counts)
        unit = widen(narrow(fitted, FLOAT16)[0])[0]
        loss = np.einsum("br,br->b", stakes, (wanted - counts * unit[:, None]) ** 2)
        better = loss < least_loss
        best[better], least_loss[better] = unit[better], loss[better]
    return best


def _store(blocks: Array, field: str, numbers: Array) -> Array:
    """Store a float16 in each block, and return what it now is."""
    blocks[field] = halves = rounded_to_half(numbers)
    return widen(halves)[0]


def _fetch(blocks: Array, field: str) -> Array:
    return widen(np.ascontiguousarray(blocks[field]))[0]


def _codes(layout: Layout, pinned: bool) -> Codes:
    if layout.table:
        levels = layout.table()
        with_thresholds = np.stack([levels, (np.roll(levels, 1) + levels) / 2])
        return Codes(levels[0], levels[-1], False, np.float32(0), with_thresholds)
    if pinned:  # a K type's scales have no sign, so the code with no mirror image is left out
        reach = np.float32(layout.levels // 2 - 1)
        return Codes(-reach, reach, False, np.float32(0))
    least, greatest = np.float32(-layout.zero), np.float32(layout.levels - 1 - layout.zero)
    greatest_offset = np.float32(0 if layout.multipliers else np.inf)
    return Codes(least, greatest, layout.has_offset, greatest_offset)


@functools.cache
def _trials(layout: Layout, pinned: bool, thorough: bool) -> Array:
    """Where to put a run's extremes: a little beyond the outermost codes, or some way inside.

    The more levels there are, the less it costs to leave some unused for a luckier rounding.
    Uneven importance makes luck count for more, and so is worth a thorough search.
    """
    codes = _codes(layout, pinned)
    least, greatest = float(codes.least), float(codes.greatest)
    levels = greatest - least + 1
    if layout.table:  # they are not symmetric, so the extreme value is tried at either end
        ends: list[tuple[float, float]] = [
            (end * share, 0) for end in (least, greatest) for share in _TABLE_REACHES
        ]
    elif codes.has_offset:
        beyond, count = (0.6, 6) if thorough else (0.3, 3)
        insets = np.linspace(-beyond, max(0.4, levels / 22), count)
        ends = [(least + low, greatest - high) for low in insets for high in insets]
    else:
        beyond, count = (1.0, 24) if thorough else (0.4, 8)
        ends = [(least + inset, 0) for inset in np.linspace(-beyond, max(0.9, levels / 14), count)]
    return np.array(ends, np.float32)


@kernel
def _count_zeros(values: Array, zeros: Array) -> None:
    for index in range(len(values)):
        row, count = values[index], np.int32(0)
        for i in range(row.size):
            count = np.int32(count + (row[i] == 0))
        zeros[index] = count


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
