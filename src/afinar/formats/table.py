"""The formats, and the choice among them: by content to read, by name to write."""

import difflib
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from afinar import limits
from afinar.checkpoint import Checkpoint
from afinar.errors import InputError, choose
from afinar.formats import archive, keras, mlx, npz, safetensors, torsh
from afinar.formats.gguf import model as gguf
from afinar.formats.huggingface import folder, quantized, ties
from afinar.formats.onnx import model as onnx
from afinar.formats.pytorch import model as pytorch
from afinar.storage import safe_paths
from afinar.storage.disk import FilePlan, InputFile

FOLDER = "folder"
PYTORCH = "pytorch"

Planner = Callable[[Checkpoint, Path], Mapping[Path, FilePlan]]
"""Lays out the file at a path, and after it any other file that this one refers to."""


@dataclass(frozen=True)
class Format:
    """A format that keeps a model in one file."""

    suffixes: tuple[str, ...]
    read: Callable[[Path], Checkpoint]
    plan: Planner | None
    recognises: Callable[[bytes], bool] = lambda start: False
    """Judges by the file's first bytes."""
    member: str | None = None
    """For a zip archive: a pattern that the name of one of its entries fits."""
    framework: str | None = None
    """Set where an output is a copy of an input's container."""


def _one_file(plan: Callable[[Checkpoint], FilePlan]) -> Planner:
    return lambda model, path: {path: plan(model)}


FORMATS = {
    "gguf": Format((".gguf",), gguf.read, _one_file(gguf.plan), gguf.recognises),
    "safetensors": Format(
        (".safetensors",), safetensors.read, _one_file(safetensors.plan), safetensors.recognises
    ),
    PYTORCH: Format(
        (".pt", ".pth", ".bin", ".ckpt"),
        pytorch.read,
        _one_file(pytorch.plan),
        pytorch.recognises,
        pytorch.MEMBER,
    ),
    "keras": Format(
        (".keras",),
        keras.read,
        _one_file(keras.plan_archive),
        member=keras.MEMBER,
        framework=keras.FRAMEWORK,
    ),
    "h5": Format(
        (".h5", ".hdf5"), keras.read, keras.plan_h5, keras.recognises, framework=keras.FRAMEWORK
    ),
    "npz": Format((".npz",), npz.read, _one_file(npz.plan), member=npz.MEMBER),
    "torsh": Format((".torsh",), torsh.read, None, torsh.recognises),
    # Last, since it has no magic number.
    "onnx": Format((".onnx",), onnx.read, onnx.plan, onnx.recognises, framework=onnx.FRAMEWORK),
}
_BY_SUFFIX = {suffix: name for name, row in FORMATS.items() for suffix in row.suffixes}

_AGAIN = "Download or copy it again."
_NOT_MODELS = {
    rb"\Z": f"is empty. {_AGAIN}",
    folder.LFS_POINTER: (
        "is a Git LFS pointer, not the weights. Run `git lfs pull` in its repository."
    ),
    rb"(?i)\s*<(!doctype html|html|\?xml)": (
        "is an HTML page, probably an error from a failed download. Download it again."
    ),
    rb"TORSH001": (
        "is a TORSH001 file, in which ToRSh stores no real weights. Save it as TORSH_V1 or as "
        "safetensors."
    ),
    rb"\s*[{\[]\s*[\"{\[]": "is JSON, not weights. For a config or an index, name its folder.",
    rb"\x1f\x8b": "is compressed with gzip. Unpack it first.",
    rb"\x80[\x02-\x05]": "is a Python pickle, but not one that torch.save wrote.",
    rb"\x93NUMPY": "is one array without a name. Save it with numpy.savez.",
    rb"PK\x03\x04": "is a zip archive, but not PyTorch's, NumPy's or Keras's. Unpack it first.",
    rb"(?s).{1,8}\Z": f"is truncated. {_AGAIN}",
}
"""Why a file that starts in each of these ways cannot be read."""


def read(path: Path, key: str | None = None) -> Checkpoint:
    """Open a file or a folder. `key` chooses among the state dicts of a PyTorch file."""
    return quantized.regroup(read_stored(path, key))


def read_stored(path: Path, key: str | None = None) -> Checkpoint:
    """As `read`, but a quantized weight is still the separate tensors that it is stored as."""
    format = input_format(path)
    if key is not None and format != PYTORCH:
        raise InputError(f"--key chooses a part of a PyTorch file, and {path} is not one.")
    if format == FOLDER:
        model = mlx.as_peft(ties.as_configured(folder.read(path, read_stored)))
    else:
        model = FORMATS[format].read(path) if key is None else pytorch.read(path, key)
        limits.check_tensors(model.values(), sum(map(safe_paths.size_of, model.sources)), path)
    return replace(ties.with_implied_head(ties.owned_by_embedding(model)), format=format)


def input_format(path: Path) -> str:
    if safe_paths.is_dir(path):
        return FOLDER
    start = InputFile(path).read(0, 512)
    entries = archive.Archive(path).entries if start.startswith(archive.MAGIC) else {}
    for name, row in FORMATS.items():
        if row.member and any(re.fullmatch(row.member, entry) for entry in entries):
            return name
        if not entries and row.recognises(start):
            return name
    unknown = f"is in no format that afinar reads ({', '.join(FORMATS)}, or a Hugging Face folder)."
    reasons = (reason for pattern, reason in _NOT_MODELS.items() if re.match(pattern, start))
    raise InputError(f"{path} {next(reasons, unknown)}")


def output_format(path: Path, override: str | None = None) -> str:
    writable = {name: row for name, row in FORMATS.items() if row.plan}
    if override is not None:
        choose({**writable, FOLDER: None}, override, "output format")
        return override
    suffix = path.suffix.lower()
    if _BY_SUFFIX.get(suffix) in writable:
        return _BY_SUFFIX[suffix]
    remedy = f"For a folder of that name, use --format {FOLDER}."
    if suffix in _BY_SUFFIX:
        raise InputError(f"afinar reads {suffix} files, and does not write them. {remedy}")
    # A short suffix is a slip away from too much: `run.5` and `model.h1` are folders.
    distinctive = [known for known in _BY_SUFFIX if len(known) > len(".pt")]
    if near := difflib.get_close_matches(suffix, distinctive, n=1, cutoff=0.8):
        raise InputError(f"{path} ends in {suffix}. Did you mean {near[0]}? {remedy}")
    return FOLDER


def has_model_suffix(path: Path) -> bool:
    return path.suffix.lower() in _BY_SUFFIX
