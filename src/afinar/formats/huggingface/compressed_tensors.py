"""Weights stored as codes beside a grid of scales: compressed-tensors, and the FP8 formats.

`X.weight` holds int8 or FP8 codes; or `X.weight_packed` holds unsigned codes, each row packed
densely into int32 words. `X.weight_scale` has one scale for each rectangle of the weight.
"""

import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping

import numpy as np

from afinar.checkpoint import Array, DType, Encoding, Json, Tensor
from afinar.checkpoint.dtypes import BFLOAT16, bits_in, is_float, is_minifloat
from afinar.codecs import flat, fp8, integer, packing
from afinar.codecs.fp8 import Fp8
from afinar.codecs.integer_grid import Grid
from afinar.errors import InputError
from afinar.formats.huggingface import vllm
from afinar.formats.huggingface.linear_layers import Layers

_INT8, _INT32 = np.dtype(np.int8), np.dtype(np.int32)
_SCALES = ("weight_scale", "weight_scale_inv", "scale_weight")
"""Whatever the name says, each multiplies the codes."""
_EXPERT = r".*[.]experts[.]\d+[.]"
"""transformers gives all experts the scheme that has such a target, or else the first."""


def split(name: str, tensor: Tensor, encoding: Encoding, grid: Grid) -> dict[str, Tensor]:
    """The tensors that stand for one matrix, whose rows must be a whole number of groups."""
    _check_by_rows(name, encoding)
    height, width = tensor.shape
    codes, scales = encoding.parts[integer.CODES], encoding.parts[integer.SCALES]
    grid_shape = (1,) if grid.granularity == "tensor" else (height, scales.size // height)
    stream, unpacked = flat.elements(codes), integer.unpacked(codes, grid.bits)
    words = _words(width, grid.bits)

    def read(rows: slice) -> Array:
        if width * grid.bits % 32:
            loose = unpacked(rows.start * width, rows.stop * width)
            return _pack_rows(loose.reshape(-1, width), grid.bits)
        dense = stream(4 * words * rows.start, 4 * words * rows.stop)
        return dense.view(np.int32).reshape(-1, words)

    stored = {
        "packed": Tensor((height, words), _INT32, read, tensor.label),
        "scale": flat.reshaped(scales, grid_shape),
        "shape": Tensor.of(np.array(tensor.shape, np.int64), tensor.label),
    }
    if not grid.symmetric:
        zeros = flat.reshaped(encoding.parts[integer.ZEROS], grid_shape)
        stored["zero_point"] = _stored_zeros(zeros, grid)
    return {f"{name}_{suffix}": part for suffix, part in stored.items()}


def split_floats(name: str, encoding: Encoding, scheme: Fp8) -> dict[str, Tensor]:
    _check_by_rows(name, encoding)
    scales = encoding.parts[fp8.SCALES]
    return {
        name: fp8.as_floats(encoding.parts[fp8.CODES]),
        f"{name}_scale": flat.reshaped(scales, (1,)) if scheme.granularity == "tensor" else scales,
    }


def _check_by_rows(name: str, encoding: Encoding) -> None:
    if encoding.transposed:
        raise InputError(
            f"compressed-tensors cannot load Conv1D layers such as {name}. Use nf4 for a folder, "
            "or q8_0 for a .gguf file."
        )


def _stored_zeros(zeros: Tensor, grid: Grid) -> Tensor:
    """A lone zero point is a signed byte. Any others are packed down their columns."""
    if grid.granularity == "tensor":
        middle = np.uint8(grid.middle)
        return Tensor((1,), _INT8, lambda r: (zeros.read(r) - middle).view(np.int8), zeros.label)

    def read(rows: slice) -> Array:
        first = rows.start // grid.bits  # 32 rows fill `bits` words
        sources = slice(32 * first, min(32 * -(-rows.stop // grid.bits), zeros.height))
        packed = _pack_rows(zeros.read(sources).T, grid.bits).T
        return np.ascontiguousarray(packed[rows.start % grid.bits :][: rows.stop - rows.start])

    return Tensor((_words(zeros.height, grid.bits), zeros.width), _INT32, read, zeros.label)


def configuration(grids: Mapping[str, Grid | Fp8], layers: Layers) -> Json:
    """`grids` is by module.

    The target `Linear` holds however a loader renames modules. But vLLM lets it win over the names
    of q, k and v, which it fuses, so where those have a scheme of their own, every layer is named.
    """
    groups, ranked = {}, [grid for grid, _ in Counter(grids.values()).most_common()]
    names_all = any(grid != ranked[0] and vllm.is_fused(m) for m, grid in grids.items())
    layout = "float-quantized" if any(isinstance(g, Fp8) for g in ranked) else "pack-quantized"
    for number, grid in enumerate(ranked):
        named = [module for module in grids if grids[module] == grid]
        targets = ["Linear"]
        if number or names_all:
            others = [module for module in named if not re.match(_EXPERT, module)]
            targets = layers.names(others) + [f"re:{_EXPERT}"] * (others != named)
        groups[f"group_{number}"] = {
            "targets": targets,
            "weights": _arguments(grid),
            "input_activations": None,
            "output_activations": None,
            "format": layout,
        }
    return {
        "quant_method": "compressed-tensors",
        "format": layout,
        "quantization_status": "compressed",
        "config_groups": groups,
        "ignore": [*layers.names(layers.plain), *([f"re:{layers.tied}"] if layers.tied else [])],
    }


def _arguments(scheme: Grid | Fp8) -> Json:
    grid = Grid(8, scheme.granularity) if isinstance(scheme, Fp8) else scheme
    return {
        "type": "int" if grid is scheme else "float",
        "num_bits": grid.bits,
        "strategy": grid.granularity,
        "group_size": grid.group_size,
        "symmetric": grid.symmetric,
        "dynamic": False,
    }


def join(stored: Mapping[str, Tensor], declared: Json, dtype: DType | None) -> dict[str, Tensor]:
    """One tensor in place of each weight's set. `declared` is the config's block, if any."""
    groups = [group.get("weights") or {} for group in declared.get("config_groups", {}).values()]
    widths = {group["num_bits"] for group in groups if "num_bits" in group} or range(1, 9)
    rectangles = [group.get("block_structure") or (1, group.get("group_size")) for group in groups]
    rectangles.append(declared.get("weight_block_size") or (None, None))

    tensors = dict(stored)
    for name in stored:
        module = name[: name.rfind(".") + 1]
        if name.removeprefix(module) in _SCALES and _has_codes(stored, module):
            own = {
                key: tensors.pop(module + key)
                for key in ("weight", "weight_packed", "weight_zero_point", "weight_g_idx")
                if module + key in tensors
            }
            own["scale"] = tensors.pop(name)
            if "weight_packed" in own:
                shape, bits = _packed_shape(own, tensors.pop(f"{module}weight_shape", None), widths)
            else:
                shape, bits = own["weight"].shape, None
            tensors[f"{module}weight"] = _decoded(own, shape, bits, rectangles, dtype)
    return tensors


def _has_codes(stored: Mapping[str, Tensor], module: str) -> bool:
    if packed := stored.get(f"{module}weight_packed"):
        return packed.dtype == _INT32
    codes = stored.get(f"{module}weight")
    return bool(codes and codes.size and (codes.dtype == _INT8 or is_minifloat(codes.dtype)))


def _packed_shape(
    own: Mapping[str, Tensor], recorded: Tensor | None, widths: Collection[int]
) -> tuple[tuple[int, ...], int]:
    packed = own["weight_packed"]
    if recorded and recorded.shape == (2,):
        height, width = map(int, recorded.read(slice(0, 1))[0])
        fitting = [bits for bits in widths if (height, _words(width, bits)) == packed.shape]
        if len(fitting) == 1 and fitting[0] in range(1, 9) and packed.size:
            return (height, width), fitting[0]
    raise InputError(f"{packed.label} does not fit its weight_shape and the config's num_bits.")


def _decoded(
    own: Mapping[str, Tensor],
    shape: tuple[int, ...],
    bits: int | None,
    rectangles: list[tuple[int | None, int | None]],
    dtype: DType | None,
) -> Tensor:
    codes, scales = own.get("weight_packed") or own["weight"], own["scale"]
    misfit = InputError(f"{scales.label} is {list(scales.shape)}: no fit for {list(shape)}.")
    if is_minifloat(scales.dtype):  # such as MX's powers of two
        scales = scales.astype(BFLOAT16)
    if len(shape) != 2 or len(scales.shape) > 2 or not (scales.size and is_float(scales.dtype)):
        raise misfit
    if len(scales.shape) < 2:
        scales = flat.reshaped(scales, (scales.size, 1))
    tall, wide = (
        _extent(shape[axis], scales.shape[axis], [sizes[axis] for sizes in rectangles])
        for axis in (0, 1)
    )
    if not (tall and wide):
        raise misfit
    columns = np.arange(shape[1]) // wide
    if order := own.get("weight_g_idx"):  # GPTQ's groups follow the order of its activations
        found = order.read(slice(0, order.height)).ravel()
        if found.shape != columns.shape or found.dtype.kind != "i" or found.max() >= scales.width:
            raise InputError(f"{order.label} does not give each column a group.")
        columns = found if found.min() >= 0 else columns
    zeros = _zeros(own.get("weight_zero_point"), scales, bits)

    @np.errstate(all="ignore")  # a corrupt scale decodes to NaN or infinity
    def read(rows: slice) -> Array:
        touched = flat.covering(rows.start, rows.stop, tall)
        places = np.arange(rows.start, rows.stop) // tall - touched.start
        values = _signed(codes.read(rows), shape[1], bits)
        if zeros:
            values -= zeros(touched)[places].take(columns, axis=1)
        values *= scales.values(touched)[places].take(columns, axis=1)
        return values

    kind = f"int{bits or 8}" if codes.dtype.kind == "i" else f"fp{bits_in(codes.dtype)}"
    sharing = f"g{wide}" if tall == 1 else f"b{tall}x{wide}"
    if scales.width == 1 and (tall, wide) not in map(tuple, rectangles):
        sharing = "tensor" if scales.size == 1 else "channel"
    encoding = Encoding(f"{kind}-{sharing}{'-asym' if zeros else ''}", own)
    return Tensor(shape, dtype or scales.dtype, read, codes.label, encoding)


def _extent(length: int, count: int, declared: list[int | None]) -> int:
    """How much of an axis each of `count` scales covers; 0 if that cannot be told."""
    sizes = [*filter(None, declared), *([] if length % count else [length // count])]
    return next((size for size in sizes if size > 0 and -(-length // size) == count), 0)


def _zeros(
    stored: Tensor | None, scales: Tensor, bits: int | None
) -> Callable[[slice], Array] | None:
    """Reads the signed zero points for rows of the scales."""
    if stored is None:
        return None
    if (
        bits
        and stored.dtype == _INT32
        and stored.shape == (_words(scales.height, bits), scales.width)
    ):

        def unpack(rows: slice) -> Array:
            spans = flat.covering(rows.start, rows.stop, 32)
            words = stored.read(slice(bits * spans.start, min(bits * spans.stop, stored.height)))
            return _signed(words.T, rows.stop - 32 * spans.start, bits).T[rows.start % 32 :]

        return unpack
    if stored.size != scales.size:
        raise InputError(f"{stored.label} is {list(stored.shape)}, unlike its scales.")
    return flat.reshaped(stored, scales.shape).values


def _words(count: int, bits: int) -> int:
    return -(-count * bits // 32)


def _pack_rows(codes: Array, bits: int) -> Array:
    height, width = codes.shape
    packed = packing.pack(np.pad(codes, ((0, 0), (0, -width % 32))).ravel(), bits)
    return np.ascontiguousarray(packed.view(np.int32).reshape(height, -1)[:, : _words(width, bits)])


def _signed(stored: Array, width: int, bits: int | None) -> Array:
    """Rows of codes as new float32 numbers."""
    if bits is None:  # a table is faster than ml_dtypes' own cast
        table = np.arange(256, dtype=np.uint8).view(stored.dtype).astype(np.float32)
        return np.asarray(table.take(stored.view(np.uint8)))
    words = np.pad(stored, ((0, 0), (0, -stored.shape[1] % bits)))
    codes = packing.unpack(words.ravel().view(np.uint8), bits).reshape(len(stored), -1)
    return np.subtract(codes[:, :width], 1 << (bits - 1), dtype=np.float32)
