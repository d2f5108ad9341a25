"""Quantizing single arrays, in memory. Files are written by the same codecs."""

import math
import numbers
import typing
from dataclasses import dataclass, field

import numpy as np
import numpy.typing as npt

from afinar.checkpoint import Array, Tensor
from afinar.checkpoint.dtypes import BFLOAT16, FLOAT32, is_float, narrow, widen
from afinar.codecs import integer_grid, nf4, packing, runs
from afinar.codecs.integer_grid import DEFAULT_GROUP_SIZE, Granularity, Grid, RangeMethod
from afinar.errors import InputError, choose
from afinar.wording import counted

Mode = typing.Literal["symmetric", "asymmetric"]


@dataclass(frozen=True, eq=False)
class QuantParams:
    """Enough to quantize and to decode: value = scale * (code - zero point)."""

    scales: Array
    """One for the tensor, for each index of its first axis, or for each group."""
    zero_points: Array
    """As many as the scales. A symmetric scheme's are all zero, and are not stored."""
    granularity: Granularity
    mode: Mode
    bits: int
    group_size: int | None = None

    def __post_init__(self) -> None:
        choose(dict.fromkeys(typing.get_args(Mode)), self.mode, "mode")
        grid = _grid_of(self)
        scales, zeros = _finite(self.scales, "scales").ravel(), np.ravel(self.zero_points)
        greatest = 0 if grid.symmetric else 2 * grid.middle - 1
        if (scales <= 0).any():
            raise InputError("Every scale should be above zero.")
        if zeros.size != scales.size or not np.isin(zeros, range(greatest + 1)).all():
            raise InputError(f"Each scale needs a whole zero point from 0 to {greatest}.")
        object.__setattr__(self, "scales", scales)
        object.__setattr__(self, "zero_points", zeros.astype(np.int32))
        object.__setattr__(self, "group_size", grid.group_size)

    @property
    def nbytes(self) -> int:
        """Four bytes for each scale, and one for each zero point that is stored."""
        return self.scales.size * (4 if self.mode == "symmetric" else 5)


@dataclass(frozen=True, eq=False)
class QuantizedTensor:
    """What `quantize_tensor` gives. Its `nbytes` counts the packed codes and the parameters."""

    packed: Array = field(repr=False)
    """The codes as a dense stream of bits, lowest first. Signed ones have 2^(bits-1) added."""
    params: QuantParams
    shape: tuple[int, ...]

    @property
    def codes(self) -> Array:
        """The unpacked codes in the tensor's shape: int8 if symmetric, and otherwise uint8."""
        stored = packing.unpack(self.packed, self.params.bits)[: math.prod(self.shape)]
        return _signed(stored, _grid_of(self.params)).reshape(self.shape)

    @property
    def nbytes(self) -> int:
        return self.packed.nbytes + self.params.nbytes

    def dequantize(self) -> Array:
        return dequantize_with_params(self.codes, self.params)


@dataclass(frozen=True, eq=False)
class NF4Tensor:
    """What `quantize_nf4` gives."""

    shape: tuple[int, ...]
    block_size: int
    double_quantization: bool
    _parts: dict[str, Array] = field(repr=False)

    @property
    def codes(self) -> Array:
        """Each value's place among the 16 levels, in the tensor's shape."""
        pairs = self._parts[nf4.CODES]
        return (
            np.hstack([pairs >> 4, pairs & 15]).ravel()[: math.prod(self.shape)].reshape(self.shape)
        )

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self._parts.values())

    def dequantize(self) -> Array:
        size, scheme = math.prod(self.shape), nf4.Nf4(self.block_size, self.double_quantization)
        parts = {name: Tensor.of(part, name) for name, part in self._parts.items()}
        return nf4.decode(parts, (size, 1), FLOAT32, scheme).numpy().reshape(self.shape)


def calibrate(
    values: npt.ArrayLike,
    bits: int = 8,
    *,
    granularity: Granularity = "tensor",
    group_size: int | None = None,
    symmetric: bool = True,
    range_method: RangeMethod = "minmax",
    percentile: float | None = None,
) -> QuantParams:
    """The parameters that fit `values` into 2 to 8 `bits`.

    A scale serves the whole `tensor`, a `channel` (an index of the first axis), or a `group` of
    `group_size` flattened values (64 by default). Its range comes from the extremes (`minmax`), a
    `percentile` (99.9 by default), or a search for the least squared error (`mse`).

    >>> calibrate([-1.0, 0.5, 2.0], bits=2, symmetric=False).zero_points
    array([1], dtype=int32)
    """
    choose(dict.fromkeys(typing.get_args(RangeMethod)), range_method, "range method")
    if percentile is not None and (range_method != "percentile" or not 50 < percentile <= 100):
        raise InputError('percentile needs range_method="percentile", and 50 < percentile <= 100.')
    size = _checked_group_size(bits, granularity, group_size)
    percentile = percentile or integer_grid.DEFAULT_PERCENTILE
    grid = Grid(int(bits), granularity, size, symmetric, range_method, percentile)
    array = as_float32(values)
    scales, zeros = integer_grid.calibrate(array.ravel(), grid.run_length(array.shape), grid)
    mode: Mode = "symmetric" if symmetric else "asymmetric"
    return QuantParams(scales, _signed(zeros, grid), granularity, mode, grid.bits, size)


def quantize_with_params(values: npt.ArrayLike, params: QuantParams) -> Array:
    """The codes of `values`, in their shape. Halves round away from zero, and the rest clamp."""
    array = as_float32(values)
    return _signed(_stored_codes(array, params), _grid_of(params)).reshape(array.shape)


