"""The formats, and the choice among them: by content to read, by name to write."""

import difflib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from afinar.checkpoint import Checkpoint
from afinar.errors import InputError, choose
from afinar.formats import folder, gguf, quantized, safetensors
from afinar.formats.disk import FilePlan, InputFile

FOLDER = "folder"


@dataclass(frozen=True)
class Format:
    """A format that keeps a model in one file."""

    suffixes: tuple[str, ...]
    recognises: Callable[[bytes], bool]
    """Judges by the file's first bytes."""
    read: Callable[[Path], Checkpoint]
    plan: Callable[[Checkpoint], FilePlan]


FORMATS = {
    "gguf": Format((".gguf",), gguf.recognises, gguf.read, gguf.plan),
    "safetensors": Format(
        (".safetensors",), safetensors.recognises, safetensors.read, safetensors.plan
    ),
}

# Other tools' suffixes: whoever writes `-o model.onnx` does not want a folder of that name.
_UNWRITABLE = (".pt", ".pth", ".bin", ".ckpt", ".onnx", ".h5", ".keras", ".npz")


def read(path: Path) -> Checkpoint:
    """Open a file or a folder."""
    return quantized.regroup(folder.read(path, _read_file) if path.is_dir() else _read_file(path))


def _read_file(path: Path) -> Checkpoint:
    return FORMATS[input_format(path)].read(path)


def input_format(path: Path) -> str:
    if path.is_dir():
        return FOLDER
    start = InputFile(path).read(0, 512)
    for name, candidate in FORMATS.items():
        if candidate.recognises(start):
            return name
    raise InputError(f"{path} {_diagnose(start)}")


def _diagnose(start: bytes) -> str:
    if not start:
        return "is empty. Download or copy it again."
    if start.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not the weights. Run `git lfs pull` in its repository."
    if start.lstrip().lower().startswith((b"<!doctype html", b"<html")):
        return "is an HTML page, probably an error from a failed download. Download it again."
    return f"is in no format that afinar reads ({', '.join(FORMATS)}, or a Hugging Face folder)."


def output_format(path: Path, override: str | None = None) -> str:
    if override is not None:
        choose({**FORMATS, FOLDER: None}, override, "format")
        return override
    by_suffix = {suffix: name for name, row in FORMATS.items() for suffix in row.suffixes}
    suffix = path.suffix.lower()
    if suffix in by_suffix:
        return by_suffix[suffix]
    remedy = f"For a folder of that name, use --format {FOLDER}."
    if suffix in _UNWRITABLE:
        raise InputError(
            f"afinar writes {', '.join(by_suffix)} and folders, not {suffix}. {remedy}"
        )
    if near := difflib.get_close_matches(suffix, by_suffix, n=1, cutoff=0.75):
        raise InputError(f"{path} ends in {suffix}. Did you mean {near[0]}? {remedy}")
    return FOLDER


def has_model_suffix(path: Path) -> bool:
    suffixes = (suffix for row in FORMATS.values() for suffix in row.suffixes)
    return path.suffix.lower() in (*suffixes, *_UNWRITABLE)
