"""NumPy's .npz: a zip archive of .npy files."""

import io
import math
import warnings
from pathlib import Path
from typing import Literal

import numpy as np

from afinar import limits
from afinar.checkpoint import Checkpoint, DType, Tensor
from afinar.checkpoint.dtypes import UINT8
from afinar.checkpoint.views import whole
from afinar.errors import InputError
from afinar.formats import archive, provenance
from afinar.formats.archive import Archive
from afinar.storage.disk import FilePlan, check_storable

MEMBER = r".*\.npy"

_DTYPES = {np.dtype(code) for code in "?bBhHiIlLqQefdFD"}
_LONGEST_HEADER = 10_012  # NumPy's own limit, with the bytes that come before it


def read(path: Path) -> Checkpoint:
    source = Archive(path)
    arrays = {entry: _array(source, entry) for entry in source.entries if entry.endswith(".npy")}
    skipped = [entry for entry in source.entries if arrays.get(entry) is None]
    return Checkpoint(
        {entry.removesuffix(".npy"): tensor for entry, tensor in arrays.items() if tensor},
        provenance=provenance.recalled(source.comment),
        sources=frozenset({path}),
        warnings=(f"{path}: skipped what is not numbers: {', '.join(skipped)}",) if skipped else (),
        left_out=tuple(skipped),
    )


def _array(source: Archive, entry: str) -> Tensor | None:
    """None for an array of text, dates or pickled objects."""
    name = entry.removesuffix(".npy")
    label = f"Tensor {name} in {source.file.path}"
    shape, order, dtype, offset = _parse_header(source.read(entry, _LONGEST_HEADER), label)
    if dtype.kind in "OSTUMm":
        return None
    if (native := dtype.newbyteorder("=")) not in _DTYPES:
        raise InputError(
            f"{label} has dtype {dtype}, which does not say what numbers it holds. NumPy stores "
            "bfloat16 that way: save it as float32."
        )
    if order == "C" and dtype.isnative:
        return source.tensor(name, entry, offset, shape, dtype)
    raw = source.tensor(name, entry, offset, (math.prod(shape) * dtype.itemsize,), UINT8)
    return whole(
        shape, native, lambda: raw.read(slice(0, 1)).view(dtype).reshape(shape, order=order), label
    )


def _parse_header(
    start: bytes, label: str
) -> tuple[tuple[int, ...], Literal["C", "F"], DType, int]:
    """The array's shape, order and dtype, and the offset of its data."""
    npy, stream = np.lib.format, io.BytesIO(start)
    try:
        is_first_version = npy.read_magic(stream) == (1, 0)
        parse = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
        with warnings.catch_warnings(action="ignore"):  # that Python 2 wrote it, for one
            shape, is_fortran, dtype = parse(stream)
    except Exception as error:  # the header is a Python literal, which can fail in many ways
        raise InputError(f"{label} is corrupt: {error}") from None
    limits.check_shape(shape, label)
    return shape, "F" if is_fortran else "C", dtype, stream.tell()


def plan(model: Checkpoint) -> FilePlan:
    """The format has no ties, so a tied tensor is written under each of its names."""
    tensors = model.listing(model.aliases)
    check_storable(tensors, _DTYPES, "A .npz file")
    contents = {f"{name}.npy": FilePlan.of(_header(t), t) for name, t in tensors.items()}
    # In the comment, since numpy.load would list an entry among the arrays.
    record = provenance.record_text(model).encode()
    return archive.plan(contents, record if len(record) <= archive.LONGEST_COMMENT else b"")


def _header(tensor: Tensor) -> bytes:
    stream = io.BytesIO()
    fields = {"descr": tensor.dtype.str, "fortran_order": False, "shape": tensor.shape}
    np.lib.format.write_array_header_1_0(stream, fields)
    return stream.getvalue()