def dequantize_with_params(codes: npt.ArrayLike, params: QuantParams) -> Array:
    """The float32 values of `codes`, in their shape."""
    array, grid = np.asarray(codes), _grid_of(params)
    length, least = _run_length(array.shape, params), -grid.middle if grid.symmetric else 0
    greatest = least + 2 * grid.middle - 1
    if array.dtype.kind not in "iu" or array.min() < least or array.max() > greatest:
        raise InputError(f"The codes should be integers from {least} to {greatest}.")
    stored = array.ravel().astype(np.uint8) + np.uint8(-least)
    zeros = params.zero_points - least
    return runs.expand(stored, length, params.scales, zeros).reshape(array.shape)


def quantize_tensor(
    values: npt.ArrayLike,
    bits: int = 8,
    *,
    granularity: Granularity = "tensor",
    group_size: int | None = None,
    symmetric: bool = True,
    range_method: RangeMethod = "minmax",
    percentile: float | None = None,
) -> QuantizedTensor:
    """`calibrate`, then quantize with those parameters and pack the codes."""
    array = as_float32(values)
    params = calibrate(
        array,
        bits,
        granularity=granularity,
        group_size=group_size,
        symmetric=symmetric,
        range_method=range_method,
        percentile=percentile,
    )
    packed = packing.pack(_stored_codes(array, params), params.bits)
    return QuantizedTensor(packed, params, array.shape)


def quantize_nf4(
    values: npt.ArrayLike, *, block_size: int = 64, double_quantization: bool = True
) -> NF4Tensor:
    """`values` as 4-bit NormalFloats, with a scale for each block of the flattened values."""
    if block_size not in nf4.BLOCK_SIZES:
        raise InputError(f"block_size should be a power of two from 32 to 4096, not {block_size}.")
    array, scheme = as_float32(values), nf4.Nf4(int(block_size), double_quantization)
    encoding = nf4.encode(Tensor.of(array.reshape(-1, 1), "The tensor"), scheme).encoding
    assert encoding
    parts = {name: part.numpy() for name, part in encoding.parts.items()}
    return NF4Tensor(array.shape, scheme.block_size, scheme.double, parts)


def as_array(values: npt.ArrayLike) -> Array:
    """An array, a list, a checkpoint's tensor or a torch tensor, in a float dtype."""
    source: typing.Any = values
    if isinstance(source, Tensor):
        source = source.numpy()
    elif hasattr(source, "detach"):  # a torch tensor, recognised without importing torch
        source = source.detach().cpu()
        if str(source.dtype) == "torch.bfloat16":  # which NumPy cannot take directly
            return narrow(source.float().numpy(), BFLOAT16)[0]
    try:
        array = np.asarray(source)
    except ValueError:
        raise InputError("The values do not form a rectangular array.") from None
    if not (array.dtype.kind in "iuf" or is_float(array.dtype)):
        raise InputError(f"The values should be real numbers, and are {array.dtype}.")
    is_as_stored = is_float(array.dtype) and not isinstance(source, list | tuple)
    with np.errstate(over="ignore"):
        return array if is_as_stored else array.astype(np.float32)


def as_float32(values: npt.ArrayLike) -> Array:
    return _finite(values, "values")


def _finite(values: npt.ArrayLike, noun: str) -> Array:
    array = as_array(values)
    if not array.size:
        raise InputError(f"There are no {noun}.")
    with np.errstate(over="ignore"):
        array = np.asarray(array, FLOAT32 if array.itemsize > 4 else None, order="C")
    widened, not_finite = widen(array.ravel())
    if not_finite:
        verb = "is" if not_finite == 1 else "are"
        raise InputError(f"{not_finite} of the {noun} {verb} NaN, infinite or beyond float32.")
    return widened.reshape(array.shape)


def _checked_group_size(bits: int, granularity: Granularity, group_size: int | None) -> int | None:
    choose(dict.fromkeys(typing.get_args(Granularity)), granularity, "granularity")
    if not (isinstance(bits, numbers.Integral) and 2 <= bits <= 8):
        raise InputError(f"bits should be a whole number from 2 to 8, not {bits!r}.")
    if group_size is None:
        return DEFAULT_GROUP_SIZE if granularity == "group" else None
    if granularity != "group":
        raise InputError(f'group_size needs granularity="group", not "{granularity}".')
    if not (isinstance(group_size, numbers.Integral) and group_size > 0):
        raise InputError(f"group_size should be a whole number above zero, not {group_size!r}.")
    return int(group_size)


def _grid_of(params: QuantParams) -> Grid:
    size = _checked_group_size(params.bits, params.granularity, params.group_size)
    return Grid(int(params.bits), params.granularity, size, params.mode == "symmetric")


def _run_length(shape: tuple[int, ...], params: QuantParams) -> int:
    length = _grid_of(params).run_length(shape)
    if (needed := -(-math.prod(shape) // length)) != params.scales.size:
        raise InputError(
            f"The parameters have {counted(params.scales.size, 'scale')}, and a tensor of "
            f"shape {list(shape)} needs {needed} at {params.granularity} granularity."
        )
    return length


def _stored_codes(array: Array, params: QuantParams) -> Array:
    grid, length = _grid_of(params), _run_length(array.shape, params)
    zeros = (params.zero_points + grid.middle * grid.symmetric).astype(np.uint8)
    return integer_grid.quantize(array.ravel(), length, params.scales, zeros, grid)


def _signed(stored: Array, grid: Grid) -> Array:
    return (stored - np.uint8(grid.middle)).view(np.int8) if grid.symmetric else stored.copy()
